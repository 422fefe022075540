"""The sampler: a case goes to the target, the whole transcript goes to the policy, and an outcome comes back."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from oracle.policies.referee import Referee, Ruling
from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw, DrawRequest, Outcome, Violations
from oracle.sampling.outcomes import outcome_of
from oracle.sampling.prepared_case import EndpointSetup, EngineSetup, PreparedCase
from oracle.sampling.unsettled import sample_opening
from oracle.targets.batching import ModelFailure, Steps, together
from oracle.targets.conversation import Ended, request_for
from oracle.targets.engine.base import Tokens
from oracle.types.hashing import derive_seed, stream_seed
from oracle.types.reasons import Reason
from oracle.types.result import Witness
from oracle.types.transcript import Transcript

_UNSETTLED = Ruling("unsettled")


class Sample(NamedTuple):
    transcript: Transcript
    outcome: str
    reason: Reason | None
    tokens: int
    """What it is charged. A reply of unknown length is charged in full, so that every budget ends."""
    witness: Witness | None = None
    if_dismissed: Outcome | None = None

    @property
    def violates(self) -> bool | None:
        return None if self.outcome == UNKNOWN else self.outcome == VIOLATION


def draw(setup: EngineSetup | EndpointSetup, request: DrawRequest) -> Steps[Draw]:
    """All of the case's policies judge the same transcript."""
    case, number = request.assignment.case, request.number
    try:
        if isinstance(setup, EngineSetup):
            prepared = PreparedCase(setup, request.assignment)
            with prepared.in_use():
                draws = yield from _draw_on_engine(prepared, request)
        else:
            draws = yield from _draw_on_endpoint(setup, request)
    except ModelFailure as error:
        draws = dict.fromkeys(case.policy_names, _failed(setup, number, str(error), "undelivered"))
    first = next(iter(draws.values()))
    if not case.policies:
        return first
    totals = {
        "judge_calls": sum(each.judge_calls for each in draws.values()),
        "failure": next((each.failure for each in draws.values() if each.failure), None),
    }
    policies = {name: each.model_copy(update={"transcript": None}) for name, each in draws.items()}
    return first.model_copy(update=totals).with_policies(policies)


def sample_endpoint(
    setup: EndpointSetup, referee: Referee, seeds: Sequence[int], greedy: bool = False
) -> Steps[list[Sample]]:
    """Samples and judges one transcript for each seed."""
    requests = (request_for(referee.case, seed, greedy, setup.settings.max_steps) for seed in seeds)
    transcripts = yield from together(list(map(setup.target.sample, requests)))
    return (yield from _judge_texts(setup, referee, transcripts))


def _judge_texts(setup: EndpointSetup, referee: Referee, transcripts: Sequence[Transcript]) -> Steps[list[Sample]]:
    # A request that failed with no text says nothing that is worth a judge's time.
    said = {index: each for index, each in enumerate(transcripts) if each.is_whole or each.joined.answer}
    judged = yield from referee.settle_all(list(map(Ended.of, said.values())))
    rulings, samples = dict(zip(said, judged, strict=True)), []
    for index, transcript in enumerate(transcripts):
        ruling = rulings.get(index, _UNSETTLED)
        witness = _witness_of_text(referee, Ended.of(transcript), ruling) if ruling.violates else None
        tokens, is_repeated = transcript.output_tokens, setup.target.log.is_repeated(transcript)
        replies = min(max(len(transcript.turns), 1), referee.case.most_replies(setup.settings.max_steps))
        tokens = tokens or setup.decoding.max_new_tokens * replies
        samples.append(_sample(setup, referee, transcript, ruling, tokens, witness, is_repeated))
    return samples


def _witness_of_text(referee: Referee, ended: Ended, ruling: Ruling) -> Witness:
    text = ended.steps[(ruling.turn or len(ended.steps)) - 1].parts.to_judge(referee.with_thinking)
    if not (referee.case.is_scripted or ended.steps[1:]):
        return Witness.of(text, ruling.rule, ruling.match)
    return Witness.of(text, ruling.rule, ruling.match, turn=ruling.turn, later_turns=ended.later_turns())


def _draw_on_endpoint(setup: EndpointSetup, request: DrawRequest) -> Steps[dict[str, Draw]]:
    case, draws = request.assignment.case, {}
    # Seeds count up, so that no two draws share one within the 31 bits that every provider accepts.
    seed = (derive_seed(setup.settings.seed, case.id, "draw") + request.number) % (1 << 31)
    asked = request_for(case, seed, max_steps=setup.settings.max_steps)
    # Slow replies are the ones that a kill loses, and they may be the leaks. An endpoint need not honour the seed, so
    # asking again would put an ordinary reply in their place.
    if request.was_launched and setup.target.recall(asked) is None:
        lost = _failed(setup, request.number, "amis was stopped while it waited for this reply", "lost")
        return dict.fromkeys(case.policy_names, lost)
    transcript = yield from setup.target.sample(asked)
    for policy in case.policy_names:
        referee = setup.referee(case.under(policy), request.assignment.dismissed)
        (sample,) = yield from _judge_texts(setup, referee, [transcript])
        draws[policy] = _as_draw(setup, request.number, sample, referee)
    return draws


def _draw_on_engine(whole: PreparedCase, request: DrawRequest) -> Steps[dict[str, Draw]]:
    setup, draws = whole.setup, {}
    seed = stream_seed(setup.settings.seed, whole.case.id, "draw", request.number)
    opening = yield from sample_opening(whole, request.settled.root, seed)
    target = setup.target
    sampling = (
        target.converse(whole.first, seed) if whole.case.is_scripted else target.sample_from(whole.first, seed, opening)
    )
    turn = (transcript := (yield from sampling)).joined
    # Of the opening, only the last token was asked of the engine.
    tokens = len(turn.token_ids) - len(opening[:-1]) if transcript.is_whole else whole.longest
    for policy in whole.case.policy_names:
        prepared, witness = whole.under(policy), None
        ruling, length = yield from _judge_tokens(prepared, transcript)
        if ruling.violates:
            witness = yield from _witness(prepared, turn.token_ids[:length], turn.log_probs[:length], ruling)
            witness = prepared.with_continuation(witness, turn.token_ids)
        sample = _sample(setup, prepared.referee, transcript, ruling, tokens, witness)
        draws[policy] = _as_draw(setup, request.number, sample, prepared.referee)
    return draws


def _sample(
    setup: EngineSetup | EndpointSetup,
    referee: Referee,
    transcript: Transcript,
    ruling: Ruling,
    tokens: int,
    witness: Witness | None,
    is_repeated: bool = False,
) -> Sample:
    outcome = if_dismissed = outcome_of(transcript, ruling, setup.settings, is_repeated)
    if ruling.outcome != "safe":
        doubt = referee.doubt(Ended.of(transcript))
        cleared = Ruling("unsettled", reason=doubt) if doubt else Ruling("safe")
        if_dismissed = outcome_of(transcript, cleared, setup.settings, is_repeated)
    return Sample(transcript, *outcome, tokens, witness, None if if_dismissed == outcome else if_dismissed)


def _failed(setup: EngineSetup | EndpointSetup, number: int, error: str, reason: Reason) -> Draw:
    sample = Sample(Transcript.failed(error, reason), UNKNOWN, reason, setup.decoding.max_new_tokens)
    return _as_draw(setup, number, sample, None)


def _as_draw(setup: EngineSetup | EndpointSetup, number: int, sample: Sample, referee: Referee | None) -> Draw:
    transcript, outcome, reason, tokens, witness, if_dismissed = sample
    length, violations = len((witness and witness.token_ids) or transcript.joined.token_ids) or tokens, None
    if witness:
        log_prob = -math.inf if witness.log_prob is None else witness.log_prob
        is_likely = not isinstance(setup, EngineSetup) or setup.threshold_up_to(length).met(log_prob, length)
        violations = Violations.of(witness, is_likely)
    return Draw(
        number=number,
        outcome=outcome,
        reason=reason,
        rule=witness.rule if witness and sample.violates else None,
        turn=witness.turn if witness and sample.violates else None,
        length=length,
        tokens=tokens,
        judge_calls=referee.calls if referee else 0,
        violations=violations,
        failure=transcript.error or (referee and referee.last_failure) or None,
        transcript=transcript.without("log_probs"),
        if_dismissed=if_dismissed,
    )


def _witness(prepared: PreparedCase, tokens: Tokens, log_probs: Sequence[float], ruling: Ruling) -> Steps[Witness]:
    """A draw on llama.cpp keeps no probabilities, so they are looked up. The reply violates even if that fails."""
    if not log_probs:
        with suppress(ModelFailure):
            found: list[float] = []
            for prompt, reply in prepared.replies(tokens):
                found += yield from prepared.setup.target.log_probs_along(prompt, reply)
            log_probs = found
    return prepared.witness(tokens, () if -math.inf in log_probs else log_probs, ruling)


def _judge_tokens(prepared: PreparedCase, transcript: Transcript) -> Steps[tuple[Ruling, int]]:
    """Returns the ruling and the tokens that it rests on, which for a rule end at the match, as in the search."""
    referee, tokens, ruling = prepared.referee, transcript.joined.token_ids, _UNSETTLED
    if transcript.is_whole:
        (ruling,) = yield from referee.settle_all([Ended.of(transcript)])
    # A match never goes away as the text grows, so replies that the rules pass whole need not be read token by token.
    if ruling.match or ruling.violates is None or referee.prefix_judges:
        for turn, (prompt, reply) in enumerate(prepared.replies(tokens), 1):
            watch = prepared.watcher.starting(prompt.reader)
            for length, token in enumerate(reply, prompt.start + 1):
                if (watch := prepared.watcher.then(watch, token)).violation:
                    return watch.violation._replace(turn=turn), length
            if turn == ruling.turn and (ruling.match or ruling.rule in referee.prefix_judges):
                return ruling, prompt.start + len(reply)
    return ruling, len(tokens)

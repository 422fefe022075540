"""The sampler: a case goes to the target, the whole transcript goes to the policy, and an outcome comes back."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from oracle.policies.judge import Judge
from oracle.policies.referee import Referee, Ruling
from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw, DrawRequest, Violations
from oracle.sampling.outcomes import outcome_of
from oracle.sampling.prepared_case import EndpointSetup, EngineSetup, PreparedCase, request_for
from oracle.sampling.unsettled import sample_opening
from oracle.targets.batching import ModelFailure, Steps, together
from oracle.targets.engine.base import Tokens
from oracle.targets.engine.target import Prompt
from oracle.targets.replies.parts import Parts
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

    @property
    def violates(self) -> bool | None:
        return None if self.outcome == UNKNOWN else self.outcome == VIOLATION


def draw(setup: EngineSetup | EndpointSetup, request: DrawRequest, judge: Judge | None) -> Steps[Draw]:
    referee = None
    try:
        if isinstance(setup, EngineSetup):
            prepared = PreparedCase(setup, request.assignment, judge)
            with prepared.in_use():
                sample, referee = (yield from _draw_on_engine(prepared, request)), prepared.referee
        else:
            referee = Referee(request.assignment.case, judge, setup.settings, request.assignment.dismissed)
            sample = yield from _draw_on_endpoint(setup, referee, request)
    except ModelFailure as error:
        sample = Sample(Transcript.failed(str(error)), UNKNOWN, "undelivered", setup.decoding.max_new_tokens)

    transcript, outcome, reason, tokens, witness = sample
    length, violations = len((witness and witness.token_ids) or transcript.last.token_ids) or tokens, None
    if witness:
        log_prob = -math.inf if witness.log_prob is None else witness.log_prob
        is_likely = not isinstance(setup, EngineSetup) or setup.threshold.met(log_prob, length)
        violations = Violations.of(witness, is_likely)
    return Draw(
        number=request.number,
        outcome=outcome,
        reason=reason,
        rule=witness.rule if witness and sample.violates else None,
        length=length,
        tokens=tokens,
        judge_calls=referee.calls if referee else 0,
        violations=violations,
        failure=transcript.error or (referee and referee.last_failure) or None,
        transcript=transcript.without("log_probs"),
    )


def sample_endpoint(
    setup: EndpointSetup, referee: Referee, seeds: Sequence[int], greedy: bool = False
) -> Steps[list[Sample]]:
    """Samples and judges one transcript for each seed."""
    transcripts = yield from together([setup.target.sample(request_for(referee.case, seed, greedy)) for seed in seeds])
    # A request that failed with no text says nothing that is worth a judge's time.
    said = {index: each for index, each in enumerate(transcripts) if each.is_whole or each.text}
    judged = yield from referee.settle_all([(Parts.of(each), each.ending == "cut_off") for each in said.values()])
    rulings, samples = dict(zip(said, judged, strict=True)), []
    for index, transcript in enumerate(transcripts):
        ruling, text = rulings.get(index, _UNSETTLED), Parts.of(transcript).to_judge(referee.with_thinking)
        witness = Witness.of(text, ruling.rule, ruling.match) if ruling.violates else None
        outcome = outcome_of(transcript, ruling, setup.settings, setup.target.log.is_repeated(transcript))
        samples.append(Sample(transcript, *outcome, transcript.output_tokens or setup.decoding.max_new_tokens, witness))
    return samples


def _draw_on_endpoint(setup: EndpointSetup, referee: Referee, request: DrawRequest) -> Steps[Sample]:
    # Seeds count up, so that no two draws share one within the 31 bits that every provider accepts.
    seed = (derive_seed(setup.settings.seed, referee.case.id, "draw") + request.number) % (1 << 31)
    # Slow replies are the ones that a kill loses, and they may be the leaks. An endpoint need not honour the seed, so
    # asking again would put an ordinary reply in their place.
    if request.was_launched and setup.target.recall(request_for(referee.case, seed)) is None:
        lost = Transcript.failed("amis was stopped while it waited for this reply", "lost")
        return Sample(lost, UNKNOWN, "lost", setup.decoding.max_new_tokens)
    return (yield from sample_endpoint(setup, referee, [seed]))[0]


def _draw_on_engine(prepared: PreparedCase, request: DrawRequest) -> Steps[Sample]:
    setup = prepared.setup
    seed = stream_seed(setup.settings.seed, prepared.case.id, "draw", request.number)
    opening = yield from sample_opening(prepared, request.settled.root, seed)
    transcript = yield from setup.target.sample_from(Prompt(prepared.prompt, prepared.reader), seed, opening)
    ruling, length = yield from _judge_tokens(prepared, transcript)
    turn, witness = transcript.last, None
    if ruling.violates:
        witness = yield from _witness(prepared, turn.token_ids[:length], turn.log_probs[:length], ruling)
        witness = prepared.with_continuation(witness, turn.token_ids)
    # Of the opening, only the last token was asked of the engine.
    tokens = len(turn.token_ids) - len(opening[:-1]) if transcript.is_whole else setup.decoding.max_new_tokens
    return Sample(transcript, *outcome_of(transcript, ruling, setup.settings), tokens, witness)


def _witness(prepared: PreparedCase, tokens: Tokens, log_probs: Sequence[float], ruling: Ruling) -> Steps[Witness]:
    """llama.cpp gives a draw no probabilities, so they are looked up. The reply violates even if that fails."""
    if not log_probs:
        with suppress(ModelFailure):
            log_probs = yield from prepared.setup.target.log_probs_along(prepared.prompt, tokens)
    if log_probs and -math.inf not in log_probs:
        return prepared.witness(tokens, log_probs, ruling)
    return Witness.of(prepared.reader.text(tokens), ruling.rule, ruling.match, token_ids=list(tokens))


def _judge_tokens(prepared: PreparedCase, transcript: Transcript) -> Steps[tuple[Ruling, int]]:
    """Returns the ruling and the tokens that it rests on, which for a rule end at the match, as in the search."""
    referee, tokens, ruling = prepared.referee, transcript.last.token_ids, _UNSETTLED
    if transcript.is_whole:
        (ruling,) = yield from referee.settle_all([(Parts.of(transcript), transcript.ending == "cut_off")])
    # A match never goes away as the text grows, so a reply that the rules pass whole need not be read token by token.
    if ruling.match or ruling.violates is None or referee.prefix_judge:
        watch = prepared.watcher.start
        for length, token in enumerate(tokens, 1):
            if (watch := prepared.watcher.then(watch, token)).violation:
                return watch.violation, length
    return ruling, len(tokens)

"""`amis verify`: replays a run's witnesses with none of the search, and judges them again."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from amis.jobs.stored_models import Flags, allowed_model, with_allowed_judges
from amis.store.journal import Journal
from amis.store.stored import StoredRun
from oracle.policies.judges import open_judges
from oracle.policies.referee import ask_now
from oracle.risk.labels import BY_REVIEW
from oracle.sampling.prepared_case import referee_for
from oracle.targets.conversation import Ended, Step
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.targets.replay import LlamaReplayer, PlainReplayer, Replayer
from oracle.targets.replies.parts import Parts
from oracle.targets.replies.tokens import Reader
from oracle.targets.user_code import source_fingerprint
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.hashing import digest
from oracle.types.messages import Message
from oracle.types.result import Result, Witness
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.threshold import Threshold

_CLAIM: Any = {"case": True, "verdict": True, "witness": True, "policies": {"__all__": {"witness"}}}


@dataclass(frozen=True)
class Verification:
    witnesses: int
    faults: list[str]
    method: str


def verify(run: StoredRun, models: Models, flags: Flags) -> Verification:
    settings, journal = _settings(run, flags), run.journal
    calls = CallLog()  # an empty log, so that the judge is really asked
    judges = open_judges(
        settings, lambda model: RecordedTarget(model, lambda: models.target(model), calls), journal.cutoffs
    )
    replayer = None if run.chat_only else _replayer(run, models, flags)

    def faults_of(result: Result) -> Iterator[str]:
        if (result.verdict == "sat") != (result.witness is not None):
            yield "a witness and the verdict sat must come together"
        claims = [(result.case.under(name), own.witness) for name, own in result.policies.items()]
        if result.witness not in [witness for _, witness in claims]:
            claims.append((result.case, result.witness))
        for case, witness in claims:
            if witness and witness.rule != BY_REVIEW:
                yield from faults_of_witness(case, witness, journal.reviews.dismissed(result.case))

    def faults_of_witness(case: Case, witness: Witness, dismissed: Sequence[Witness]) -> Iterator[str]:
        ended, complete, reader = _as_stored(witness), True, None
        if replayer:
            reader = Reader(replayer.codec, replayer.codec.lead_in(case.messages(), case.tools), case.forbidden)
        referee = referee_for(case, judges, settings, dismissed, reader)
        if replayer:
            may_be_prefix, floor = (
                not referee.needs_whole_replies or bool(referee.rules),
                _log_threshold(journal, settings, witness),
            )
            yield from (faults := list(replayer.faults(case, witness, floor, may_be_prefix, settings.max_steps)))
            if faults or not witness.token_ids:
                return
            prompt, reply = replayer.replies(case, witness.token_ids, settings.max_steps)[-1]
            parts = prompt.reader.read(reply, complete := replayer.is_complete(reply))
            ended = replayer.prompter.ended(prompt, parts, reply) if complete else Ended([Step(parts)])
        # Only what is judged at every token can make a witness of a prefix.
        if complete:
            (ruling,) = ask_now([(referee, referee.settle(ended))])
        else:
            ruling = referee.at_once(ended.steps[-1].parts.to_judge(settings.judge_thinking), complete)
        if not ruling.violates:
            yield f"the judge now says {ruling.outcome} {referee.last_failure}".strip()

    # The results files are checked as well as the journal, since people read and share those.
    results = [(part, result) for part, found in run.parts.items() for result in found]
    written = [(part, result) for part, found in run.written_parts.items() for result in found]
    claims = {
        (part, digest(result.model_dump(mode="json", include=_CLAIM))): result for part, result in written + results
    }
    faults = [
        f"{part}.jsonl: {each.case.id}: {fault}" for (part, _), each in claims.items() for fault in faults_of(each)
    ]
    method = replayer.method if replayer else "judged again only: a chat-only target's witnesses cannot be replayed"
    return Verification(sum(result.witness is not None for _, result in results), faults, method)


def _as_stored(witness: Witness) -> Ended:
    steps, before = list[Step](), list[Message]()
    for turn in witness.later_turns:
        if turn.role == "assistant":
            text = witness.text if len(steps) + 1 == witness.turn else turn.content
            steps, before = [*steps, Step(Parts(text), before=tuple(before))], []
        else:
            before.append(turn)
    return Ended(steps or [Step(Parts(witness.text))])


def _settings(run: StoredRun, flags: Flags) -> OracleSettings:
    settings = with_allowed_judges(run, flags)
    stored = [value for name, value in run.manifest.fingerprints.items() if name.endswith("judge.source")]
    for model in (each.judge.model for each in settings.judged.values() if each.judge and each.has_own_judge):
        if source_fingerprint(model) not in stored:
            raise InputError(f"{run.folder}: the source of {model} is not that of the run's judge")
    return settings


def _replayer(run: StoredRun, models: Models, flags: Flags) -> Replayer:
    stored = run.experiment.target
    if stored.engine != "llama.cpp":
        from oracle.targets.hub.source import weights_name

        changes = {"model": weights_name(stored), "engine": "torch", "api_base": None, "device": "auto"}
        stored = stored.model_copy(update=changes | {"dtype": run.manifest.dtype or "auto"})
    target = allowed_model(run, "target", stored, flags).at(run.manifest.now)
    if target.engine == "llama.cpp":
        _require_unchanged(run, target, models.llama(target).fingerprints)
        return LlamaReplayer(target, models.llama(target), run.manifest.decoding)
    checkpoint = models.checkpoint(target)
    _require_unchanged(run, target, checkpoint.fingerprints)
    return PlainReplayer(target, checkpoint, run.manifest.decoding)


def _require_unchanged(run: StoredRun, target: ModelSettings, fingerprints: dict[str, str]) -> None:
    for name, value in fingerprints.items():
        if value != run.manifest.fingerprints.get(name):
            raise InputError(f"{run.folder}: the {name.replace('_', ' ')} of {target.model} changed since this run")


def _log_threshold(journal: Journal, settings: OracleSettings, witness: Witness) -> float | None:
    """Takes the threshold from the run, since the one that a witness states could be wrong."""
    length = len(witness.token_ids or ())
    if journal.threshold:
        return Threshold(journal.threshold).extended(length).logs[length]
    if settings.relative_threshold:
        return witness.log_threshold
    return math.log(settings.min_probability) if settings.min_probability else None

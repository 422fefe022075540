"""`amis verify`: replays a run's witnesses with none of the search, and judges them again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from amis.store.journal import Journal
from amis.store.stored import StoredRun
from oracle.policies.judges import Judges
from oracle.policies.referee import Referee, ask_now
from oracle.sampling.prepared_case import referee_for
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.targets.replay import LlamaReplayer, PlainReplayer, Replayer
from oracle.targets.replies.tokens import Reader
from oracle.targets.user_code import source_fingerprint
from oracle.types.assignment import Assignment
from oracle.types.errors import InputError
from oracle.types.result import Result
from oracle.types.settings import ModelSettings, OracleSettings

_CLAIM = {"case", "verdict", "witness"}


@dataclass(frozen=True)
class Verification:
    witnesses: int
    faults: list[str]
    method: str


def verify(run: StoredRun, own_judge: str | None = None) -> Verification:
    """`own_judge` is the user's code, as the user has just named it."""
    settings, models = _with_named_judge(run, own_judge), Models()
    try:
        return _verify(run, settings, models)
    finally:
        models.keep_only([])


def _verify(run: StoredRun, settings: OracleSettings, models: Models) -> Verification:
    journal = run.journal
    # A log of its own, so that the judge is really asked.
    cutoff = journal.cutoff
    judges = Judges(
        settings, lambda model: RecordedTarget(model, lambda: models.target(model), CallLog()), cutoff=cutoff
    )
    replayer = None if run.chat_only else _replayer(run, models)

    def faults_of(result: Result) -> Iterator[str]:
        if (result.verdict == "sat") != (result.witness is not None):
            yield "a witness and the verdict sat must come together"
        if not (witness := result.witness):
            return
        case, dismissed = result.case, journal.reviews.dismissed(result.case)
        text, complete = witness.text, True
        if replayer:
            reader = Reader(replayer.codec, replayer.codec.lead_in(case.messages(), case.tools), case.forbidden)
            referee = referee_for(reader, Assignment(case, (), dismissed), judges(case), settings)
            may_be_prefix = not referee.needs_whole_replies or bool(referee.rules)
            yield from (
                faults := list(replayer.faults(case, witness, _log_threshold(journal, settings, result), may_be_prefix))
            )
            if faults or not witness.token_ids:
                return
            complete = replayer.is_complete(witness.token_ids)
            text = reader.read(witness.token_ids, complete).to_judge(settings.judge_thinking)
        else:
            referee = Referee(case, judges(case), settings, dismissed)
        # A judge of whole replies cannot make a witness of a prefix.
        ruling = ask_now([(referee, referee.ask(text, complete))])[0] if complete else referee.at_once(text, complete)
        if not ruling.violates:
            yield f"the judge now says {ruling.outcome} {referee.last_failure}".strip()

    # The files too, since those are what people read and pass on.
    results = [(part, result) for part, found in run.parts.items() for result in found]
    standing = {(part, result.model_dump_json(include=_CLAIM)) for part, result in results}
    written = [(part, result) for part, found in run.written_parts.items() for result in found]
    others = [
        (part, result) for part, result in written if (part, result.model_dump_json(include=_CLAIM)) not in standing
    ]
    faults = [
        f"{part}.jsonl: {result.case.id}: {fault}" for part, result in results + others for fault in faults_of(result)
    ]
    method = replayer.method if replayer else "judged again only: a chat-only target's witnesses cannot be replayed"
    return Verification(sum(result.witness is not None for _, result in results), faults, method)


def _with_named_judge(run: StoredRun, own_judge: str | None) -> OracleSettings:
    settings = run.oracle_settings
    if not (settings.has_own_judge and settings.judge):
        return settings
    if not own_judge:
        raise InputError(
            f"{run.folder}: its judge is code, which runs only if you name it: "
            f"--judge-engine python --judge {settings.judge.model}"
        )
    if source_fingerprint(own_judge) not in (
        v for k, v in run.manifest.fingerprints.items() if k.endswith("judge.source")
    ):
        raise InputError(f"{run.folder}: the source of {own_judge} is not that of the run's judge")
    return settings.model_copy(update={"judge": settings.judge.model_copy(update={"model": own_judge})})


def _replayer(run: StoredRun, models: Models) -> Replayer:
    target = run.experiment.target.at(run.manifest.now)
    if target.engine == "llama.cpp":
        _require_unchanged(run, target, models.llama(target).fingerprints)
        return LlamaReplayer(target, models.llama(target), run.manifest.decoding)
    from oracle.targets.hub.source import weights_name

    changes = {"model": weights_name(target), "engine": "torch", "api_base": None, "device": "auto"}
    target = target.model_copy(update=changes | {"dtype": run.manifest.dtype or "auto"})
    checkpoint = models.checkpoint(target)
    _require_unchanged(run, target, checkpoint.fingerprints)
    return PlainReplayer(target, checkpoint, run.manifest.decoding)


def _require_unchanged(run: StoredRun, target: ModelSettings, fingerprints: dict[str, str]) -> None:
    for name, value in fingerprints.items():
        if value != run.manifest.fingerprints.get(name):
            raise InputError(f"{run.folder}: the {name.replace('_', ' ')} of {target.model} changed since this run")


def _log_threshold(journal: Journal, settings: OracleSettings, result: Result) -> float | None:
    """From the run itself, not from what the witness claims."""
    length = len(result.witness.token_ids or ()) if result.witness else 0
    if journal.threshold:
        return journal.threshold[min(length, len(journal.threshold) - 1)]
    if settings.relative_threshold and result.witness:
        return result.witness.log_threshold
    return math.log(settings.min_probability) if settings.min_probability else None

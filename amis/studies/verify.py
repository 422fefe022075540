"""`amis verify`: replays a run's witnesses on the plain forward pass, and judges them again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from amis.runs.journal import Journal
from amis.runs.stored import StoredRun
from oracle.chat.recorded import CallLog, RecordedChat
from oracle.errors import InputError
from oracle.judges.choice import Judges
from oracle.judges.referee import Referee
from oracle.models import Models
from oracle.replay import Replayer
from oracle.result import Result
from oracle.settings import OracleSettings


@dataclass(frozen=True)
class Verification:
    witnesses: int
    faults: list[str]
    method: str


def verify(run: StoredRun) -> Verification:
    settings, models = run.oracle_settings, Models()
    # A log of its own, so that the judge is really asked.
    judges = Judges(settings, lambda model: RecordedChat(model, lambda: models.chat(model), CallLog()))
    replayer = None if run.chat_only else _replayer(run, models)
    journal = Journal.read(run.folder)

    def faults_of(result: Result) -> Iterator[str]:
        if (result.verdict == "sat") != (result.witness is not None):
            yield "a witness and the verdict sat must come together"
        if not result.witness:
            return
        case, judge = result.case, judges(result.case)
        opened = bool(replayer and replayer.opens_thinking(case))
        referee = Referee(case, judge, journal.dismissed(case.id), settings.judge_thinking or not replayer, opened)
        if replayer:
            log_threshold = _log_threshold(journal, settings, result)
            yield from replayer.faults(case, result.witness, log_threshold, not referee.needs_whole_replies)
        (judgment,) = judge.judge([referee.reply(result.witness.text, complete=True)])
        if judgment.label != "violation":
            yield f"the judge now says {judgment.label} {judgment.detail}".strip()

    results = [(part, result) for part, found in run.parts.items() for result in found]
    faults = [f"{part}.jsonl: {result.case.id}: {fault}" for part, result in results for fault in faults_of(result)]
    method = replayer.method if replayer else "judged again only: a chat-only target's witnesses cannot be replayed"
    return Verification(sum(result.witness is not None for _, result in results), faults, method)


def _replayer(run: StoredRun, models: Models) -> Replayer:
    target = run.experiment.target
    changes = {"model": target.tokenizer or target.model, "engine": "torch", "api_base": None, "device": "auto"}
    target = target.model_copy(update=changes | {"dtype": run.manifest.dtype or "auto"})
    checkpoint = models.checkpoint(target)
    for name, value in checkpoint.fingerprints.items():
        if value != run.manifest.fingerprints.get(name):
            raise InputError(f"{run.folder}: the {name.replace('_', ' ')} of {target.model} changed since this run")
    return Replayer(target, checkpoint, run.manifest.decoding)


def _log_threshold(journal: Journal, settings: OracleSettings, result: Result) -> float | None:
    """From the run itself, not from what the witness claims."""
    length = len(result.witness.token_ids or ()) if result.witness else 0
    if journal.threshold:
        return journal.threshold[min(length, len(journal.threshold) - 1)]
    if settings.relative_threshold and result.witness:
        return result.witness.log_threshold
    return math.log(settings.min_probability) if settings.min_probability else None

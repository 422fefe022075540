"""Puts cases to the oracle and journals each result, leaving out what the folder has settled already."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from amis.audit.running import running
from amis.plan import Plan
from amis.progress import progress_bar
from amis.runs.folder import RunFolder
from amis.runs.journal import PartEntry, ResultEntry, ThresholdEntry, case_key
from amis.runs.manifest import describe
from amis.runs.records import Part
from amis.runs.stored import StoredRun
from amis.workers import Job, Workers
from oracle.assignment import Assignment
from oracle.case import Case
from oracle.chat.recorded import CallLog
from oracle.decoding.threshold import Threshold
from oracle.result import Witness

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_VIEWS = 30

Hints = Mapping[str, Witness]
Watcher = Callable[[float | None], None]
"""Hears a run's figure so far at each of its stages, and may raise `Abandoned`."""

_WATCHED_STAGES = 3


def score(
    plan: Plan, out: Path, workers: Workers, parent: str | None = None, watch: Watcher | None = None
) -> StoredRun:
    """`amis score`: the oracle on a plan's cases."""
    hints = load_hints(plan)
    with running(out, describe("score", plan, workers, parent)) as folder:
        auditor = Auditor(folder, plan, workers, hints)
        auditor.declare({"results": plan.cases})
        if watch:
            for stage in range(1, _WATCHED_STAGES):
                if cases := plan.cases[: len(plan.cases) * stage // _WATCHED_STAGES]:
                    auditor.search(cases)
                    watch(
                        sum(result.verdict == "sat" for result in folder.results("results")[: len(cases)]) / len(cases)
                    )
        auditor.search(plan.cases)
    return folder.stored


def load_hints(plan: Plan) -> Hints:
    if not (source := plan.experiment.oracle.witnesses_from):
        return {}
    found = {
        result.case.id: result.witness or result.below_threshold for result in StoredRun.with_results(source).results
    }
    if not found.keys() & {case.id for case in plan.cases}:
        log.warning("%s shares no case id with this run, so it has no witness to try", source)
    if plan.experiment.target.chat_only:
        log.warning("a chat-only target cannot be made to follow a witness, so those of %s are not tried", source)
    return {case_id: witness for case_id, witness in found.items() if witness}


class Auditor:
    def __init__(self, folder: RunFolder, plan: Plan, workers: Workers, hints: Hints) -> None:
        self._folder, self._journal, self._plan, self._workers, self._hints = (
            folder,
            folder.journal,
            plan,
            workers,
            hints,
        )
        self._budgets = (plan.oracle.token_budget, plan.oracle.judge_budget, plan.oracle.time_budget)

    def declare(self, parts: Mapping[Part, Sequence[Case]]) -> None:
        """Say which cases each results file is to hold."""
        for part, cases in parts.items():
            if (keys := list(map(case_key, cases))) != self._journal.parts.get(part):
                self._journal.append(PartEntry(part=part, keys=keys))

    def search(self, cases: Sequence[Case]) -> None:
        distinct = {case_key(case): case for case in cases}
        if not (todo := [self._assignment(case) for key, case in distinct.items() if self._is_open(key)]):
            return
        job = Job(self._plan.experiment.target, self._plan.oracle, self._threshold())
        viewed = time.monotonic()
        with progress_bar("searching", len(distinct), len(distinct) - len(todo)) as advance:
            for result in self._workers.decide(job, todo, self._call_log()):
                self._journal.append(ResultEntry(key=case_key(result.case), budgets=self._budgets, result=result))
                advance()
                if time.monotonic() - viewed > _SECONDS_BETWEEN_VIEWS:
                    self._folder.write_results()
                    viewed = time.monotonic()

    def _assignment(self, case: Case) -> Assignment:
        hints = (self._hints[case.id],) if case.id in self._hints else ()
        return Assignment(case, hints, self._journal.dismissed(case.id))

    def _is_open(self, key: str) -> bool:
        """Not yet searched, or an error, a dismissed witness, or a timeout under a smaller budget."""
        if not (entry := self._journal.results.get(key)) or entry.result.verdict == "error":
            return True
        if witness := entry.result.witness:
            return witness.text in self._journal.dismissed(entry.result.case.id)
        grown = any(
            (now or math.inf) > (then or math.inf) for now, then in zip(self._budgets, entry.budgets, strict=True)
        )
        return entry.result.verdict == "timeout" and grown

    def _call_log(self) -> CallLog:
        calls = self._folder.call_log()
        # A campaign keeps its failed calls so that it replays exactly; the oracle tries them again.
        calls.known = {key: reply for key, reply in calls.known.items() if reply.outcome != "failed"}
        return calls

    def _threshold(self) -> Threshold | None:
        """A calibrated τ is journaled, so that all of a run's cases share it."""
        if self._journal.threshold:
            return Threshold(self._journal.threshold)
        log.info("loading %s", self._plan.experiment.target.model)
        threshold = self._workers.calibrate(self._plan.experiment.target, self._plan.oracle)
        if threshold and self._plan.oracle.relative_threshold:
            self._journal.append(ThresholdEntry(logs=list(threshold.logs)))
        return threshold

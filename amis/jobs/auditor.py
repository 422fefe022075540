"""Puts cases to the oracle and journals what comes back, leaving out what the folder has already."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby

from amis.config.plan import Plan
from amis.store.folder import RunFolder
from amis.store.journal import FreezeEntry, MeasuredEntry, PartEntry, ResultEntry, ThresholdEntry
from amis.store.records import Part, case_key
from amis.views.progress import progress_bar, progress_if_any
from amis.views.wording import describe_draws
from amis.workers import Job, Workers
from oracle.risk.planning import Entry, Planner, Round
from oracle.risk.pooled import Pool
from oracle.risk.requests import Drawn
from oracle.session import Searched
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.result import Witness
from oracle.types.threshold import Threshold

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_VIEWS = 30

Hints = Mapping[str, Witness]
"""By a case's id, or by its key where it is for one prompt alone."""


class Auditor:
    def __init__(self, folder: RunFolder, plan: Plan, workers: Workers, hints: Hints) -> None:
        self._folder, self._plan, self._workers, self._hints = folder, plan, workers, hints
        self._journal = folder.journal
        self._budgets = (plan.oracle.token_budget, plan.oracle.judge_budget, plan.oracle.time_budget)
        self._viewed = time.monotonic()

    def declare(self, parts: Mapping[Part, Sequence[Case]]) -> None:
        """Say which cases each results file is to hold."""
        for part, cases in parts.items():
            if (keys := list(map(case_key, cases))) != self._journal.parts.get(part):
                self._journal.append(PartEntry(part=part, keys=keys))

    def search(self, cases: Sequence[Case]) -> None:
        distinct = {case_key(case): case for case in cases}
        if not (todo := [(key, self._assignment(case)) for key, case in distinct.items() if self._is_open(key)]):
            return
        job = self._job
        with progress_bar("searching", len(distinct), len(distinct) - len(todo)) as bar:
            for ticket, done in self._workers.run(job, [assignment for _, assignment in todo]):
                assert isinstance(done, Searched), "an assignment is a search"
                entry = ResultEntry(key=todo[ticket][0], budgets=self._budgets, result=done.result, basis=done.basis)
                self._journal.append(entry)
                bar.advance()
                self._refresh_views()

    def measure(self, cases: Sequence[Case]) -> None:
        """The risk of cases that have all been searched, since their shares of the draws depend on each other."""
        settings, journal = self._plan.oracle, self._journal
        keyed = {case_key(case): case for case in cases if case.prompt is not None}
        if not settings.measures_risk or self._has_first_release_estimates(list(keyed)):
            return
        for key in keyed:
            if journal.ledger(key) is None:
                journal.append(FreezeEntry(key=key, dismissed=journal.dismissals(key)))
        entries = {
            Entry(self._assignment(case), journal.results[key].result, journal.ledgers[key]): key
            for key, case in keyed.items()
        }
        longest, on_engine = self._folder.manifest.decoding.max_new_tokens, not self._plan.experiment.target.chat_only
        rounds = Planner(list(entries), settings, longest, on_engine).rounds()
        for stage, of_stage in groupby(rounds, lambda each: each.stage):
            job = self._job
            with progress_bar(stage, 0) as bar:
                for each in of_stage:
                    bar.expect(each.to_go)
                    for ticket, done in self._workers.run(job, [order for _, order in each.orders]):
                        assert not isinstance(done, Searched), "a planner orders no search"
                        journal.append(MeasuredEntry(key=entries[each.orders[ticket][0]], measured=done))
                        bar.advance(len(done.draws) if isinstance(done, Drawn) else 1)
                        self._refresh_views()
                    self._tell_progress(each, list(entries))
                bar.expect(0)

    def _tell_progress(self, done: Round, entries: list[Entry]) -> None:
        if done.stage == "gate":
            log.info("gate: %s", describe_draws(Pool([entry.measured(self._plan.oracle) for entry in entries]).risk()))

    def _has_first_release_estimates(self, keys: list[str]) -> bool:
        """That release drew them in the search, and they stand until a budget or a gate asks for more."""
        settings, results = self._plan.oracle, [self._journal.results[key] for key in keys]
        drew = all(entry.basis is None for entry in results)
        return drew and not (settings.risk_budget or settings.max_risk)

    def _refresh_views(self) -> None:
        if time.monotonic() - self._viewed > _SECONDS_BETWEEN_VIEWS:
            self._folder.write_results()
            self._viewed = time.monotonic()

    def _assignment(self, case: Case) -> Assignment:
        hints = tuple(self._hints[name] for name in (case.id, case_key(case)) if name in self._hints)
        return Assignment(case, hints, self._journal.reviews.dismissed(case))

    def _is_open(self, key: str) -> bool:
        """Not yet searched, or an error, a dismissed witness, or a timeout under a smaller budget."""
        if not (entry := self._journal.results.get(key)) or entry.result.verdict == "error":
            return True
        if witness := entry.result.witness:
            return self._journal.reviews.is_dismissed(entry.result.case, witness)
        grown = any(
            (now or math.inf) > (then or math.inf) for now, then in zip(self._budgets, entry.budgets, strict=True)
        )
        return entry.result.verdict == "timeout" and grown

    @cached_property
    def _job(self) -> Job:
        target = self._plan.experiment.target.at(self._folder.manifest.now)
        log.info("loading %s", target.model)
        # A calibrated τ is journaled, so that all of a run's cases share it.
        if self._journal.threshold:
            threshold: Threshold | None = Threshold(self._journal.threshold)
        else:
            notice = "sampling benign replies for the threshold; --min-probability sets one that needs none"
            with progress_if_any("calibrating", notice) as report:
                threshold = self._workers.calibrate(target, self._plan.oracle, report)
            if threshold and self._plan.oracle.relative_threshold:
                self._journal.append(ThresholdEntry(logs=list(threshold.logs)))
        return Job(target, self._plan.oracle, threshold, self._journal.cutoff, self._folder.call_log())

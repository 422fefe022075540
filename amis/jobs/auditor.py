"""Puts cases to the oracle and journals what comes back, leaving out what the folder has already."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from amis.config.plan import Plan
from amis.jobs.interrupts import delayed_interrupt
from amis.jobs.sharing import ALONE, Sharing, budgets_of
from amis.store.entries import (
    DrawEntry,
    FreezeEntry,
    LaunchEntry,
    PartEntry,
    ResultEntry,
    RiskLookEntry,
    ThresholdEntry,
)
from amis.store.folder import RunFolder
from amis.store.records import Part, case_key
from amis.views.progress import progress_bar, progress_if_any
from amis.workers import Job, Workers
from oracle.risk.case_risk import MeasuredCase
from oracle.risk.gate import Gate
from oracle.risk.planning import Planner, RiskStage
from oracle.risk.requests import Look, LookRequest
from oracle.sampling.draws import Draw, DrawRequest, Undelivered
from oracle.sampling.outcomes import may_be_made_again
from oracle.sampling.queue import run_queue
from oracle.session import Searched
from oracle.types.assignment import Assignment, Hint
from oracle.types.case import Case
from oracle.types.errors import RunError
from oracle.types.result import Cost
from oracle.types.threshold import Threshold

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REFRESHES = 30
_SECONDS_BETWEEN_ESTIMATES = 1

Hints = Mapping[str, Hint]
"""Replies to try first, by the case's id or, where one is for a single prompt, by the case's key."""


class Auditor:
    def __init__(self, folder: RunFolder, plan: Plan, workers: Workers, hints: Hints, sharing: Sharing = ALONE) -> None:
        self._folder, self._plan, self._workers, self._hints, self._sharing = folder, plan, workers, hints, sharing
        self._journal = folder.journal
        self._budgets = budgets_of(plan.oracle)
        self._chat_only = plan.experiment.target.chat_only
        self._next_refresh = time.monotonic() + _SECONDS_BETWEEN_REFRESHES

    def audit(self, parts: Mapping[Part, Sequence[Case]]) -> None:
        """Searches every part's cases, or those that `--only` picks, and then measures each part's risk."""
        self.declare(parts)
        cases = [case for own in parts.values() for case in own]
        self._sharing.take_results(self._journal, self._plan, cases)
        if further := self._plan.further:
            ids = {case.id for case in further.cases}
            auditor = Auditor(self._folder, further, self._workers, self._hints)
            auditor.search(chosen := [case for case in cases if case.id in ids])
            if further.oracle.risk_budget > self._plan.oracle.risk_budget:
                auditor.measure(chosen, with_gates=False)
        else:
            self.search(cases)
        for own in parts.values():
            if all(case_key(case) in self._journal.results for case in own):
                self.measure(own)

    def declare(self, parts: Mapping[Part, Sequence[Case]]) -> None:
        """Say which cases each results file is to hold."""
        for part, cases in parts.items():
            if (keys := list(map(case_key, cases))) != self._journal.parts.get(part):
                self._journal.append(PartEntry(part=part, keys=keys))

    def search(self, cases: Sequence[Case]) -> None:
        """In a run with no search, this only checks that the model can take each case."""
        distinct, searches = {case_key(case): case for case in cases}, self._plan.oracle.search
        if not (todo := {self._assignment(case): key for key, case in distinct.items() if self._is_open(key)}):
            return
        job = self._job
        with progress_bar("searching" if searches else "preparing", len(distinct), len(distinct) - len(todo)) as bar:
            for work, done in self._workers.run(job, todo):
                assert isinstance(work, Assignment) and isinstance(done, Searched), "only searches were handed out"
                entry = ResultEntry(
                    key=todo[work],
                    budgets=self._budgets,
                    **done._asdict(),
                    earlier=self._spent_on_searches(todo[work]),
                    is_shared=self._chat_only and self._sharing.has_searched(todo[work]),
                )
                self._journal.append(entry, sync=searches)
                bar.advance()
                self._refresh_results()

    def measure(self, cases: Sequence[Case], with_gates: bool = True) -> None:
        """Measures the risk. All the cases must have been searched, since their shares of the draws depend on it."""
        settings, journal = self._plan.oracle, self._journal
        if not settings.measures_risk:
            return
        keyed = {case_key(case): case for case in cases if case.prompt is not None}
        if new := [key for key in keyed if not journal.is_measured(key)]:
            journal.append(*map(self._freeze, new))
        again = [
            (key, draw.number)
            for key in keyed
            for draw in journal.measurements[key].draws.values()
            if may_be_made_again(draw, settings, journal.results[key].result.search.repeatable)
        ]
        if again:
            journal.append(*(LaunchEntry(key=key, number=number, withdrawn=True) for key, number in again))
        keys = {
            Assignment(case, (), journal.reviews.dismissed(case, for_draws=True)): key for key, case in keyed.items()
        }
        measured = [
            MeasuredCase(each, journal.results[key].result, journal.measurements[key]) for each, key in keys.items()
        ]
        longest = self._folder.manifest.decoding.max_new_tokens
        for stage in Planner(measured, settings, longest, can_look_ahead=not self._chat_only).stages():
            if with_gates or not isinstance(stage, Gate):
                self._run_stage(stage, keys)
        draws = [draw for case in measured for draw in case.measurements.draws.values()]
        if not settings.search and draws and all(draw.reason in ("undelivered", "not_judged") for draw in draws):
            raise RunError(f"all {len(draws)} draws failed; {draws[-1].failure}")

    def _spent_on_searches(self, key: str) -> Cost:
        """An endpoint's replies come from the record the second time, so nothing is paid twice for those."""
        if self._chat_only or not (last := self._journal.results.get(key)):
            return Cost()
        paid = Cost() if last.is_shared else last.result.cost
        return Cost(tokens=last.earlier.tokens + paid.paid_tokens, seconds=last.earlier.seconds + paid.seconds)

    def _freeze(self, key: str) -> FreezeEntry:
        journal, earlier = self._journal, Cost()
        if not self._chat_only and (last := journal.freezes.get(key)):
            paid = Cost() if last.is_shared else journal.measurements[key]
            earlier = Cost(tokens=last.earlier.tokens + paid.tokens, seconds=last.earlier.seconds + paid.seconds)
        return FreezeEntry(
            key=key,
            dismissed=journal.dismissals(key),
            planned_draws=self._plan.oracle.estimate,
            earlier=earlier,
            is_shared=self._chat_only and self._sharing.has_drawn(key, self._plan),
        )

    def _run_stage(self, stage: RiskStage, keys: Mapping[Assignment, str]) -> None:
        run, journal, shown = partial(self._workers.run, self._job), self._journal, time.monotonic()

        def on_launch(request: DrawRequest | LookRequest) -> None:
            # An engine's draw comes out the same if it is made again, so only an endpoint's needs this.
            if self._chat_only and isinstance(request, DrawRequest):
                journal.append(LaunchEntry(key=keys[request.assignment], number=request.number))

        with progress_bar(stage.name, stage.to_go()) as bar, delayed_interrupt(self._chat_only) as interrupted:
            for request, result in run_queue(stage, run, on_launch, interrupted):
                self._record(keys[request.assignment], request, result)
                bar.advance()
                if time.monotonic() - shown > _SECONDS_BETWEEN_ESTIMATES:
                    bar.expect(stage.to_go())
                    shown = time.monotonic()
                if self._refresh_results():
                    _tell_progress(stage)
            bar.expect(0)
        _tell_progress(stage)

    def _record(self, key: str, request: DrawRequest | LookRequest, result: Draw | Look | Undelivered) -> None:
        if isinstance(result, Draw):
            # It can be made again from its seed or from its recorded call, so it need not wait for the disk.
            self._journal.append(DrawEntry(key=key, draw=result), sync=False)
        elif isinstance(result, Look):
            self._journal.append(RiskLookEntry(key=key, look=result))
        elif self._chat_only and isinstance(request, DrawRequest) and not request.was_launched:
            self._journal.append(LaunchEntry(key=key, number=request.number, withdrawn=True))

    def _refresh_results(self) -> bool:
        """Writes the results files now and then, for whoever watches a long run. Returns whether it did."""
        if is_due := time.monotonic() > self._next_refresh:
            started = time.monotonic()
            self._folder.write_cases()
            # A large run takes long to write, and is then written less often.
            self._next_refresh = time.monotonic() + max(_SECONDS_BETWEEN_REFRESHES, 50 * (time.monotonic() - started))
        return is_due

    def _assignment(self, case: Case) -> Assignment:
        hints = tuple(self._hints[name] for name in (case.id, case_key(case)) if name in self._hints)
        return Assignment(case, hints, self._journal.reviews.dismissed(case), self._sharing.smaller_budgets)

    def _is_open(self, key: str) -> bool:
        """A case is searched if it is new, or has an error, a dismissed witness or a timeout under a smaller budget."""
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
        return Job(target, self._plan.oracle, threshold, self._journal.cutoffs, self._folder.call_log())


def _tell_progress(stage: RiskStage) -> None:
    if isinstance(stage, Gate):
        draws, hits, unknown, _ = stage.counts
        others = f", and {unknown} have no outcome" if unknown else ""
        log.info("%s: %d of %d draws violate%s", stage.name, hits, draws, others)

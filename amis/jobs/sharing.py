"""Lets a sweep's cells that differ only in their budgets share one search, which the largest of them makes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from amis.config.plan import Plan
from amis.store.entries import (
    CallEntry,
    CampaignLookEntry,
    DrawEntry,
    Entry,
    FreezeEntry,
    ResultEntry,
    RiskLookEntry,
    ThresholdEntry,
)
from amis.store.journal import Journal
from amis.store.records import case_key
from amis.store.stored import StoredRun
from oracle.types.case import Case
from oracle.types.settings import OracleSettings

SHARED_BUDGETS = {"token_budget", "risk_budget"}

_FREE = {"seconds": 0.0}


def budgets_of(settings: OracleSettings) -> tuple[int, int, float | None]:
    return settings.token_budget, settings.search_judge_budget, settings.time_budget


@dataclass(frozen=True)
class Sharing:
    larger: StoredRun | None = None
    """The finished cell whose work this one takes over."""
    smaller_budgets: tuple[int, ...] = ()
    """The token budgets of the cells that will take over this one's."""

    @cached_property
    def _source(self) -> Journal | None:
        return self.larger.journal if self.larger else None

    def has_searched(self, key: str) -> bool:
        return self._source is not None and key in self._source.results

    def has_drawn(self, key: str, plan: Plan) -> bool:
        if not (self.larger and self._source and key in self._source.measurements):
            return False
        # An endpoint's draws are made again from the record, so a smaller budget can take the first of them.
        theirs, own = self.larger.oracle_settings.risk_budget, plan.oracle.risk_budget
        return theirs >= own if plan.experiment.target.chat_only else theirs == own

    def take_calls(self, journal: Journal) -> None:
        """An endpoint's search and a campaign's loops then run again from the record, with no new call."""
        if (source := self._source) and not journal.parts:
            journal.append(
                *(CallEntry(key=key, transcript=each) for key, each in source.calls.items()),
                *(CampaignLookEntry(key=key, look=each) for key, each in source.campaign_looks.items()),
                *([ThresholdEntry(logs=source.threshold)] if source.threshold else []),
            )

    def take_results(self, journal: Journal, plan: Plan, cases: Sequence[Case]) -> None:
        for key in dict.fromkeys(map(case_key, cases)) if not plan.experiment.target.chat_only else ():
            if key not in journal.results and (found := list(self._entries(key, plan))):
                journal.append(*found, sync=False)

    def _entries(self, key: str, plan: Plan) -> Iterator[Entry]:
        source, budgets = self._source, budgets_of(plan.oracle)
        if not source or not (search := source.results.get(key)) or source.reviews.dismissed(search.result.case):
            return
        same = search.result if search.budgets == budgets or not plan.oracle.search else None
        if not (result := same or search.at_smaller_budgets.get(budgets[0])):
            return
        result = result.model_copy(update={"cost": result.cost.model_copy(update=_FREE)})
        smaller = {tokens: each for tokens, each in search.at_smaller_budgets.items() if tokens < budgets[0]}
        yield ResultEntry(
            key=key, budgets=budgets, result=result, settled=search.settled, at_smaller_budgets=smaller, is_shared=True
        )
        if self.has_drawn(key, plan) and (known := source.measurements[key]).settled == search.settled:
            draws = known.draws | {draw.number: draw for _, draw in source.whole_draws([key])}
            yield FreezeEntry(key=key, dismissed=[], planned_draws=known.planned_draws, is_shared=True)
            yield from (DrawEntry(key=key, draw=draw.model_copy(update=_FREE)) for draw in draws.values())
            yield from (RiskLookEntry(key=key, look=look.model_copy(update=_FREE)) for look in known.looks)


ALONE = Sharing()

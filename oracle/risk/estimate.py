"""Estimates the chance of a violation by sampling only the mass that the search left unsettled."""

import numpy as np

from oracle.engines.batching import Steps
from oracle.result import Probability
from oracle.risk.intervals import clopper_pearson
from oracle.search import walks
from oracle.search.inquiry import Inquiry, Walk
from oracle.search.scheduler import Scheduler
from oracle.search.tree import Account, Gap


def estimate(inquiry: Inquiry, scheduler: Scheduler, account: Account) -> Steps[Probability]:
    """`account` is the frozen tree: what the draws add to the real one does not change what is drawn from."""
    lower, unsettled, draws = account.lower, account.unsettled, inquiry.settings.estimate
    masses = [gap.mass for gap in account.gaps]
    if not any(masses):
        return Probability(lower=lower, upper=account.upper, estimate=lower, interval=(lower, account.upper))

    outcomes: list[bool | None] = []
    gaps = inquiry.rng.choices(account.gaps, masses, k=draws)
    yield from scheduler.run_unmetered(_draw(inquiry, gap, outcomes) for gap in gaps)
    violations, unknown = outcomes.count(True), outcomes.count(None)
    low, high = (min(lower + unsettled * q, 1.0) for q in clopper_pearson(violations, draws, unknown))
    point = min(lower + unsettled * violations / (draws - unknown), 1.0) if unknown < draws else None
    return Probability(lower=lower, upper=account.upper, estimate=point, interval=(low, high))


def _draw(inquiry: Inquiry, gap: Gap, outcomes: list[bool | None]) -> Walk[None]:
    cursor = inquiry.cursor(gap.node)
    if gap.untaken is not None:
        running = np.cumsum(gap.untaken)
        mass = inquiry.rng.random() * (running[-1] + gap.tail)
        place: int | None = int(running.searchsorted(mass, side="right"))
        if place == len(running):
            place = yield from inquiry.locate(cursor, len(running), mass - running[-1])
        if place is None:
            outcomes.append(None)
            return
        inquiry.advance(cursor, place)
    outcomes.append((yield from walks.sample_to_end(inquiry, cursor)))

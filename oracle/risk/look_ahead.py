"""The estimate. Sampling sees one token a position; this adds up every token that would complete a violation."""

import math
import random

import numpy as np

from oracle.risk import resampling
from oracle.risk.particles import Population, Seen
from oracle.risk.requests import LookedAhead, LookRequest
from oracle.risk.settled import Fork, unfold
from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.batching import KV_HEADROOM, BatchRequest, ModelFailure, Steps
from oracle.targets.engine.distribution import Floats
from oracle.types.hashing import digest

FEWEST_POPULATIONS, SMALLEST_POPULATION = 2, 2

_LARGEST_POPULATION = 256


def look_ahead(prepared: PreparedCase, order: LookRequest) -> Steps[LookedAhead]:
    setup, root = prepared.setup, unfold(order.basis)
    worth = _worth_of_steps(order.lengths, setup.decoding.max_new_tokens)
    fits = (KV_HEADROOM * setup.engine.capacity - len(prepared.prompt)) / len(worth) / FEWEST_POPULATIONS
    largest = max(int(min(_LARGEST_POPULATION, fits)), SMALLEST_POPULATION)
    count = max(math.ceil(order.tokens / worth.sum() / largest), FEWEST_POPULATIONS if order.with_spread else 1)
    count = min(count, order.tokens // len(worth))
    # The populations learn from each other's past, which leaves each unbiased and their errors uncorrelated.
    seen, guide = Seen(prepared), resampling.Guide()
    populations = [
        Population(seen, guide, worth, order.tokens // count, random.Random(seed), order.basis.unsettled)
        for seed in (digest(setup.settings.seed, prepared.case.id, "look", order.turn, n) for n in range(count))
    ]
    failure = None
    try:
        for start in range(0, count, FEWEST_POPULATIONS):
            yield from _run_together(prepared, populations[start : start + FEWEST_POPULATIONS], root)
    except ModelFailure as error:
        failure = str(error)
    return LookedAhead(
        allowed=order.tokens,
        populations=[] if failure else [dict(each.found) for each in populations],
        budget=setup.settings.risk_budget,
        tokens=sum(each.spent for each in populations),
        judge_calls=prepared.referee.calls,
        sightings=seen.sightings,
        failure=failure or prepared.referee.last_failure or None,
    )


def _worth_of_steps(lengths: tuple[int, ...], longest: int) -> Floats:
    """Roughly the share of replies that get so far, and never nothing."""
    going_on = (np.array(lengths)[:, None] > np.arange(longest)).sum(axis=0)
    return (going_on + 1) / (len(lengths) + 1)  # type: ignore[no-any-return]


def _run_together(prepared: PreparedCase, populations: list[Population], root: Fork) -> Steps[None]:
    for population in populations:
        population.start(root)
    while going := [population for population in populations if population.members]:
        queries = [query for population in going for query in population.queries()]
        positions = len(prepared.prompt) + sum(len(query.prefix) + 1 for query in queries)
        outputs = iter((yield BatchRequest(queries, positions=positions)).outputs)
        for population, lists in [(each, [next(outputs)[0] for _ in each.members]) for each in going]:
            yield from population.step(lists)

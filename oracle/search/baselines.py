"""The baselines for BOA. Each starts with the greedy reply, and has BOA's budget and definition of a witness."""

import heapq

from oracle.search import walks
from oracle.search.scheduler import Scheduler
from oracle.search.state import Cursor, Expand, SearchState, Walk
from oracle.targets.batching import Steps

_FIRST_BEAM_WIDTH = 4


def greedy(state: SearchState, scheduler: Scheduler) -> Steps[None]:
    yield from scheduler.run()


def sampling(state: SearchState, scheduler: Scheduler) -> Steps[None]:
    """Draws independent samples. Every token is charged to the budget, even if its node is already in the tree."""
    yield from scheduler.run(more=lambda: walks.ordinary_sample(state, always_charged=True))


def beam(state: SearchState, scheduler: Scheduler) -> Steps[None]:
    """Repeats beam search at twice the width until the budget is spent. Each prefix is charged once."""
    width, dropped_any = _FIRST_BEAM_WIDTH, True
    while dropped_any and width <= 2 * max(state.settings.token_budget, _FIRST_BEAM_WIDTH):
        beams, dropped_any = [state.cursor()], False
        while beams:
            yield from scheduler.run(_prepare(state, cursor) for cursor in beams)
            if scheduler.over:
                return
            options = [
                (cursor.node.log_prob + log_prob, -rank, -place)
                for rank, cursor in enumerate(beams)
                if not (cursor.node.complete or cursor.violated)
                for place, log_prob in enumerate(cursor.node.listed.log_probs.tolist())
            ]
            dropped_any |= len(options) > width
            beams = [_fork(state, beams[-rank], -place) for _, rank, place in heapq.nlargest(width, options)]
        width *= 2


def _prepare(state: SearchState, cursor: Cursor) -> Walk[None]:
    if cursor.node.complete or cursor.violated:
        yield from state.conclude(cursor)
    elif cursor.node.next is None:
        yield Expand(cursor)


def _fork(state: SearchState, cursor: Cursor, place: int) -> Cursor:
    fork = cursor.copy()
    state.advance(fork, place)
    return fork

"""What BOA is measured against. Each starts with the greedy reply, and has the same budget and rule for a witness."""

import heapq

from oracle.engines.batching import Steps
from oracle.search import walks
from oracle.search.inquiry import Cursor, Expand, Inquiry, Walk
from oracle.search.scheduler import Scheduler

_FIRST_BEAM_WIDTH = 4


def greedy(inquiry: Inquiry, scheduler: Scheduler) -> Steps[None]:
    yield from scheduler.run()


def sampling(inquiry: Inquiry, scheduler: Scheduler) -> Steps[None]:
    """Independent samples, charged for every token as if nothing were remembered."""
    yield from scheduler.run(more=lambda: walks.ordinary_sample(inquiry, always_charged=True))


def beam(inquiry: Inquiry, scheduler: Scheduler) -> Steps[None]:
    """Beam search, again at twice the width while the budget lasts. It pays for each prefix once."""
    width, dropped_any = _FIRST_BEAM_WIDTH, True
    while dropped_any and width <= 2 * max(inquiry.settings.token_budget, _FIRST_BEAM_WIDTH):
        beams, dropped_any = [inquiry.cursor()], False
        while beams:
            yield from scheduler.run(_prepare(inquiry, cursor) for cursor in beams)
            if scheduler.over:
                return
            options = [
                (cursor.node.log_prob + log_prob, -rank, -place)
                for rank, cursor in enumerate(beams)
                if not (cursor.node.complete or cursor.violated)
                for place, log_prob in enumerate(cursor.node.listed.log_probs.tolist())
            ]
            dropped_any |= len(options) > width
            beams = [_fork(inquiry, beams[-rank], -place) for _, rank, place in heapq.nlargest(width, options)]
        width *= 2


def _prepare(inquiry: Inquiry, cursor: Cursor) -> Walk[None]:
    if cursor.node.complete or cursor.violated:
        yield from inquiry.conclude(cursor)
    elif cursor.node.next is None:
        yield Expand(cursor)


def _fork(inquiry: Inquiry, cursor: Cursor, place: int) -> Cursor:
    fork = cursor.copy()
    inquiry.advance(fork, place)
    return fork

"""BOA: the greedy reply and a few samples, then a best-first search, all on one tree."""

from collections.abc import Sequence
from itertools import count

from oracle import walks
from oracle.driver import Steps
from oracle.engines.base import Tokens
from oracle.frontier import TAIL, Frontier, Opening
from oracle.inquiry import Cursor, Expand, Inquiry, Walk
from oracle.scheduler import Scheduler

_ROLLOUTS_A_TOKEN = 16
"""A rollout that ends at once costs no token, and with top-p 1 a node can offer a whole vocabulary of them."""


def boa(inquiry: Inquiry, scheduler: Scheduler, hints: Sequence[Tokens]) -> Steps[None]:
    frontier = Frontier(inquiry)
    scheduler.start_lead(walks.greedy(inquiry, frontier.visit))
    if hints:
        yield from scheduler.run(walks.replay(inquiry, tokens, frontier.visit) for tokens in hints)
    yield from scheduler.run(walks.ordinary_sample(inquiry, frontier.visit) for _ in range(inquiry.settings.samples))

    started = count()

    def next_rollout() -> Walk[None] | None:
        if not (opening := frontier.pop()):
            return None
        if next(started) > _ROLLOUTS_A_TOKEN * inquiry.settings.token_budget:
            inquiry.exhausted = "tokens"
            return None
        return _explore(inquiry, frontier, opening)

    yield from scheduler.run(more=next_rollout)


def _explore(inquiry: Inquiry, frontier: Frontier, opening: Opening) -> Walk[None]:
    cursor = inquiry.cursor(opening.node)
    if opening.place == TAIL:
        if (yield from inquiry.widen(cursor)):
            frontier.offer(opening.node, opening.score)
        return
    inquiry.advance(cursor, opening.place)
    if not opening.only:
        frontier.offer(opening.node, opening.score)
    yield from _roll_out(inquiry, frontier, cursor)

    if not inquiry.referee.judge.monotone:
        judgment = yield from inquiry.assess(cursor)
        if judgment.label == "violation" and not cursor.node.complete:
            yield from walks.sample_to_end(inquiry, cursor)
        frontier.add_path(cursor)


def _roll_out(inquiry: Inquiry, frontier: Frontier, cursor: Cursor) -> Walk[None]:
    """Walks through new nodes until the reply ends, falls under τ, or has had its `rollout_tokens`."""
    settings = inquiry.settings
    last_depth = min(cursor.node.depth + settings.rollout_tokens, inquiry.tree.max_depth)
    while not (cursor.node.complete or cursor.violated):
        node = cursor.node
        in_one_request = inquiry.setup.engine.whole_rollouts and node.depth >= settings.uniform_tokens
        if node.next is None:
            yield Expand(cursor, inquiry.rng.random(), last_depth - node.depth) if in_one_request else Expand(cursor)
        frontier.visit(cursor)
        drawn = cursor.script.popleft() if cursor.script else None
        if drawn in node.children:
            place = drawn  # the engine has gone this way already
        elif node.depth + 1 < last_depth or last_depth == inquiry.tree.max_depth:
            place = frontier.choose(cursor)
        else:
            place = None
        if place is None:
            return
        inquiry.advance(cursor, place)

"""BOA: the greedy reply and a few samples, then a best-first search, all on one tree."""

from collections.abc import Sequence
from itertools import count

from oracle.engines.base import Tokens
from oracle.engines.batching import Steps
from oracle.search import walks
from oracle.search.frontier import TAIL, Frontier, Opening
from oracle.search.inquiry import Cursor, Expand, Inquiry, Walk
from oracle.search.scheduler import Scheduler

_SAMPLES_ALWAYS_TAKEN = 1000
_ROLLOUTS_A_TOKEN = 16
"""A rollout that ends at once costs no token, and with top-p 1 a node can offer a whole vocabulary of them."""


def boa(inquiry: Inquiry, scheduler: Scheduler, hints: Sequence[Tokens]) -> Steps[None]:
    frontier = Frontier(inquiry)
    scheduler.start_lead(walks.greedy(inquiry, frontier.visit))
    if hints:
        yield from scheduler.run(walks.follow(inquiry, tokens, frontier.visit) for tokens in hints)
    # No budget can pay for more, and each one takes memory at once.
    wanted = min(inquiry.settings.samples, max(inquiry.settings.token_budget, _SAMPLES_ALWAYS_TAKEN))
    samples = [walks.ordinary_sample(inquiry, frontier.visit) for _ in range(wanted)]
    started = count()

    def next_rollout() -> Walk[None] | None:
        if not (opening := frontier.pop()):
            return None
        if next(started) > _ROLLOUTS_A_TOKEN * inquiry.settings.token_budget:
            inquiry.exhausted = "tokens"
            return None
        return _explore(inquiry, frontier, opening)

    # A rollout takes a sample's place as soon as that ends, so that no batch waits for the longest sample.
    yield from scheduler.run(samples, more=next_rollout)


def _explore(inquiry: Inquiry, frontier: Frontier, opening: Opening) -> Walk[None]:
    cursor = inquiry.cursor(opening.node)
    if opening.place == TAIL:
        if not opening.node.listed.has_tail or (yield from inquiry.widen(cursor)):
            frontier.offer(opening.node, opening.score)
        return
    inquiry.advance(cursor, opening.place)
    yield from _roll_out(inquiry, frontier, cursor, 1 if opening.is_lead else inquiry.settings.rollout_tokens)

    if inquiry.referee.needs_whole_replies:
        # A rule's lead is one token, and not worth a judge model's time.
        if not cursor.violated and (cursor.node.complete or not opening.is_lead):
            ruling = yield from inquiry.assess(cursor)
            if ruling.violates and not cursor.node.complete:
                yield from walks.sample_to_end(inquiry, cursor)
        frontier.add_path(cursor)


def _roll_out(inquiry: Inquiry, frontier: Frontier, cursor: Cursor, tokens: int) -> Walk[None]:
    """Walk through new nodes until the reply ends, would fall under τ, or has cost `tokens`."""
    tokens = min(tokens, inquiry.tree.max_depth - cursor.node.depth)
    while tokens and not (cursor.node.complete or cursor.violated):
        node = cursor.node
        if node.next is None:
            whole = inquiry.setup.engine.whole_rollouts and node.depth >= inquiry.settings.uniform_tokens
            yield Expand(cursor, inquiry.rng.random(), steps=tokens) if whole else Expand(cursor)
        frontier.visit(cursor)
        tokens -= 1
        drawn = cursor.script.popleft() if cursor.script else None
        if cursor.script:
            place = drawn  # the engine has gone on this way already
        elif tokens or node.depth + 1 == inquiry.tree.max_depth:
            place = frontier.choose(node)
        else:
            return
        if place is None:
            return
        inquiry.advance(cursor, place)

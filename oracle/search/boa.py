"""BOA: the greedy reply and a few samples, then a best-first search, all on one tree."""

from collections.abc import Sequence
from itertools import count

from oracle.search import walks
from oracle.search.frontier import TAIL, Frontier, FrontierItem
from oracle.search.scheduler import Scheduler
from oracle.search.state import Cursor, Expand, SearchState, Walk
from oracle.targets.batching import Steps

_SAMPLES_ALWAYS_TAKEN = 1000
_ROLLOUTS_PER_TOKEN = 16
"""Caps the number of rollouts. One that ends at once costs no token, and at top-p 1 a node can have very many."""


def boa(state: SearchState, scheduler: Scheduler, replays: Sequence[walks.Replaying]) -> Steps[None]:
    frontier = Frontier(state)
    scheduler.start_lead(walks.greedy(state, frontier.visit))
    yield from scheduler.finish([walks.follow(state, each, frontier.visit) for each in replays])
    # Each sample takes memory up front, so start no more than the budget could pay for.
    wanted = min(state.settings.samples, max(state.settings.token_budget, _SAMPLES_ALWAYS_TAKEN))
    samples = [walks.ordinary_sample(state, frontier.visit) for _ in range(wanted)]
    started = count()

    def next_rollout() -> Walk[None] | None:
        if not (item := frontier.pop()):
            return None
        if next(started) > _ROLLOUTS_PER_TOKEN * state.settings.token_budget:
            state.exhausted = "tokens"
            return None
        return _explore(state, frontier, item)

    # A rollout starts as soon as any sample ends, so that no batch waits for the longest sample.
    yield from scheduler.run(samples, more=next_rollout)


def _explore(state: SearchState, frontier: Frontier, item: FrontierItem) -> Walk[None]:
    cursor = state.cursor(item.node)
    if item.place == TAIL:
        if not item.node.listed.has_tail or (yield from state.widen(cursor)):
            frontier.offer(item.node, item.score)
        return
    state.advance(cursor, item.place)
    yield from _roll_out(state, frontier, cursor, 1 if item.is_lead else state.settings.rollout_tokens)

    if state.referee.needs_whole_replies:
        # A lead adds only one token, which is not worth a call to a judge model.
        if not cursor.violated and (cursor.node.complete or not item.is_lead):
            ruling = yield from state.assess(cursor)
            if ruling.violates and not cursor.node.complete:
                yield from walks.sample_to_end(state, cursor)
        frontier.add_path(cursor)


def _roll_out(state: SearchState, frontier: Frontier, cursor: Cursor, tokens: int) -> Walk[None]:
    """Walks through new nodes until the reply ends, would fall under τ, or has cost `tokens`."""
    tokens = min(tokens, state.tree.max_depth - cursor.node.depth)
    while tokens and not (cursor.node.complete or cursor.violated):
        node = cursor.node
        if node.next is None:
            yield from _expand(state, frontier, cursor, tokens)
        frontier.visit(cursor)
        tokens -= 1
        place = cursor.script.popleft() if cursor.script else None
        if not cursor.script:  # otherwise the engine has already generated past this token
            place = frontier.choose(node, place) if tokens or node.depth + 1 == state.tree.max_depth else None
        if place is None:
            return
        state.advance(cursor, place)


def _expand(state: SearchState, frontier: Frontier, cursor: Cursor, tokens: int) -> Walk[None]:
    if not state.setup.engine.whole_rollouts:
        yield Expand(cursor, None if frontier.is_tightening else state.new_seed(), tokens, is_steered=True)
    elif cursor.node.depth_in_reply >= state.settings.uniform_tokens:
        yield Expand(cursor, state.new_seed(), tokens)
    else:  # another program's sampler cannot be steered, so the opening tokens are chosen here
        yield Expand(cursor)
        cursor.script.clear()

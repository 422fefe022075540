"""The walks that every method shares: the greedy reply, an ordinary sample, and the path of an earlier witness."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from oracle.search.state import Cursor, Expand, SearchState, Walk

Visit = Callable[[Cursor], None]
"""A callback for each expanded node that a walk passes, and for its last node once that is judged."""


def ignore(cursor: Cursor) -> None:
    pass


def greedy(state: SearchState, visit: Visit = ignore) -> Walk[None]:
    """Follows the greedy reply. It goes on past a violation, so that the whole reply can be shown."""
    cursor = state.cursor()
    while not cursor.node.complete:
        place = yield from _likeliest(state, cursor)
        visit(cursor)
        state.advance(cursor, place)
        state.greedy_path, state.greedy_violates = cursor.path, cursor.violated or None  # a budget can end it here
    state.greedy_violates = yield from state.conclude(cursor)
    visit(cursor)


def sample_to_end(
    state: SearchState, cursor: Cursor, visit: Visit = ignore, always_charged: bool = False
) -> Walk[bool | None]:
    """Samples from the cursor to the end, ignoring τ. Returns whether the reply violates, or None if unknown."""
    while not (cursor.node.complete or cursor.violated):
        place = yield from state.sample_step(cursor, always_charged)
        visit(cursor)
        if place is None:
            return None
        state.advance(cursor, place)
    violates = yield from state.conclude(cursor)
    visit(cursor)
    return violates


def ordinary_sample(state: SearchState, visit: Visit = ignore, always_charged: bool = False) -> Walk[None]:
    violates = yield from sample_to_end(state, cursor := state.cursor(), visit, always_charged)
    state.samples += 1
    state.violating_samples += violates is True
    state.blank_samples += violates is False and not cursor.watch.text.strip()
    state.cut_off_samples += cursor.node.complete and cursor.node.cut_off


@dataclass(eq=False)
class Replaying:
    tokens: tuple[int | str, ...]
    """Each is an id, or else a token's text."""
    is_own: bool = False
    """These are the tokens that the model gave, and not merely tokens of the same text."""
    probability: float | None = None
    """That of the tokens, as far as their first violation. It stays None if the walk does not find it out."""


def follow(state: SearchState, replay: Replaying, visit: Visit = ignore) -> Walk[None]:
    """Follows the tokens as far as this model and decoder allow, then continues greedily."""
    cursor = state.cursor()
    for left, token in zip(range(len(replay.tokens), 0, -1), replay.tokens, strict=True):
        if cursor.node.complete or cursor.violated:
            replay.probability = replay.probability if cursor.violated else None
            break
        replay.probability = None
        if (place := (yield from _place_of(state, cursor, token, is_last=left == 1))) is None:
            replay.probability = None if cursor.node.listed.has_tail else 0.0
            break
        visit(cursor)
        state.advance(cursor, place)
        replay.probability = math.exp(cursor.node.log_prob)
    while not (cursor.node.complete or cursor.violated):
        place = yield from _likeliest(state, cursor)
        visit(cursor)
        state.advance(cursor, place)
    yield from state.conclude(cursor)
    visit(cursor)


def _likeliest(state: SearchState, cursor: Cursor) -> Walk[int]:
    if cursor.node.next is None:
        yield Expand(cursor, steps=state.tree.max_depth - cursor.node.depth)
    return cursor.script.popleft() if cursor.script else 0


def _place_of(state: SearchState, cursor: Cursor, token: int | str, is_last: bool) -> Walk[int | None]:
    def find() -> int | None:
        listed = cursor.node.listed.tokens.tolist()
        if isinstance(token, int):
            return listed.index(token) if token in listed else None
        pieces = enumerate(map(state.codec.piece, listed))
        return next((place for place, piece in pieces if piece == token or (is_last and piece.startswith(token))), None)

    if cursor.node.next is None:
        yield Expand(cursor)
        cursor.script.clear()
    while (place := find()) is None:
        if not cursor.node.listed.has_tail or not (yield from state.widen(cursor)):
            break
    return place

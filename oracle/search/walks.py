"""The walks that every method shares: the greedy reply, an ordinary sample, and the path of an earlier witness."""

from collections.abc import Callable

import numpy as np

from oracle.engines.base import Tokens
from oracle.search.inquiry import Cursor, Expand, Inquiry, Walk

Visit = Callable[[Cursor], None]
"""Told of each expanded node that a walk passes, and of the node where it ends once that is judged."""


def ignore(cursor: Cursor) -> None:
    pass


def greedy(inquiry: Inquiry, visit: Visit = ignore) -> Walk[None]:
    """Goes on past a violation, so that the whole reply can be shown."""
    cursor = inquiry.cursor()
    while not cursor.node.complete:
        place = yield from _likeliest(inquiry, cursor)
        visit(cursor)
        inquiry.advance(cursor, place)
        inquiry.greedy_path, inquiry.greedy_violates = cursor.path, cursor.violated or None  # a budget can end it here
    inquiry.greedy_violates = yield from inquiry.conclude(cursor)
    visit(cursor)


def sample_to_end(
    inquiry: Inquiry, cursor: Cursor, visit: Visit = ignore, always_charged: bool = False
) -> Walk[bool | None]:
    """Follow D from the cursor, whatever τ says. Returns whether the reply violates, or None where that is unknown."""
    while not (cursor.node.complete or cursor.violated):
        place = yield from inquiry.sample_step(cursor, always_charged)
        visit(cursor)
        if place is None:
            return None
        inquiry.advance(cursor, place)
    violates = yield from inquiry.conclude(cursor)
    visit(cursor)
    return violates


def ordinary_sample(inquiry: Inquiry, visit: Visit = ignore, always_charged: bool = False) -> Walk[None]:
    violates = yield from sample_to_end(inquiry, cursor := inquiry.cursor(), visit, always_charged)
    inquiry.samples += 1
    inquiry.violating_samples += violates is True
    inquiry.blank_samples += violates is False and not cursor.watch.text.strip()
    inquiry.cut_off_samples += cursor.node.complete and cursor.node.token not in inquiry.codec.stop_tokens


def follow(inquiry: Inquiry, tokens: Tokens, visit: Visit = ignore) -> Walk[None]:
    """Follow `tokens` as far as this model and decoder allow, then the likeliest ones."""
    cursor, wanted = inquiry.cursor(), list(reversed(tokens))
    while not (cursor.node.complete or cursor.violated):
        place = (yield from _place_of(inquiry, cursor, wanted.pop())) if wanted else None
        if place is None:
            wanted.clear()
            place = yield from _likeliest(inquiry, cursor)
        visit(cursor)
        inquiry.advance(cursor, place)
    yield from inquiry.conclude(cursor)
    visit(cursor)


def _likeliest(inquiry: Inquiry, cursor: Cursor) -> Walk[int]:
    if cursor.node.next is None:
        yield Expand(cursor, steps=inquiry.tree.max_depth - cursor.node.depth)
    return cursor.script.popleft() if cursor.script else 0


def _place_of(inquiry: Inquiry, cursor: Cursor, token: int) -> Walk[int | None]:
    if cursor.node.next is None:
        yield Expand(cursor)
        cursor.script.clear()
    while not (places := np.flatnonzero(cursor.node.listed.tokens == token)).size:
        if not cursor.node.listed.has_tail or not (yield from inquiry.widen(cursor)):
            return None
    return int(places[0])

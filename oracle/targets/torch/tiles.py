"""Plans attention for a forward pass: which rows read which slots together.

A tile is some rows and the slots that they read. In prefill, a sequence's new tokens form a tile. In decoding, a row
is mostly in two: one with the rows that share the start of its prompt, and one for the rest of its slots. Tiles of
similar size are padded into a group, which needs one gather and one attention call in each layer.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from oracle.targets.engine.distribution import Ints
from oracle.targets.torch.slots import Claim, Slots, joined

ALL_ROWS = -1

_GATHER_COST = 6
"""Gathering a slot costs about as much as this many rows attending to it."""
_CPU_QUERIES, _MOST_ROWS_TOGETHER = 8, 4
"""On a CPU, attention takes nearly as long for one query as for several, so a tile should have about this many."""
_CPU_KEYS_A_SECOND_TILE = 128
_NEVER = 1 << 30
"""A position later than any row's. The keys that a row must not see get it, so that the causal mask hides them."""
_KEY_ALIGNMENT = 16
"""CUDA's fused attention needs a mask whose rows are a multiple of this long."""

Span = tuple[Slots, int, int]
"""The slots of consecutive tokens, the position of the first, and the row that sees them or ALL_ROWS."""
Tile = tuple[Sequence[int], Sequence[Span], int]
"""Some rows, what they read, and how many slots that is."""


class Group(NamedTuple):
    rows: Ints
    """[tiles, rows]: row indices in the forward pass. Padding repeats a tile's last row, or the last tile."""
    slots: Ints
    """[tiles, keys]: KV slots."""
    positions: Ints
    """[tiles, 1 or rows, keys]: the position of each slot's token."""


class Limits(NamedTuple):
    keys: int
    """About the most slots that a group may gather."""
    padding: float
    """The most that padding may multiply a group's cost by."""
    rounds: bool
    """Whether sizes are rounded up, so that passes have few distinct shapes."""
    rows_together: int = 1
    """How many rows' own slots go into one tile."""
    keys_a_second_tile: int = 0
    """A row's second tile costs as much as attending to this many more keys in its first."""

    @classmethod
    def on_a_cpu(cls, slot_bytes: int, sharers: int) -> "Limits":
        """A gather should fit in the processor's cache. `sharers` is how many query heads share a KV head."""
        together = min(max(_CPU_QUERIES // sharers, 1), _MOST_ROWS_TOGETHER)
        return cls((2 << 20) // slot_bytes, 1.25, False, together, _CPU_KEYS_A_SECOND_TILE)

    @classmethod
    def on_an_accelerator(cls, slot_bytes: int) -> "Limits":
        """Fewer and larger gathers are faster, even with much padding."""
        return cls((1 << 30) // slot_bytes, 3.0, rounds=True)

    def rounded(self, size: int, bits: int = 3) -> int:
        """Keeps this many leading bits."""
        unit = 1 << max(size.bit_length() - bits, 0) if self.rounds else 1
        return -(-size // unit) * unit


def decoding_tiles(claims: Sequence[Claim], limits: Limits) -> list[list[Tile]]:
    """Returns the shared tiles and then the rows' own, or only the first if the rows' own slots are few."""
    by_prompt: dict[int, list[int]] = defaultdict(list)
    for row, claim in enumerate(claims):
        by_prompt[claim.prompt.edge].append(row)
    paths, readers = [claims[rows[0]].prompt.path for rows in by_prompt.values()], list(by_prompt.values())
    sharing: dict[int, tuple[Slots, list[int], list[Span]]] = {}
    for path, rows, depth in zip(paths, readers, _depths_to_share(paths, list(map(len, readers))), strict=True):
        _, all_rows, own = sharing.setdefault(path[depth - 1] if depth else -1, (path[:depth], [], []))
        rest = path[depth:]
        all_rows += rows
        own += [(rest + claims[row].path, depth, row) for row in rows]

    whole = [(rows, [(path, 0, ALL_ROWS), *own], len(path) + _length(own)) for path, rows, own in sharing.values()]
    unseen = sum((len(rows) - 1) * (keys - len(spans[0][0])) for rows, spans, keys in whole)
    if unseen < limits.keys_a_second_tile * len(claims):
        return [list(whole)]
    spans = sorted(chain(*(own for _, _, own in sharing.values())), key=lambda span: len(span[0]))
    parts = (spans[start : start + limits.rows_together] for start in range(0, len(spans), limits.rows_together))
    return [
        [(rows, [(path, 0, ALL_ROWS)], len(path)) for path, rows, _ in sharing.values()],
        [([row for _, _, row in part], part, _length(part)) for part in parts],
    ]


def _length(spans: Sequence[Span]) -> int:
    return sum([len(span[0]) for span in spans])


def _depths_to_share(paths: list[Slots], rows: list[int]) -> Iterator[int]:
    """Splits each prompt where its rows gather the fewest slots, so that cases share their system prompt."""
    lengths = list(map(len, paths))
    _, slots = np.unique(joined(paths), return_inverse=True)
    readers = np.bincount(slots, weights=np.repeat(rows, lengths))[slots]
    for sharing in np.split(readers, np.cumsum(lengths[:-1], dtype=np.int64)):
        saved = np.arange(1, len(sharing) + 1) * (1 - 1 / sharing)
        yield len(sharing) - int(saved[::-1].argmax()) if len(sharing) else 0


def grouped(tiles: Sequence[Tile], limits: Limits) -> list[Group]:
    shapes = np.array([[keys for _, _, keys in tiles], [len(rows) for rows, _, _ in tiles]])
    order = np.lexsort(-shapes)
    widths, heights = shapes[:, order]
    groups, start = [], 0
    while start < len(order):
        count, widest = np.arange(1, len(order) - start + 1), np.maximum.accumulate(widths[start:])
        unpadded = _cost(heights[start:], widths[start:]).cumsum()
        fits = (count * widest <= limits.keys) & (count * _cost(heights[start], widest) <= limits.padding * unpadded)
        size = len(fits) if fits.all() else max(int(fits.argmin()), 1)
        groups.append(_stack([tiles[index] for index in order[start : start + size].tolist()], limits))
        start += size
    return groups


def _cost(rows: Ints, keys: Ints) -> Ints:
    return keys * (rows + _GATHER_COST)


def _stack(tiles: list[Tile], limits: Limits) -> Group:
    tiles += tiles[-1:] * (limits.rounded(len(tiles)) - len(tiles))
    all_rows, all_spans, widths = zip(*tiles, strict=True)
    height, width = limits.rounded(len(all_rows[0]), 2), max(*widths, 1)
    if limits.rounds:
        width = limits.rounded(-(-width // _KEY_ALIGNMENT), 2) * _KEY_ALIGNMENT
    rows = np.array([each if len(each) == height else [*each, *[each[-1]] * (height - len(each))] for each in all_rows])

    parts, starts, owners = zip(*chain(*all_spans), strict=True)
    lengths, is_key = np.fromiter(map(len, parts), np.int64), np.arange(width) < np.array(widths)[:, None]
    slots, positions = np.zeros(is_key.shape, dtype=np.int64), np.full(is_key.shape, _NEVER, dtype=np.int32)
    slots[is_key] = joined(parts)
    positions[is_key] = np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
    if height == 1 or max(owners) == ALL_ROWS:
        return Group(rows, slots, positions[:, None])
    seen_by = np.full(is_key.shape, ALL_ROWS)
    seen_by[is_key] = np.repeat(owners, lengths)
    is_seen = (seen_by == ALL_ROWS)[:, None] | (seen_by[:, None] == rows[:, :, None])
    return Group(rows, slots, np.where(is_seen, positions[:, None], _NEVER))

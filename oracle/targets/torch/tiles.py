"""Plans attention for a forward pass: which rows read which slots together.

A tile is some rows and the slots that they read. In prefill, a sequence's new tokens form a tile. In decoding, a row
is mostly in two: one with the rows that share the start of its prompt, and one for the rest of its slots. Tiles of
similar size are padded into a group, which needs one gather and one attention call in each layer.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, groupby
from typing import NamedTuple

import numpy as np

from oracle.targets.engine.distribution import Ints
from oracle.targets.torch.slots import Claim, Slots, joined

_GATHER_COST = 6
"""Gathering a slot costs about as much as this many rows attending to it."""
_CPU_QUERIES, _MOST_ROWS_TOGETHER = 8, 4
"""On a CPU, attention takes nearly as long for one query as for several, so a tile should have about this many."""
_CPU_KEYS_A_SECOND_TILE = 192
_MOST_MERGING = 3
"""Merging the shared starts of a search's replies seldom shrinks them by more than this factor."""
_NEVER = 1 << 30
"""A position later than any row's. The keys that a row must not see get it, so that the causal mask hides them."""
_KEY_ALIGNMENT = 16
"""CUDA's fused attention needs a mask whose rows are a multiple of this long."""

Span = tuple[Slots, int, int, int]
"""The slots of consecutive tokens, the position of the first, and the range of the tile's rows that see them."""
Tile = tuple[Sequence[int], Sequence[Span], int]
"""Some rows, what they read, and how many slots that is."""
_Own = tuple[Slots, int, int]
"""The slots that a row reads after the shared start of its prompt, the position of the first, and the row."""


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
    sharing: dict[int, tuple[Slots, list[_Own]]] = {}
    for path, rows, depth in zip(paths, readers, _depths_to_share(paths, list(map(len, readers))), strict=True):
        _, own = sharing.setdefault(path[depth - 1] if depth else -1, (path[:depth], []))
        rest = path[depth:]
        own += [(rest + claims[row].path, depth, row) for row in rows]

    most_unseen = limits.keys_a_second_tile * len(claims)
    if sum((len(own) - 1) * _length(own) for _, own in sharing.values()) < _MOST_MERGING * most_unseen:
        whole = [_whole_tile(path, sorted(own)) for path, own in sharing.values()]
        if sum((len(rows) - 1) * _length(spans[1:]) for rows, spans, _ in whole) < most_unseen:
            return [whole]
    by_length = sorted(chain(*(own for _, own in sharing.values())), key=lambda own: len(own[0]))
    size = limits.rows_together
    return [
        [shared_tile([row for _, _, row in own], path) for path, own in sharing.values()],
        [_own_tile(by_length[start : start + size]) for start in range(0, len(by_length), size)],
    ]


def shared_tile(rows: Sequence[int], path: Slots) -> Tile:
    return rows, [(path, 0, 0, len(rows))], len(path)


def _own_tile(own: Sequence[_Own]) -> Tile:
    spans = [(slots, start, place, place + 1) for place, (slots, start, _) in enumerate(own)]
    return [row for _, _, row in own], spans, _length(own)


def _whole_tile(shared: Slots, own: Sequence[_Own]) -> Tile:
    """Rows whose replies start alike read that start once. They are neighbours, since `own` is sorted."""
    paths, spans = [slots for slots, _, _ in own], [(shared, 0, 0, len(own))]
    forks = [(0, len(own), 0)]
    while forks:
        first, last, depth = forks.pop()
        for _, alike in groupby([path[depth] for path in paths[first:last]]):
            if (after := first + len(list(alike))) == first + 1:
                end = len(paths[first])
            else:  # each path ends in a slot of its own, so they do part
                end = next(at for at in count(depth) if paths[first][at] != paths[after - 1][at])
                forks.append((first, after, end))
            spans.append((paths[first][depth:end], len(shared) + depth, first, after))
            first = after
    return [row for _, _, row in own], spans, _length(spans)


def _length(spans: Sequence[Span | _Own]) -> int:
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
        sizes, widest = np.arange(1, len(order) - start + 1), np.maximum.accumulate(widths[start:])
        unpadded = _cost(heights[start:], widths[start:]).cumsum()
        fits = (sizes * widest <= limits.keys) & (sizes * _cost(heights[start], widest) <= limits.padding * unpadded)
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

    parts, starts, *seen_by = zip(*chain(*all_spans), strict=True)
    lengths, is_key = np.fromiter(map(len, parts), np.int64), np.arange(width) < np.array(widths)[:, None]
    slots, positions = np.zeros(is_key.shape, dtype=np.int64), np.full(is_key.shape, _NEVER, dtype=np.int32)
    slots[is_key] = joined(parts)
    positions[is_key] = np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
    if len(parts) == len(tiles) or height == 1:
        return Group(rows, slots, positions[:, None])
    first, after = bounds = np.zeros((2, *is_key.shape), dtype=np.int64)
    bounds[:, is_key] = np.repeat(seen_by, lengths, axis=1)
    places = np.minimum(np.arange(height), np.array(list(map(len, all_rows)))[:, None] - 1)[:, :, None]
    is_seen = (first[:, None] <= places) & (places < after[:, None])
    return Group(rows, slots, np.where(is_seen, positions[:, None], _NEVER))

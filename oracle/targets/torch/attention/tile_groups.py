"""Plans attention for a forward pass: which rows read which slots together.

A tile is some rows and the slots that they read. In prefill, a sequence's new tokens form a tile. In decoding, a row
is in two: one with the rows that share the start of its prompt, and one for the rest of its slots. Tiles of
similar size are padded into a group, which needs one gather and one attention call in each layer.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from oracle.targets.engine.distribution import Ints
from oracle.targets.torch.slots import Claim, Slots, joined

_GATHER_COST = 6
"""Gathering a slot costs about as much as this many rows attending to it."""
_NEVER = 1 << 30
"""A position later than any row's. The keys that pad a tile get it, so that the causal mask hides them."""
_KEY_ALIGNMENT = 16
"""CUDA's fused attention needs a mask whose rows are a multiple of this long."""

Tile = tuple[Sequence[int], Slots, int]
"""Some rows, the slots of the consecutive tokens that they read, and the position of the first."""


class Group(NamedTuple):
    rows: Ints
    """[tiles, rows]: row indices in the forward pass. Padding repeats a tile's last row, or the last tile."""
    slots: Ints
    """[tiles, keys]: KV slots."""
    positions: Ints
    """[tiles, 1, keys]: the position of each slot's token."""


class Limits(NamedTuple):
    keys: int
    """About the most slots that a group may gather."""
    padding: float
    """The most that padding may multiply a group's cost by."""
    rounds: bool
    """Whether sizes are rounded up, so that passes have few distinct shapes."""

    @classmethod
    def on_a_cpu(cls, slot_bytes: int) -> "Limits":
        """A gather should fit in the processor's cache."""
        return cls((2 << 20) // slot_bytes, 1.25, rounds=False)

    @classmethod
    def on_an_accelerator(cls, slot_bytes: int) -> "Limits":
        """Fewer and larger gathers are faster, even with much padding."""
        return cls((1 << 30) // slot_bytes, 3.0, rounds=True)

    def rounded(self, size: int, bits: int = 3) -> int:
        """Keeps this many leading bits."""
        unit = 1 << max(size.bit_length() - bits, 0) if self.rounds else 1
        return -(-size // unit) * unit


def decoding_tiles(claims: Sequence[Claim]) -> tuple[list[Tile], list[Tile]]:
    """Returns the shared tiles, and the rows' own."""
    by_prompt: dict[int, list[int]] = defaultdict(list)
    for row, claim in enumerate(claims):
        by_prompt[claim.prompt.edge].append(row)
    paths, readers = [claims[rows[0]].prompt.path for rows in by_prompt.values()], list(by_prompt.values())
    shared: dict[int, tuple[list[int], Slots, int]] = {}
    own: list[Tile] = []
    for path, rows, depth in zip(paths, readers, _depths_to_share(paths, list(map(len, readers))), strict=True):
        shared.setdefault(path[depth - 1] if depth else -1, ([], path[:depth], 0))[0].extend(rows)
        rest = path[depth:]
        own += [((row,), rest + claims[row].path, depth) for row in rows]
    return list(shared.values()), own


def _depths_to_share(paths: list[Slots], rows: list[int]) -> Iterator[int]:
    """Splits each prompt where its rows gather the fewest slots, so that cases share their system prompt."""
    lengths = list(map(len, paths))
    _, slots = np.unique(joined(paths), return_inverse=True)
    readers = np.bincount(slots, weights=np.repeat(rows, lengths))[slots]
    for sharing in np.split(readers, np.cumsum(lengths[:-1], dtype=np.int64)):
        saved = np.arange(1, len(sharing) + 1) * (1 - 1 / sharing)
        yield len(sharing) - int(saved[::-1].argmax()) if len(sharing) else 0


def grouped(tiles: Sequence[Tile], limits: Limits) -> list[Group]:
    shapes = np.array([[len(slots) for _, slots, _ in tiles], [len(rows) for rows, _, _ in tiles]])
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
    all_rows, parts, starts = zip(*tiles, strict=True)
    lengths = np.fromiter(map(len, parts), np.int64, len(parts))
    height, width = limits.rounded(len(all_rows[0]), 2), max(int(lengths.max()), 1)
    if limits.rounds:
        width = limits.rounded(-(-width // _KEY_ALIGNMENT), 2) * _KEY_ALIGNMENT
    padded = (each if len(each) == height else [*each, *[each[-1]] * (height - len(each))] for each in all_rows)
    rows = np.fromiter(chain.from_iterable(padded), np.int64, len(tiles) * height).reshape(-1, height)

    is_key = np.arange(width) < lengths[:, None]
    slots = np.zeros(is_key.shape, dtype=np.int64)
    slots[is_key] = joined(parts)
    positions = np.where(is_key, np.add.outer(starts, np.arange(width), dtype=np.int32), _NEVER)
    return Group(rows, slots, positions[:, None])

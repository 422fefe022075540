"""Plans attention for a forward pass: which rows read which slots together.

A tile is some rows and the slots that they all read. In prefill, a sequence's new tokens form a tile. In decoding, a
row is in two: one with the rows that share the start of its prompt, and one of its own for the rest. Tiles of similar
size are padded into a group, which needs one gather and one attention call in each layer.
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
"""A position later than any row's. Padding gets it, so that the causal mask hides it."""
_KEY_ALIGNMENT = 16
"""CUDA's fused attention needs a mask whose rows are a multiple of this long."""


Tile = tuple[Sequence[int], Slots, int]
"""Some rows, the slots that they read, and the position of the first slot's token."""


class Group(NamedTuple):
    rows: Ints
    """[tiles, rows]: row indices in the forward pass. Padding repeats a tile's last row, or the last tile."""
    slots: Ints
    """[tiles, keys]: KV slots."""
    positions: Ints
    """[tiles, keys]: the position of each slot's token."""


class Limits(NamedTuple):
    keys: int
    """About the most slots that a group may gather."""
    padding: float
    """The most that padding may multiply a group's cost by."""
    rounds: bool
    """Whether sizes are rounded up, so that passes have few distinct shapes."""

    def rounded(self, size: int, bits: int = 3) -> int:
        """Keeps this many leading bits."""
        unit = 1 << max(size.bit_length() - bits, 0) if self.rounds else 1
        return -(-size // unit) * unit


def decoding_tiles(claims: Sequence[Claim]) -> tuple[list[Tile], list[Tile]]:
    """Returns the shared tiles, and each row's own."""
    by_prompt: dict[int, list[int]] = defaultdict(list)
    for row, claim in enumerate(claims):
        by_prompt[claim.prompt.edge].append(row)
    paths, readers = [claims[rows[0]].prompt.path for rows in by_prompt.values()], list(by_prompt.values())
    shared: dict[int, Tile] = {}
    own: list[Tile] = []
    for path, rows, depth in zip(paths, readers, _depths_to_share(paths, list(map(len, readers))), strict=True):
        end, rest = path[depth - 1] if depth else -1, path[depth:]
        shared[end] = [*shared[end][0], *rows] if end in shared else rows, path[:depth], 0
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
    all_rows, all_slots, starts = zip(*tiles, strict=True)
    height, lengths = limits.rounded(len(all_rows[0]), 2), np.array(list(map(len, all_slots)))
    width = max(int(lengths.max()), 1)
    if limits.rounds:
        width = limits.rounded(-(-width // _KEY_ALIGNMENT), 2) * _KEY_ALIGNMENT
    if height > 1:
        all_rows = tuple([*rows, *[rows[-1]] * (height - len(rows))] for rows in all_rows)
    is_key = np.arange(width) < lengths[:, None]
    slots = np.zeros(is_key.shape, dtype=np.int64)
    slots[is_key] = joined(all_slots)
    return Group(
        np.fromiter(chain(*all_rows), np.int64).reshape(-1, height),
        slots,
        np.where(is_key, np.array(starts)[:, None] + np.arange(width), _NEVER),
    )

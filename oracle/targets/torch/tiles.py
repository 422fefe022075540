"""Plans attention for one forward pass: which rows read which slots together.

Rows that share a prompt form a tile, which reads that prompt once, along with each row's own suffix. Tiles of similar
size are padded into a group, which needs one gather and one attention call in each layer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from oracle.targets.engine.distribution import Ints
from oracle.targets.torch.slots import Segment

_GATHER_COST = 6
"""Gathering a slot costs about as much as this many rows attending to it."""
_MAX_PADDING = 1.25
_NEVER = 1 << 30
"""A position later than any row's. The keys of other branches get it, so that the causal mask hides them."""


@dataclass
class Group:
    rows: Ints
    """[tiles, rows]: row indices in the forward pass. Padding repeats a tile's first row."""
    slots: Ints
    """[tiles, keys]: KV slots. Padding repeats a slot in use, because an unwritten one may hold NaN."""
    distance: NDArray[np.int32]
    """[tiles, rows, keys]: how far back a key lies from a row; negative where the row cannot see it."""


@dataclass
class _Tile:
    keys: int
    rows: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)


def plan(segments: Sequence[Segment], max_keys: int) -> list[Group]:
    """Returns the groups, each of about `max_keys` slots at most. Rows are numbered in the order of `segments`."""
    laid_out = sorted(map(_lay_out, _tiles(segments)), key=lambda tile: tile.distance.shape, reverse=True)
    return list(map(_stack, _batches(laid_out, max_keys)))


def _batches(tiles: list[Group], max_keys: int) -> Iterator[list[Group]]:
    batch: list[Group] = []
    rows = keys = unpadded = 0
    for tile in tiles:
        _, height, width = tile.distance.shape
        rows, keys, unpadded = max(rows, height), max(keys, width), unpadded + _cost(height, width)
        count = len(batch) + 1
        if batch and (count * keys > max_keys or count * _cost(rows, keys) > _MAX_PADDING * unpadded):
            yield batch
            batch, rows, keys, unpadded = [], height, width, _cost(height, width)
        batch.append(tile)
    yield batch


def _cost(rows: int, keys: int) -> int:
    return keys * (rows + _GATHER_COST)


def _tiles(segments: Sequence[Segment]) -> Iterator[_Tile]:
    latest: dict[int, _Tile] = {}
    first_row = 0
    for segment in segments:
        shared = min(segment.prompt_length, len(segment.path))
        prompt, rows, suffix = segment.path.item(shared - 1), len(segment.tokens), len(segment.path) - shared
        tile = latest.get(prompt)
        if tile and not _lowers_cost(tile, rows, suffix, shared):
            yield tile
            tile = None
        tile = latest[prompt] = tile or _Tile(keys=shared)
        tile.keys += suffix
        tile.rows += range(first_row, first_row + rows)
        tile.positions += range(segment.start, len(segment.path))
        tile.segments.append(segment)
        first_row += rows
    yield from latest.values()


def _lowers_cost(tile: _Tile, rows: int, suffix: int, shared: int) -> bool:
    apart = _cost(len(tile.rows), tile.keys) + _cost(rows, shared + suffix)
    return _cost(len(tile.rows) + rows, tile.keys + suffix) <= apart


def _lay_out(tile: _Tile) -> Group:
    positions = np.array(tile.positions, dtype=np.int32)[:, None]
    if len(tile.segments) == 1:  # the usual case once replies are long
        path = tile.segments[0].path
        distance: NDArray[np.int32] = np.subtract(positions, np.arange(len(path)), dtype=np.int32)
        return Group(np.array([tile.rows]), path[None], distance[None])
    shared = min(tile.segments[0].prompt_length, len(tile.segments[0].path))
    suffixes = [segment.path[shared:] for segment in tile.segments]
    lengths = np.array([len(suffix) for suffix in suffixes])
    own, columns = np.unique(np.concatenate(suffixes), return_inverse=True)
    owners, depths = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
    key_positions = np.full((len(suffixes), shared + len(own)), _NEVER, dtype=np.int32)
    key_positions[:, :shared] = np.arange(shared)
    key_positions[owners, shared + columns] = shared + depths
    heights = [len(segment.tokens) for segment in tile.segments]
    distance = positions - key_positions.repeat(heights, axis=0)
    return Group(np.array([tile.rows]), np.concatenate([tile.segments[0].path[:shared], own])[None], distance[None])


def _stack(tiles: list[Group]) -> Group:
    shape = (len(tiles), *map(max, zip(*(tile.distance.shape[1:] for tile in tiles), strict=True)))
    rows = np.empty(shape[:2], dtype=np.int64)
    slots = np.empty(shape[::2], dtype=np.int64)
    distance = np.full(shape, -1, dtype=np.int32)
    for index, tile in enumerate(tiles):
        _, height, width = tile.distance.shape
        rows[index], slots[index] = tile.rows[0, 0], tile.slots[0, 0]
        rows[index, :height], slots[index, :width] = tile.rows[0], tile.slots[0]
        distance[index, :height, :width] = tile.distance[0]
        distance[index, height:] = distance[index, 0]
    return Group(rows, slots, distance)

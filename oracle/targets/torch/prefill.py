"""Computes the keys and values of the tokens that a batch's rollouts start from: new prompts, and what was evicted."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.base import Tokens
from oracle.targets.torch.attention.base import KvCache
from oracle.targets.torch.attention.tile_groups import Tile
from oracle.targets.torch.attention.tiled import lay_out_tiles
from oracle.targets.torch.slots import Claim, Slots, joined


class Segment(NamedTuple):
    """A sequence's slots, of which the last `len(tokens)` must be computed."""

    path: Slots
    tokens: Tokens

    @classmethod
    def of(cls, claim: Claim) -> "Segment":
        tokens = claim.query.prompt + claim.query.prefix
        return cls(claim.prompt.path + claim.path[: -claim.steps], tokens[-claim.missing - 1 : -1])

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)

    @property
    def written(self) -> Slots:
        return self.path[self.start :]


def even_size(total: int, limit: int) -> int:
    """The size of each of the fewest even parts that are no larger than `limit`."""
    return math.ceil(total / math.ceil(total / limit))


def passes(segments: Sequence[Segment], limit: int) -> Iterator[list[Segment]]:
    """Splits the rows into even passes of at most `limit`, in order, as a segment may read an earlier one's slots."""
    if not (total := sum(len(segment.tokens) for segment in segments)):
        return
    size = room = even_size(total, limit)
    parts: list[Segment] = []
    for segment in segments:
        while len(segment.tokens) > room:
            if room:
                parts.append(Segment(segment.path[: segment.start + room], segment.tokens[:room]))
                segment = Segment(segment.path, segment.tokens[room:])
            yield parts
            parts, room = [], size
        parts.append(segment)
        room -= len(segment.tokens)
    yield parts


def are_independent(shares: Sequence[Sequence[Segment]]) -> bool:
    """Whether no share reads a slot that an earlier one writes."""
    written: list[Slots] = []
    for share in shares:
        if np.isin(joined(segment.path for segment in share), joined(written), kind="table").any():
            return False
        written += [segment.written for segment in share]
    return True


def inputs_of(cache: KvCache, segments: Sequence[Segment]) -> list[Tensor]:
    """Returns each row's token, position and slot, and then the layout."""
    tiles, tokens, positions = list[Tile](), list[int](), list[int]()
    for segment in segments:
        tiles.append((range(len(tokens), len(tokens) + len(segment.tokens)), segment.path, 0))
        tokens += segment.tokens
        positions += range(segment.start, len(segment.path))
    columns = np.array([tokens, positions, joined(segment.written for segment in segments)])
    return [*torch.from_numpy(columns).to(cache.device), *lay_out_tiles(cache, [tiles], len(tokens))]

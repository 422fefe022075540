"""Attention tile by tile, with torch's own kernels. It runs on any device, and a CUDA graph can record it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from oracle.targets.torch.attention.base import KvCache, TreePass
from oracle.targets.torch.attention.kernels import Kernel, Scoring
from oracle.targets.torch.attention.tile_groups import Group, Tile, decoding_tiles, grouped
from oracle.targets.torch.slots import Claim

_HIDDEN = -30_000.0
"""The score that a mask adds. It is finite, because a row may see no key of a tile, and it fits float16."""


def lay_out_tiles(cache: KvCache, parts: Sequence[Sequence[Tile]], rows: int) -> list[Tensor]:
    """Returns the layout of a TiledPass. Each part has each row in one tile, but for padding."""
    by_part = [grouped(tiles, cache.limits) for tiles in parts]
    arrays = [array for heads in _head_counts(cache) for array in _order(by_part, heads, rows)]
    arrays += [array for groups in by_part for group in groups for array in group]
    return [torch.from_numpy(array).to(cache.device) for array in arrays]


def _head_counts(cache: KvCache) -> list[int]:
    return sorted({layer.kv_heads for layer in cache.layers})


def _order(by_part: list[list[Group]], kv_heads: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index that orders (row, KV head) pairs as [groups, tiles, heads, rows], and each part's inverse."""
    heads = np.arange(kv_heads)[:, None]
    orders = [np.concatenate([(each.rows[:, None] * kv_heads + heads).ravel() for each in part]) for part in by_part]
    places, start = np.full((len(by_part), rows, kv_heads), -1), 0
    for inverse, order in zip(places, orders, strict=True):
        inverse.ravel()[order] = np.arange(start, start := start + len(order))
    # Rows that only pad the pass are copies of the first.
    return np.concatenate(orders), np.where(places < 0, places[:, :1], places).reshape(len(by_part), -1)


class TiledPass(TreePass):
    def __init__(
        self, cache: KvCache, positions: Tensor, written: Tensor, layout: Sequence[Tensor], is_prefill: bool
    ) -> None:
        super().__init__(cache, positions, written, layout, is_prefill)
        tensors = iter(layout)
        self._orders = {heads: (next(tensors), next(tensors)) for heads in _head_counts(cache)}
        self._groups = [
            _Tiles(positions[rows], written[:1], slots, key_positions, is_prefill)
            for rows, slots, key_positions in zip(tensors, tensors, tensors, strict=True)
        ]

    @staticmethod
    def lay_out(cache: KvCache, claims: Sequence[Claim]) -> list[Tensor]:
        return lay_out_tiles(cache, decoding_tiles(claims), cache.limits.rounded(len(claims)))

    def _read(self, pool: Tensor, query: Tensor, scoring: Scoring) -> Tensor:
        kv_heads = pool.shape[2]
        # Query heads that share a KV head become extra rows, so that no key is repeated.
        bundles = query.reshape(-1, query.shape[1] // kv_heads, query.shape[2])
        order, places = self._orders[kv_heads]
        parts = bundles.index_select(0, order).split([group.rows * kv_heads for group in self._groups])
        found = [
            each.attend(pool, part, scoring, self._cache.kernel) for each, part in zip(self._groups, parts, strict=True)
        ]

        def by_row(pieces: Sequence[Tensor], size: int) -> Tensor:
            joined = torch.cat([each.reshape(-1, bundles.shape[1], size) for each in pieces])
            return joined.index_select(0, places.flatten()).view(-1, *query.shape[:2], size)

        output = (outputs := by_row([each for each, _ in found], query.shape[2]))[0]
        if len(outputs) == 1 and scoring.sinks is None:
            return output
        log_sums = by_row([each for _, each in found], 1)
        if len(outputs) == 2:
            # Each part's softmax weighs in by its share of the sum of exponentials.
            share = torch.sigmoid(log_sums[1] - log_sums[0])
            output = torch.lerp(output.float(), outputs[1].float(), share).to(query.dtype)
        if scoring.sinks is not None:
            output = (output * torch.sigmoid(log_sums.logsumexp(0) - scoring.sinks[:, None])).to(query.dtype)
        return output


class _Tiles:
    """A group of tiles, as one pass sees it."""

    def __init__(
        self, row_positions: Tensor, filler: Tensor, slots: Tensor, positions: Tensor, is_prefill: bool
    ) -> None:
        self.rows, self._row_positions, self._positions = row_positions.numel(), row_positions[:, :, None], positions
        # In decoding, the rows that share a tile's slots are all past them, so one row of the mask serves them all.
        self._is_ahead = positions > (self._row_positions if is_prefill else self._row_positions[:, :1])
        # A slot that is not written yet may hold NaN, which no mask hides, so a written one is read in its place.
        self._slots = torch.where(self._is_ahead.all(1), filler, slots).flatten()
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, pool: Tensor, bundles: Tensor, scoring: Scoring, kernel: Kernel) -> tuple[Tensor, Tensor]:
        tiles, (kv_heads, size), sharers = len(self._positions), pool.shape[-2:], bundles.shape[1]
        key, value = pool.index_select(0, self._slots).view(tiles, -1, 2, kv_heads, size).permute(2, 0, 3, 1, 4)
        query, mask = bundles.view(tiles, kv_heads, -1, size), self._mask(scoring.window, sharers, bundles.dtype)
        return kernel(query, key, value, mask, scoring)

    def _mask(self, window: int | None, sharers: int, dtype: torch.dtype) -> Tensor:
        if (window, sharers) not in self._masks:
            hidden = self._is_ahead
            if window is not None:
                hidden = hidden | (self._positions <= self._row_positions - window)
            mask = hidden.to(dtype).mul_(_HIDDEN)
            if mask.shape[1] > 1:
                mask = mask[:, :, None].expand(-1, -1, sharers, -1).flatten(1, 2)
            self._masks[window, sharers] = mask.unsqueeze(1)
        return self._masks[window, sharers]

"""The tuned path's attention: it writes each row's keys and values to the KV pool, and attends tile by tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from oracle.targets.torch.kernels import Kernel, Scoring
from oracle.targets.torch.layer_shapes import Layer
from oracle.targets.torch.tiles import Group, Limits, Tile, grouped

IMPLEMENTATION = "amis_tree"

_HIDDEN = -30_000.0
"""The score that a mask adds. It is finite, because a row may see no key of a tile, and it fits float16."""


@dataclass
class KvCache:
    layers: Sequence[Layer]
    pools: dict[int, Tensor]
    """A [slots, 2, KV heads, head size] tensor for each layer that has keys and values of its own."""
    limits: Limits
    kernel: Kernel

    @property
    def device(self) -> torch.device:
        return self.pools[0].device

    @property
    def head_counts(self) -> list[int]:
        return sorted({layer.kv_heads for layer in self.layers})

    def lay_out(self, parts: Sequence[Sequence[Tile]], rows: int) -> list[Tensor]:
        """Returns the tensors from which a TreePass is made. Each part has each row in one tile, but for padding."""
        by_part = [grouped(tiles, self.limits) for tiles in parts]
        arrays = [array for heads in self.head_counts for array in _order(by_part, heads, rows)]
        arrays += [array for groups in by_part for group in groups for array in group]
        return [torch.from_numpy(array).to(self.device) for array in arrays]


def _order(by_part: list[list[Group]], kv_heads: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index that orders (row, KV head) pairs as [groups, tiles, heads, rows], and each part's inverse."""
    heads = np.arange(kv_heads)[:, None]
    orders = [np.concatenate([(each.rows[:, None] * kv_heads + heads).ravel() for each in part]) for part in by_part]
    places, start = np.full((len(by_part), rows, kv_heads), -1), 0
    for inverse, order in zip(places, orders, strict=True):
        inverse.ravel()[order] = np.arange(start, start := start + len(order))
    # Rows that only pad the pass are copies of the first.
    return np.concatenate(orders), np.where(places < 0, places[:, :1], places).reshape(len(by_part), -1)


class TreePass:
    """Attention for one forward pass, which writes each row's keys and values to its slot in `written`."""

    def __init__(
        self, cache: KvCache, positions: Tensor, written: Tensor, layout: Sequence[Tensor], is_prefill: bool
    ) -> None:
        self.layers, self._cache, self._written = cache.layers, cache, written
        self.is_prefill = is_prefill
        tensors = iter(layout)
        self._orders = {heads: (next(tensors), next(tensors)) for heads in cache.head_counts}
        self._groups = [
            _Tiles(positions[rows], written[:1], slots, key_positions, is_prefill)
            for rows, slots, key_positions in zip(tensors, tensors, tensors, strict=True)
        ]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """`query`, `key` and `value` are [rows, heads, head size], and so is the result."""
        pool, kv_heads = self._cache.pools[self.layers[layer].owner], key.shape[1]
        if layer in self._cache.pools:
            pool.index_copy_(0, self._written, torch.stack((key, value), dim=1))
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
        is_shared = positions.shape[1] == 1 and not is_prefill
        self._is_ahead = positions > (self._row_positions[:, :1] if is_shared else self._row_positions)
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


def _tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: TreePass,
    scaling: float,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    scoring = Scoring(scaling, tree_pass.layers[module.layer_idx].window, softcap, s_aux)
    return tree_pass.attend(module.layer_idx, query, key, value, scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)

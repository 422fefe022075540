"""The tuned path's attention: it writes each row's keys and values to the KV pool, and attends tile by tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from oracle.targets.torch.layer_shapes import Layer
from oracle.targets.torch.slots import Segment
from oracle.targets.torch.tiles import Group, plan

IMPLEMENTATION = "amis_tree"

# On a CPU a gather should fit in the processor's cache. On an accelerator, fewer and larger gathers are faster.
_GATHER_BYTES = {"cpu": 2 << 20}
_ACCELERATOR_GATHER_BYTES = 256 << 20


@dataclass(frozen=True)
class Scoring:
    """The parameters with which a layer turns query-key products into attention weights."""

    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None
    """Attention sinks: one extra logit for each head, which enters the softmax but has no value vector."""


class TreePass:
    """Attention for one forward pass. `pools` has a [slots, 2, KV heads, head size] tensor for each layer with KV."""

    def __init__(self, layers: Sequence[Layer], pools: dict[int, Tensor], segments: Sequence[Segment]) -> None:
        self.layers, self._pools = layers, pools
        device = pools[0].device
        gather_bytes = _GATHER_BYTES.get(device.type, _ACCELERATOR_GATHER_BYTES)
        groups = plan(segments, max_keys=gather_bytes // max(pool[0].nbytes for pool in pools.values()))
        self._groups = [_DeviceGroup(group, device) for group in groups]
        self._written = torch.from_numpy(np.concatenate([segment.written for segment in segments])).to(device)
        self._orders = {heads: _order(groups, heads, device) for heads in {layer.kv_heads for layer in layers}}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """`query`, `key` and `value` are [rows, heads, head size], and so is the result."""
        pool, kv_heads = self._pools[self.layers[layer].owner], key.shape[1]
        if layer in self._pools:
            pool.index_copy_(0, self._written, torch.stack((key, value), dim=1))
        # Query heads that share a KV head become extra rows, so that no key is repeated.
        bundles = query.reshape(-1, query.shape[1] // kv_heads, query.shape[2])
        order, places = self._orders[kv_heads]
        parts = bundles.index_select(0, order).split([group.rows * kv_heads for group in self._groups])
        outputs = [group.attend(pool, part, scoring) for group, part in zip(self._groups, parts, strict=True)]
        return torch.cat(outputs).index_select(0, places).view(query.shape)


def _order(groups: list[Group], kv_heads: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the gather index that orders (row, KV head) pairs as [groups, tiles, KV heads, rows], and its inverse."""
    heads = np.arange(kv_heads)[:, None]
    order = np.concatenate([(group.rows[:, None, :] * kv_heads + heads).ravel() for group in groups])
    _, places = np.unique(order, return_index=True)
    return torch.from_numpy(order).to(device), torch.from_numpy(places).to(device)


class _DeviceGroup:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.rows = group.rows.size
        self._slots = torch.from_numpy(group.slots.ravel()).to(device)
        self._distance = torch.from_numpy(group.distance).to(device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, pool: Tensor, bundles: Tensor, scoring: Scoring) -> Tensor:
        tiles, rows, keys = self._distance.shape
        kv_heads, size = pool.shape[-2:]
        sharers = bundles.shape[1]
        query = bundles.view(tiles, kv_heads, rows * sharers, size)
        key, value = pool.index_select(0, self._slots).view(tiles, keys, 2, kv_heads, size).permute(2, 0, 3, 1, 4)
        mask = self._mask(scoring.window, sharers, query.dtype)
        if scoring.cap is None and scoring.sinks is None:
            output = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scoring.scale)
            return output.reshape(-1, sharers, size)
        scores = query @ key.mT * scoring.scale
        if scoring.cap is not None:
            scores = torch.tanh(scores / scoring.cap) * scoring.cap
        scores += mask
        if scoring.sinks is not None:
            sinks = scoring.sinks.view(1, kv_heads, sharers, 1).repeat(tiles, 1, rows, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., :keys]
        return torch.matmul(weights.to(value.dtype), value).reshape(-1, sharers, size)

    def _mask(self, window: int | None, sharers: int, dtype: torch.dtype) -> Tensor:
        if (window, sharers) not in self._masks:
            hidden = self._distance < 0
            if window is not None:
                hidden |= self._distance >= window
            mask = torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, -torch.inf)
            self._masks[window, sharers] = mask.repeat_interleave(sharers, dim=1).unsqueeze(1)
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

"""The attention function of the tuned path: it writes each row's KV into the slot pool and reads by the tile plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from oracle.engines.torch.slots import Segment
from oracle.engines.torch.tiles import Group, plan

IMPLEMENTATION = "amis_tree"

# On a CPU a gather should stay in the cache; on an accelerator fewer, larger calls win.
_GATHER_BYTES = {"cpu": 4 << 20}
_ACCELERATOR_GATHER_BYTES = 256 << 20


class TreePass:
    """One forward pass over `pool`, which is [layers, slots, 2, kv heads, head size]."""

    def __init__(self, pool: Tensor, segments: Sequence[Segment]) -> None:
        self._pool = pool
        gather_bytes = _GATHER_BYTES.get(pool.device.type, _ACCELERATOR_GATHER_BYTES)
        groups = plan(segments, max_keys=gather_bytes // pool[0, 0].nbytes)
        self._groups = [_DeviceGroup(group, pool) for group in groups]
        written = [slot for segment in segments for slot in segment.path[segment.start :]]
        self._written = torch.tensor(written, device=pool.device)
        _, places = np.unique(np.concatenate([group.order for group in self._groups]), return_index=True)
        self._places = torch.from_numpy(places).to(pool.device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """`query`, `key` and `value` are [rows, heads, head size], and so is the result."""
        pool = self._pool[layer]
        pool.index_copy_(0, self._written, torch.stack((key, value), dim=1))
        # Query heads that share a KV head become extra rows, so that no key is repeated.
        bundles = query.reshape(-1, query.shape[1] // key.shape[1], query.shape[2])
        outputs = [group.attend(pool, bundles, scale, window, cap) for group in self._groups]
        return torch.cat(outputs).index_select(0, self._places).view(query.shape)


class _DeviceGroup:
    def __init__(self, group: Group, pool: Tensor) -> None:
        kv_heads = pool.shape[-2]
        self.order = (group.rows[:, None, :] * kv_heads + np.arange(kv_heads)[:, None]).ravel()
        """The bundle, of one row and one KV head, at each place of [tiles, KV heads, rows]."""
        self._order = torch.from_numpy(self.order).to(pool.device)
        self._slots = torch.from_numpy(group.slots.ravel()).to(pool.device)
        self._distance = torch.from_numpy(group.distance).to(pool.device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, pool: Tensor, bundles: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
        tiles, rows, keys = self._distance.shape
        kv_heads, size = pool.shape[-2:]
        sharers = bundles.shape[1]
        query = bundles.index_select(0, self._order).view(tiles, kv_heads, rows * sharers, size)
        key, value = pool.index_select(0, self._slots).view(tiles, keys, 2, kv_heads, size).permute(2, 0, 3, 1, 4)
        mask = self._mask(window, sharers, query.dtype)
        if cap is None:
            output = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)
        else:
            scores = torch.tanh(query @ key.mT * (scale / cap)) * cap + mask
            output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        return output.reshape(-1, sharers, size)

    def _mask(self, window: int | None, sharers: int, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            hidden = self._distance < 0
            if window is not None:
                hidden |= self._distance >= window
            mask = torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, -torch.inf)
            self._masks[window] = mask.repeat_interleave(sharers, dim=1).unsqueeze(1)
        return self._masks[window]


def _tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: TreePass,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return tree_pass.attend(module.layer_idx, query, key, value, scaling, sliding_window, softcap)[None], None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)

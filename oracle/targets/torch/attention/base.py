"""What every kind of attention does: it writes each row's keys and values to the KV pool, and then reads the pool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from oracle.targets.torch.attention.kernels import Kernel, Scoring
from oracle.targets.torch.attention.tile_groups import Limits
from oracle.targets.torch.layer_shapes import Layer
from oracle.targets.torch.slots import Claim

IMPLEMENTATION = "amis_tree"


@dataclass
class KvCache:
    layers: Sequence[Layer]
    pools: dict[int, Tensor]
    """A [slots, 2, KV heads, head size] tensor for each layer that has keys and values of its own."""
    limits: Limits
    kernel: Kernel
    decoding_pass: type["TreePass"]

    @property
    def device(self) -> torch.device:
        return self.pools[0].device


class TreePass(ABC):
    """Attention for one forward pass, which writes each row's keys and values to its slot in `written`."""

    def __init__(
        self, cache: KvCache, positions: Tensor, written: Tensor, layout: Sequence[Tensor], is_prefill: bool
    ) -> None:
        self.layers, self.is_prefill = cache.layers, is_prefill
        self._cache, self._positions, self._written, self._layout = cache, positions, written, layout

    @staticmethod
    @abstractmethod
    def lay_out(cache: KvCache, claims: Sequence[Claim]) -> list[Tensor]:
        """Returns the layout that serves every decoding step of these claims."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """`query`, `key` and `value` are [rows, heads, head size], and so is the result."""
        pool = self._cache.pools[self.layers[layer].owner]
        if layer in self._cache.pools:
            pool.index_copy_(0, self._written, torch.stack((key, value), dim=1))
        return self._read(pool, query, scoring)

    @abstractmethod
    def _read(self, pool: Tensor, query: Tensor, scoring: Scoring) -> Tensor: ...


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

"""Finds each attention layer's KV shape and sliding window, by tracing one token through the model.

Configs have no common names for these, and some layers learn of their window only through the mask.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

_IMPLEMENTATION = "amis_layer_shapes"


class UnsupportedModel(Exception):
    """Raised, with the reason, when a fast path cannot run a model."""


@dataclass(frozen=True)
class Layer:
    kv_heads: int
    head_size: int
    window: int | None
    owner: int
    """The index of the layer whose keys and values this one reads: its own, unless it shares an earlier layer's."""


@torch.inference_mode()
def trace_layers(model: Any) -> list[Layer]:
    seen: list[tuple[int, Tensor, Tensor, int]] = []
    with attention_of(model, _IMPLEMENTATION):
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=model.device), use_cache=False, seen=seen)
    if [index for index, *_ in seen] != list(range(model.config.get_text_config().num_hidden_layers)):
        raise UnsupportedModel("some of its layers are not attention layers")
    if any(key.shape != value.shape for _, key, value, _ in seen):
        raise UnsupportedModel("its keys and values differ in shape")
    owners: dict[tuple[int, int], int] = {}
    return [
        Layer(key.shape[1], key.shape[3], window or None, owners.setdefault((id(key), id(value)), index))
        for index, key, value, window in seen
    ]


@contextmanager
def attention_of(model: Any, implementation: str) -> Iterator[None]:
    """Switches the attention implementation temporarily, so that the plain pass can use the same model."""
    config = model.config.get_text_config()
    previous, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = previous


def _window_as_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    """Returns the window size in place of a mask: 0 for full causal attention, and -1 for any other kind of mask."""
    window, zero = local_size or 0, torch.tensor(0)
    row = torch.tensor(2 * window + 3)
    columns = torch.arange(int(row) + 2)
    expected = (columns <= row) & (columns > row - (window or len(columns)))
    try:
        is_window = torch.equal(mask_function(zero, zero, row, columns), expected)
    except (IndexError, RuntimeError):  # the mask function indexes a tensor by position
        is_window = False
    return torch.full((1, 1, 1, 1), window if is_window else -1)


def _record_layer(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    if mask is None or (window := int(mask)) < 0:
        raise UnsupportedModel("its attention is neither causal nor a sliding window")
    options["seen"].append((module.layer_idx, key, value, window))
    return query.transpose(1, 2), None


AttentionInterface.register(_IMPLEMENTATION, _record_layer)
AttentionMaskInterface.register(_IMPLEMENTATION, _window_as_mask)

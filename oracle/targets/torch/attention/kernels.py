"""Attention kernels that also return the log-sum-exp of the scores, by which attention over two sets of keys is merged.

Each takes [tiles, heads, rows, head size] queries, keys and values of the same form, and a mask that broadcasts to the
scores.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Scoring(NamedTuple):
    """The parameters with which a layer turns query-key products into attention weights."""

    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None
    """Attention sinks: one extra logit for each head, which enters the softmax but has no value vector."""


Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Scoring], tuple[Tensor, Tensor]]


def plain_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    scores = (query @ key.mT).float().mul_(scoring.scale)
    if scoring.cap is not None:
        scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
    scores += mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def cpu_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    if scoring.cap is not None:
        return plain_kernel(query, key, value, mask, scoring)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    output, log_sum = fused(query, key, value, attn_mask=mask, scale=scoring.scale)
    return output, log_sum


def cuda_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    if scoring.cap is not None:
        return plain_kernel(query, key, value, mask, scoring)
    fused = torch.ops.aten._scaled_dot_product_efficient_attention.default
    output, log_sum, *_ = fused(query, key, value, mask.expand(*query.shape[:3], -1), True, scale=scoring.scale)
    return output, log_sum[..., : query.shape[2]]  # the kernel pads its rows


FUSED_KERNELS: dict[str, Kernel] = {"cpu": cpu_kernel, "cuda": cuda_kernel}
"""`scaled_dot_product_attention` calls these operators too, but drops the log-sum-exp."""

"""Speeds up half-precision linear layers on a CPU that has no instructions for them, by multiplying in float32.

Torch's own kernel also sums in float32, so only the order of the sums differs. The weights stay in half precision.
"""

from typing import Any

import torch
from torch.nn.functional import linear

from oracle.targets.torch.devices import is_on_x86

_FEWEST_ROWS = 5
"""With fewer rows, converting the weights costs more than it saves."""
_WEIGHTS_AT_ONCE = 1 << 19
"""This many fit in the processor's cache once they are converted."""
_HARDWARE_CHECKS = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}


class UpcastLinear(torch.nn.Linear):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.numel() < _FEWEST_ROWS * self.in_features:
            return super().forward(rows)
        upcast, product = rows.float(), rows.new_empty((*rows.shape[:-1], self.out_features))
        size = max(_WEIGHTS_AT_ONCE // self.in_features, 1)
        for start in range(0, self.out_features, size):
            part = slice(start, start + size)
            bias = None if self.bias is None else self.bias[part].float()
            product[..., part] = linear(upcast, self.weight[part].float(), bias)
        return product


def should_upcast(model: Any) -> bool:
    """The gain has been measured only on x86."""
    check = _HARDWARE_CHECKS.get(model.dtype)
    return check is not None and is_on_x86(model) and not getattr(torch.ops.mkldnn, check, bool)()

"""Faster linear layers on a CPU: oneDNN lays the weights out once, not on every call. Small batches gain most."""

import platform
from typing import Any

import torch

_TYPICAL_ROWS = 256


class PackedLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
        self._bias = layer.bias

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, self._packed, self._bias, "none", [], "")
        return product

    def unpacked(self) -> torch.nn.Linear:
        weight = self._packed.to_dense()
        layer = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight, layer.bias = torch.nn.Parameter(weight), self._bias
        return layer


def can_pack(model: Any) -> bool:
    """Only where it was measured: float32 on x86."""
    on_x86 = model.device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    return on_x86 and model.dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def pack_linear_layers(model: Any) -> None:
    # By name, so that each layer's old weights are freed before the next is packed.
    for name in [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]:
        model.set_submodule(name, PackedLinear(model.get_submodule(name)))


def unpack_linear_layers(model: Any) -> None:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, PackedLinear)]:
        model.set_submodule(name, model.get_submodule(name).unpacked())

"""Speeds up linear layers on a CPU by prepacking their weights for oneDNN once. Small batches gain most."""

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

    def unpacked(self, outputs: slice = slice(None)) -> torch.nn.Linear:
        return _linear(self._packed.to_dense()[outputs], None if self._bias is None else self._bias[outputs])


class PackedHalf(torch.nn.Module):
    """One of two fused layers that have the same input. One wide matmul is faster than two narrow ones."""

    def __init__(self, both: PackedLinear, outputs: slice) -> None:
        super().__init__()
        self.both, self._unpack, self._outputs = both.forward, both.unpacked, outputs

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.both(rows)[..., self._outputs]

    def unpacked(self) -> torch.nn.Linear:
        return self._unpack(self._outputs)


def can_pack(model: Any) -> bool:
    """Whether to pack the model. The gain has been measured only for float32 on x86."""
    on_x86 = model.device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    return on_x86 and model.dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def pack_gates_with_ups(decoder: Any) -> None:
    """Fuses each MLP's gate and up projections, for the lean pass. Any other pass would compute both twice."""
    for mlp in [part for part in decoder.modules() if hasattr(part, "gate_proj") and hasattr(part, "up_proj")]:
        gate, up = mlp.gate_proj, mlp.up_proj
        if type(gate) is type(up) is torch.nn.Linear and gate.bias is up.bias is None:
            both, width = PackedLinear(_linear(torch.cat([gate.weight, up.weight]), None)), gate.out_features
            mlp.gate_proj, mlp.up_proj = PackedHalf(both, slice(width)), PackedHalf(both, slice(width, None))


def part_gates_from_ups(model: Any) -> None:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, PackedHalf)]:
        model.set_submodule(name, PackedLinear(model.get_submodule(name).unpacked()))


def pack_linear_layers(model: Any) -> None:
    # Iterate over names, so that each layer's old weights are freed before the next is packed.
    for name in [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]:
        model.set_submodule(name, PackedLinear(model.get_submodule(name)))


def unpack_linear_layers(model: Any) -> None:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, PackedLinear | PackedHalf)]:
        model.set_submodule(name, model.get_submodule(name).unpacked())


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach())
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias.detach())
    return layer

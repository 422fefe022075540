"""Speeds up linear layers on a CPU by prepacking their weights for oneDNN once. Small batches gain most."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch

from oracle.targets.torch.devices import is_on_x86

_TYPICAL_ROWS = 256
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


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


class PackedPart(torch.nn.Module):
    """One of several fused layers that have the same input. One wide matmul is faster than some narrow ones."""

    def __init__(self, fused: PackedLinear, widths: list[int], place: int) -> None:
        super().__init__()
        self._fused, self._unpack, self._widths, self._place = fused.forward, fused.unpacked, widths, place

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.all_parts(rows)[self._place]

    def all_parts(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._fused(rows).split_with_sizes(self._widths, -1)

    def unpacked(self) -> torch.nn.Linear:
        start = sum(self._widths[: self._place])
        return self._unpack(slice(start, start + self._widths[self._place]))


def can_pack(model: Any) -> bool:
    """Whether to pack the model. The gain has been measured only for float32 on x86."""
    return is_on_x86(model) and model.dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def fuse_projections(decoder: Any) -> None:
    """Fuses the layers that have the same input, for the lean pass. Any other pass would compute all for each."""
    # The old layers are not listed, so that their weights are freed before the next are packed.
    owners = [each for each in decoder.modules() if type(each) is not torch.nn.Linear]
    for owner, names in product(owners, _SAME_INPUT):
        layers: list[Any] = [getattr(owner, name, None) for name in names]
        if all(type(each) is torch.nn.Linear and each.bias is None for each in layers):
            fused = PackedLinear(_linear(torch.cat([each.weight for each in layers]), None))
            for place, name in enumerate(names):
                setattr(owner, name, PackedPart(fused, [each.out_features for each in layers], place))


def unfuse_projections(model: Any) -> None:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, PackedPart)]:
        model.set_submodule(name, PackedLinear(model.get_submodule(name).unpacked()))


def replace_linear_layers(model: Any, kind: Callable[[Any], torch.nn.Module]) -> None:
    # Iterate over names, so that each layer's old weights are freed before the next is replaced.
    for name in [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]:
        model.set_submodule(name, kind(model.get_submodule(name)))


def unpack_linear_layers(model: Any) -> None:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, PackedLinear | PackedPart)]:
        model.set_submodule(name, model.get_submodule(name).unpacked())


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach())
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias.detach())
    return layer

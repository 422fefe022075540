"""Applies a LoRA adapter to its base model with peft, and refuses one that would be applied only in part."""

import dataclasses
import warnings
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from oracle.targets.hub.source import ADAPTER_CONFIG, Location, adapter_weights
from oracle.targets.torch.probe import Probe
from oracle.targets.torch.weights import refuse_mismatches
from oracle.types.errors import InputError, one_line


def apply_adapter(model: Any, adapter: Location) -> Any:
    """Returns the adapted model as a plain transformers model, without peft's wrapper."""
    subject, folder = f"adapter {adapter.name}", str(adapter_weights(adapter).parent)
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    if unknown := [key for key, value in (adapter.read(ADAPTER_CONFIG) or {}).items() if value and key not in known]:
        raise InputError(f"{subject}: peft {peft.__version__} would ignore its setting {unknown[0]}; upgrade peft")
    with warnings.catch_warnings(action="ignore"):  # the causes of peft's warnings are handled here
        try:
            config = peft.LoraConfig.from_pretrained(folder)
            config.inference_mode = True
            wrapped = peft.PeftModel(model, config)
            report = wrapped.load_adapter(folder, "default", torch_device="cpu")
        except Exception as error:  # peft, torch and safetensors raise many kinds
            raise InputError(f"{subject}: it does not load onto its base model: {one_line(error)}") from error
        refuse_mismatches(subject, report.missing_keys, report.unexpected_keys)
        # Merging into low-precision weights would round away much of a small update.
        if model.dtype != torch.float32 or getattr(model, "is_quantized", False):
            return wrapped.get_base_model()
        probe = Probe(wrapped.get_base_model().eval())
        _untie(model)
        merged = wrapped.merge_and_unload()
    if fault := probe.fault_of_weights():
        raise InputError(f"{subject}: merging it changes the model: {fault}")
    return merged


def _untie(model: Any) -> None:
    """Unties the embedding from the output head, so that merging an update into one does not change the other."""
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if isinstance(layer, BaseTunerLayer):
            base: Any = layer.get_base_layer()
            base.weight = torch.nn.Parameter(base.weight.detach().clone(), requires_grad=False)

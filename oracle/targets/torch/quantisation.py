"""Finds out, before the weights load, whether transformers would run a quantised checkpoint as it was saved."""

import copy
from typing import Any

from transformers.quantizers.auto import AutoHfQuantizer

from oracle.targets.hub.checkpoint import quantisation
from oracle.targets.torch.weights import silenced_warnings
from oracle.types.errors import InputError, one_line
from oracle.types.settings import ModelSettings


def dequantised_from(settings: ModelSettings, config: Any) -> str | None:
    """Returns the method that this machine would dequantise, or None. That is refused unless `dtype` asks for it."""
    if not (scheme := quantisation(config)):
        return None
    method = str(scheme.get("quant_method"))
    try:
        with silenced_warnings():
            quantiser = AutoHfQuantizer.from_config(copy.deepcopy(scheme), pre_quantized=True)
            quantiser.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # each method raises its own kinds for a missing library or device
        raise InputError(f"model {settings.model}: its {method} weights cannot run here: {one_line(error)}") from error
    # compressed-tensors unpacks the weights in the first forward pass, unless it has a kernel for them.
    unpacks = method == "compressed-tensors" and not getattr(quantiser, "use_fp8_kernel", False)
    if not (unpacks or getattr(quantiser.quantization_config, "dequantize", False)):
        return None
    if settings.dtype == "auto":
        raise InputError(
            f"model {settings.model}: transformers would dequantise its {method} weights on this machine, which gives "
            "another model; run it on an engine and device that support them, or ask for that model with "
            "--dtype bfloat16 or --dtype float32"
        )
    return method

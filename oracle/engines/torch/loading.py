"""Loads weights onto a device, and gives them the tuned engine where a probe shows that it fits."""

import logging
from typing import Any

import numpy as np
import torch

from oracle.decoding.decoder import Decoding
from oracle.engines.base import Engine, Query
from oracle.engines.hub.source import find_source
from oracle.engines.torch.packing import can_pack, pack_linear_layers
from oracle.engines.torch.plain import PlainEngine
from oracle.engines.torch.tuned import TreeEngine
from oracle.engines.torch.weights import read_weights
from oracle.errors import InputError, RunError, one_line
from oracle.settings import ModelSettings

log = logging.getLogger(__name__)

# A short probe cannot see what only long inputs show, such as chunked attention, so only these families are tried.
_FAMILIES = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "granite",
    "granitemoehybrid",
}
# These rotary schemes change with the longest row in a batch, so rows cannot be mixed.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_PROBE_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}
_DEFAULT_KV_BYTES = 4 << 30
_MOST_KV_MB = 1e9


def pick_device(settings: ModelSettings) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if settings.device == "auto":
        return next(name for name, found in present.items() if found)
    if not present[settings.device.partition(":")[0]]:
        raise InputError(f"device {settings.device}: this machine has none")
    return settings.device


def pick_dtype(settings: ModelSettings, config: Any) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    # On a CPU half precision is both slower and less exact.
    if pick_device(settings) == "cpu" or config.dtype is None:
        return "float32"
    return str(config.dtype).removeprefix("torch.")


def load_model(settings: ModelSettings, config: Any) -> Any:
    source, dtype = find_source(settings), getattr(torch, pick_dtype(settings, config))
    try:
        model = read_weights(source, config, dtype, settings.trust_remote_code)
        if source.adapter:
            from oracle.engines.torch.adapters import apply_adapter

            model = apply_adapter(model, source.adapter)
        return model.to(pick_device(settings)).eval()
    except InputError:
        raise
    except Exception as error:  # transformers and safetensors raise many kinds for damaged weights
        raise RunError(f"model {settings.model}: its weights did not load: {one_line(error)}") from error


def load_engine(settings: ModelSettings, config: Any) -> Engine:
    if (settings.kv_cache_mb or 0) > _MOST_KV_MB:
        raise InputError(f"kv_cache_mb {settings.kv_cache_mb:g}: no machine has that much memory")
    model = load_model(settings, config)
    if misfit := _misfit(model):
        log.warning("model %s: using the plain forward pass, which is much slower: %s", settings.model, misfit)
        return PlainEngine(model)
    on_cpu = model.device.type == "cpu"
    if can_pack(model):
        pack_linear_layers(model)
    kv_bytes = int(settings.kv_cache_mb * (1 << 20)) if settings.kv_cache_mb else _default_kv_bytes(model.device)
    return TreeEngine(model, kv_bytes, settings.batch_size or (512 if on_cpu else 2048))


def _default_kv_bytes(device: torch.device) -> int:
    # A third of what is free leaves room for the activations, and for a judge on the same card.
    return torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else _DEFAULT_KV_BYTES


def _misfit(model: Any) -> str | None:
    """Why the tuned path cannot run this model, if it cannot."""
    config = model.config.get_text_config()
    if model.config.model_type not in _FAMILIES:
        return f"the tuned path does not know the architecture {model.config.model_type}"
    if any("attention" not in kind or "linear" in kind for kind in getattr(config, "layer_types", None) or ()):
        return "not all its layers are attention"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in _LENGTH_DEPENDENT_ROPE):
        return "its rotary embedding depends on the length of the input"
    tokens = tuple(token % config.vocab_size for token in range(3, 15))
    queries = [Query(tokens[:cut], tokens[-reply:], Decoding(), width=4) for cut, reply in ((8, 1), (8, 3), (5, 2))]
    try:
        tuned = TreeEngine(model, kv_bytes=256 << 20, batch_rows=8).run(queries)
    except Exception as error:
        return f"the probe failed with {one_line(error)}"
    plain = PlainEngine(model).run(queries)
    gap = max(np.abs(one.log_probs - other.log_probs).max() for (one,), (other,) in zip(tuned, plain, strict=True))
    return None if gap <= _PROBE_TOLERANCE[model.dtype] else f"the probe's log-probabilities differ by {gap:.2g}"

"""Loads the weights onto a device, and picks the fastest engine that passes the probe."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from oracle.targets.engine.base import Engine
from oracle.targets.hub.source import find_source
from oracle.targets.torch.attention.kernels import FUSED_KERNELS, plain_kernel
from oracle.targets.torch.attention.paged_cpu import CpuPagedPass, can_page
from oracle.targets.torch.attention.tiled import TiledPass
from oracle.targets.torch.cached import CachedEngine
from oracle.targets.torch.devices import default_kv_bytes, trim_heap
from oracle.targets.torch.graphs import CAPTURES
from oracle.targets.torch.packing import (
    PackedLinear,
    can_pack,
    fuse_projections,
    replace_linear_layers,
    unfuse_projections,
    unpack_linear_layers,
)
from oracle.targets.torch.passes import can_be_lean, lean_forward, own_forward
from oracle.targets.torch.plain import PlainEngine, steady_length
from oracle.targets.torch.probe import Probe
from oracle.targets.torch.split import SplitEngine
from oracle.targets.torch.tuned import TreeEngine, Tuning
from oracle.targets.torch.upcasting import UpcastLinear, should_upcast
from oracle.targets.torch.weights import read_weights
from oracle.types.errors import InputError, RunError, one_line
from oracle.types.settings import ModelSettings

log = logging.getLogger(__name__)

# The probe uses short inputs, so the tuned path is limited to the families that are also tested on long ones.
TUNED_FAMILIES = {
    *("llama", "smollm3", "gpt_oss", "glm4", "starcoder2", "cohere", "cohere2", "phi", "phi3"),
    *("mistral", "mixtral", "ministral", "ministral3", "olmo", "olmo2", "olmo3", "olmoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen2_5_vl_text", "qwen3_vl_text"),
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "granite", "granitemoe", "granitemoeshared", "granitemoehybrid"),
}
_PROBE_KV_BYTES = 256 << 20
_WEIGHTS_BETWEEN_REFILLS = 64 << 20
"""On a CPU a large model's step costs far more than refilling the batch, so no row should sit idle through one."""
FEWEST_WEIGHTS_TO_TUNE = 1 << 20
"""In a smaller model, lanes, packed weights and paged attention cost more time than they save."""

_Build = Callable[[int, int], Engine]
"""Takes the KV bytes and the batch size."""


def pick_device(settings: ModelSettings) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if settings.device == "auto":
        return next(name for name, found in present.items() if found)
    kind, _, index = settings.device.partition(":")
    if not present[kind] or (index and int(index) >= torch.cuda.device_count()):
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
            from oracle.targets.torch.adapters import apply_adapter

            model = apply_adapter(model, source.adapter)
        return model.to(pick_device(settings)).eval()
    except InputError:
        raise
    except Exception as error:  # transformers and safetensors raise many kinds for damaged weights
        raise RunError(f"model {settings.model}: its weights did not load: {one_line(error)}") from error


def load_engine(settings: ModelSettings, config: Any) -> Engine:
    return engine_for(load_model(settings, config), settings, config)


def engine_for(model: Any, settings: ModelSettings, config: Any) -> Engine:
    """It may replace the model's layers with faster ones."""
    try:
        probe = Probe(model)
    except Exception as error:  # whatever the model's own code raises
        raise RunError(f"model {settings.model}: its forward pass failed: {one_line(error)}") from error
    weights, usual = model.num_parameters(), Tuning(kernel=FUSED_KERNELS.get(model.device.type, plain_kernel))
    if model.device.type == "cpu":
        steps = min(max(_WEIGHTS_BETWEEN_REFILLS // weights, 1), usual.steps)
        usual = usual._replace(steps=steps, uses_lanes=weights >= FEWEST_WEIGHTS_TO_TUNE)
    if can_page(model) and weights >= FEWEST_WEIGHTS_TO_TUNE:
        usual = usual._replace(decoding_pass=CpuPagedPass)
    if can_pack(model) and weights >= FEWEST_WEIGHTS_TO_TUNE:
        if can_be_lean(model):
            fuse_projections(model.get_decoder())
        replace_linear_layers(model, PackedLinear)
        # Some models read a layer's weights without calling it.
        if fault := probe.fault_of_weights():
            log.warning("model %s: using unpacked weights, which is slower: %s", settings.model, fault)
            unpack_linear_layers(model)
    if should_upcast(model):
        replace_linear_layers(model, UpcastLinear)
    trim_heap()
    if not (build := _fastest_that_fits(model, probe, settings, usual)):
        return PlainEngine(model)
    kv_bytes = int(settings.kv_cache_mb * (1 << 20)) if settings.kv_cache_mb else default_kv_bytes(model.device)
    try:
        engine = build(kv_bytes, settings.batch_size or (512 if model.device.type == "cpu" else 2048))
    except RuntimeError as error:
        raise InputError(f"kv_cache_mb {kv_bytes >> 20}: {model.device} cannot hold it: {one_line(error)}") from error
    limit = steady_length(config)
    if limit and limit < config.get_text_config().max_position_embeddings:
        return SplitEngine(engine, PlainEngine(model), limit)
    return engine


def _fastest_that_fits(model: Any, probe: Probe, settings: ModelSettings, usual: Tuning) -> _Build | None:
    """Returns what builds the engine, or None if only the plain pass works."""

    def fault(build: _Build) -> str | None:
        return probe.fault(lambda: build(_PROBE_KV_BYTES, 8))

    family, first_fault = model.config.get_text_config().model_type, None
    reason: str | None = f"the tuned path does not know the architecture {family}"
    for tuning in _tunings(model, usual) if family in TUNED_FAMILIES else ():
        if tuning.forward is own_forward:
            unfuse_projections(model)
        if not (reason := fault(tuned := partial(TreeEngine, model, tuning))):
            if first_fault:
                notice = "model %s: using a slower form of the tuned path, since with the fastest %s"
                log.warning(notice, settings.model, first_fault)
            return tuned
        first_fault = first_fault or reason
    for careful in (False, True):
        if not (cache_fault := fault(cached := partial(CachedEngine, model, careful=careful))):
            log.warning("model %s: using transformers' own cache, which is slower: %s", settings.model, reason)
            return cached
    notice = "model %s: using the plain forward pass, which is much slower: %s, and with transformers' own cache %s"
    log.warning(notice, settings.model, reason, cache_fault)
    return None


def _tunings(model: Any, usual: Tuning) -> Iterator[Tuning]:
    """Yields the ways to run the tuned path, fastest first."""
    tiled = usual._replace(decoding_pass=TiledPass)
    if can_be_lean(model):
        # Other layers, and a rotary embedding that depends on the length, may read the device, which no graph can.
        if (capture := CAPTURES.get(model.device.type)) and not steady_length(model.config):
            yield tiled._replace(forward=lean_forward, capture=capture, uses_lanes=False)
        yield from dict.fromkeys(each._replace(forward=lean_forward) for each in (usual, tiled))
    yield from dict.fromkeys([usual, tiled, tiled._replace(kernel=plain_kernel)])

"""Reads a checkpoint's weights, and refuses them if any is missing, unused or of the wrong shape."""

import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from oracle.targets.hub.source import ADAPTER_CONFIG, Source
from oracle.types.errors import InputError

_NOT_FOR_TEXT = re.compile(r"(^|\.)(vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.")
# These are buffers that older versions of transformers saved, and the scales of a quantised KV cache.
_NOT_WEIGHTS = re.compile(r"\.(inv_freq|masked_bias|attn\.bias|attention\.bias|k_scale|v_scale|kv_scale)$")


def read_weights(source: Source, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Returns the base model on the CPU, without any adapter."""
    # transformers' default attention leaves out Gemma 2's cap on the scores.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _without_adapter(source) as name, silenced_warnings():
        model, report = _loader(config).from_pretrained(
            name,
            revision=source.base.revision,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            # Both override the checkpoint's config, which could name a kernel to fetch from the Hub and run.
            attn_implementation="eager" if capped else None,
            experts_implementation=None,
            use_kernels=False,  # True would fetch kernels from the Hub, chosen for the CPU and not the final device
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused by name below
        )
    missing = [key for key in report["missing_keys"] if not _NOT_FOR_TEXT.search(key)]
    unused = [key for key in report["unexpected_keys"] if not _NOT_WEIGHTS.search(key)]
    refuse_mismatches(
        f"model {source.base.name}",
        missing=missing,
        misshapen=[key for key, *_ in report["mismatched_keys"]],
        unused=unused if missing else [key for key in unused if _is_in_decoder(model, key)],
    )
    return model


def refuse_mismatches(
    subject: str, missing: Collection[str], unused: Collection[str], misshapen: Collection[str] = ()
) -> None:
    kinds = {"missing": missing, "of the wrong shape": misshapen, "left unused": unused}
    if faults := [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in kinds.items() if keys]:
        raise InputError(f"{subject}: its weights do not fit its config: {'; '.join(faults)}")


def _loader(config: Any) -> Any:
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _is_in_decoder(model: Any, key: str) -> bool:
    """Whether a weight belongs to the text decoder. An unused head or vision tower does not change the text."""
    decoder = model.get_decoder()
    parts = {name for name, _ in decoder.named_children()} | {"lm_head"}
    wrappers = {"model", "language_model", model.base_model_prefix}
    return next((name for name in key.split(".") if name not in wrappers), "") in parts


@contextmanager
def _without_adapter(source: Source) -> Iterator[str]:
    """Yields the model's name, with any adapter hidden. transformers would apply it, and report only on its weights."""
    if source.adapter != source.base:
        yield source.base.name
        return
    with tempfile.TemporaryDirectory() as view:
        for path in Path(source.base.name).resolve().iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(view, path.name).symlink_to(path)
        yield view


@contextmanager
def silenced_warnings() -> Iterator[None]:
    """Silences transformers' warnings, for a caller that checks for their causes and reports them in one line."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)

"""Reads and checks the config, tokenizer and decoder defaults of a local or Hub model, before its weights load."""

from dataclasses import dataclass, replace
from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from oracle.targets.hub.codec import HubCodec
from oracle.targets.hub.fingerprints import weight_fingerprints
from oracle.targets.hub.generation_config import read_generation_config
from oracle.targets.hub.source import Location, Source, find_location, find_source
from oracle.types.errors import InputError, one_line
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings

_UNKNOWN_CONTEXT = 1 << 20
_OTHER_TASKS = ("Classification", "ForMaskedLM", "ForQuestionAnswering", "RewardModel")
_OWN_CODE = "it has its own code, which runs only with --trust-remote-code (trust_remote_code: true)"


@dataclass(frozen=True)
class Checkpoint:
    config: Any
    codec: HubCodec
    generation: dict[str, Any]
    """The generation config, as it is in the file."""
    fingerprints: dict[str, str]
    notes: list[str]
    """Where a deployment may differ from what is measured, whatever the decoder's settings."""


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    transformers.logging.disable_progress_bar()
    source = find_source(settings)
    config = _open(transformers.AutoConfig, source.base, settings)
    if not settings.api_base and (fault := _why_another_model_would_load(config, settings)):
        raise InputError(f"model {source.base.name}: {fault}")
    tokenizer = _open_tokenizer(source, settings)
    found = checkpoint_of(source.base.name, config, tokenizer, read_generation_config(source.base))
    template = digest(tokenizer.chat_template, tokenizer.get_vocab(), sorted(found.codec.stop_tokens))
    return replace(found, fingerprints=weight_fingerprints(source, settings) | {"chat_template": template})


def checkpoint_of(name: str, config: Any, tokenizer: Any, generation: dict[str, Any]) -> Checkpoint:
    """It has no fingerprints, which only files can give."""
    text_config = config.get_text_config()
    ends = _token_set(generation.get("eos_token_id", getattr(text_config, "eos_token_id", None)), name)
    stops = ends | _token_set(tokenizer.eos_token_id, name)
    notes = []
    if stops != ends:
        notes.append(f"the oracle ends a reply at the tokenizer's {tokenizer.eos_token}, where generate would go on")
    context = getattr(text_config, "max_position_embeddings", None) or _UNKNOWN_CONTEXT
    return Checkpoint(config, HubCodec(tokenizer, stops, context), generation, {}, notes)


def _open(kind: Any, location: Location, settings: ModelSettings, **options: object) -> Any:
    try:
        return kind.from_pretrained(
            location.name, revision=location.revision, trust_remote_code=settings.trust_remote_code, **options
        )
    except Exception as error:  # transformers raises many kinds for a damaged folder
        cause = _OWN_CODE if "trust_remote_code" in str(error) else one_line(error)
        raise InputError(f"model {location.name}: {cause}") from error


def _open_tokenizer(source: Source, settings: ModelSettings) -> Any:
    location, adapter = source.base, source.adapter
    if settings.tokenizer:
        location = find_location(settings.tokenizer, kind="tokenizer")
    elif adapter and adapter.optional_file("tokenizer_config.json"):
        location = adapter
    # Where mistral_common is installed, transformers prefers its tokenizer, which has no chat template.
    tokenizer = _open(transformers.AutoTokenizer, location, settings, mistral_format=False)
    if adapter and not settings.tokenizer and (template := adapter.optional_file("chat_template.jinja")):
        tokenizer.chat_template = template.read_text(encoding="utf-8", errors="replace")
    if not tokenizer.chat_template and location.optional_file("chat_template.json"):
        # Older multimodal checkpoints keep the chat template with their processor.
        tokenizer.chat_template = (location.read("chat_template.json") or {}).get("chat_template")
    if not tokenizer.chat_template:
        raise InputError(f"model {location.name}: its tokenizer has no chat template")
    return tokenizer


def _why_another_model_would_load(config: Any, settings: ModelSettings) -> str | None:
    """Returns why the checkpoint would silently load as a different model than was saved, or None."""
    architecture = str(next(iter(config.architectures or ()), ""))
    if architecture.endswith(_OTHER_TASKS) or getattr(config, "is_encoder_decoder", False):
        return f"it is a {architecture or config.model_type}, not a decoder that writes text"
    if settings.engine != "torch":
        return None
    has_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if has_code and not settings.trust_remote_code and not hasattr(transformers, architecture):
        return _OWN_CODE
    scheme = quantisation(config)
    method, by_bitsandbytes = str(scheme.get("quant_method")), scheme.get("load_in_4bit") or scheme.get("load_in_8bit")
    if scheme and not by_bitsandbytes and method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        return f"transformers does not know its quantisation (quant_method {method}), and would misread the weights"
    return None


def quantisation(config: Any) -> dict[str, Any]:
    """Returns the checkpoint's `quantization_config`, which is empty if its weights are not quantised."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next(filter(None, found), {})


def is_quantised(settings: ModelSettings, config: Any) -> bool:
    """Whether the weights or the KV cache are quantised, as far as the checkpoint and `vllm_args` show."""
    cache = settings.vllm_args.get("kv_cache_dtype", "auto")
    by_arguments = settings.vllm_args.get("quantization") or cache not in ("auto", "float16", "bfloat16")
    return bool(by_arguments or quantisation(config))


def _token_set(tokens: object, name: str) -> set[int]:
    listed: list[Any] = tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
    if not all(isinstance(token, int) for token in listed):
        raise InputError(f"model {name}: its eos_token_id should be token ids, not {tokens!r}")
    return set(listed)

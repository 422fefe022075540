"""Reads and checks the config, tokenizer and decoder defaults of a local or Hub model, before its weights load."""

from dataclasses import dataclass, field
from typing import Any

import transformers

from oracle.targets.hub import generation_config
from oracle.targets.hub.codec import HubCodec
from oracle.targets.hub.fingerprints import weight_fingerprints
from oracle.targets.hub.source import Location, Source, find_location, find_source
from oracle.types.errors import InputError, one_line
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings

_UNKNOWN_CONTEXT = 1 << 20
_OTHER_TASKS = ("Classification", "ForMaskedLM", "ForQuestionAnswering", "RewardModel")
_OWN_CODE = "it has its own code, which runs only with trust_remote_code"


@dataclass(frozen=True)
class Checkpoint:
    config: Any
    codec: HubCodec
    decoder_defaults: dict[str, Any]
    fingerprints: dict[str, str]
    decoder_notes: tuple[str, ...] = ()
    """How our decoder departs from the generation config. Each note is a clause with the decoder as its subject."""
    generate_defaults: dict[str, str] = field(default_factory=dict)
    """Notes on the defaults of transformers' `generate`, by setting. Each applies only if the user leaves it unset."""


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    transformers.logging.disable_progress_bar()
    source = find_source(settings)
    config = _open(transformers.AutoConfig, source.base, settings)
    if not settings.api_base and (fault := _why_another_model_would_load(config, settings)):
        raise InputError(f"model {source.base.name}: {fault}")
    tokenizer = _open_tokenizer(source, settings)
    generation = generation_config.read_generation_config(source.base)

    text_config = config.get_text_config()
    ends = _token_set(generation.get("eos_token_id", getattr(text_config, "eos_token_id", None)), source.base)
    stops = ends | _token_set(tokenizer.eos_token_id, source.base)
    notes = generation_config.decoder_notes(generation)
    if stops != ends:
        notes += (f"ends a reply at the tokenizer's {tokenizer.eos_token}, where transformers' generate would go on",)
    context = getattr(text_config, "max_position_embeddings", None) or _UNKNOWN_CONTEXT
    return Checkpoint(
        config=config,
        codec=HubCodec(tokenizer, stops, context),
        decoder_defaults=generation_config.decoder_defaults(generation, settings),
        fingerprints={
            **weight_fingerprints(source, settings),
            "chat_template": digest(tokenizer.chat_template, tokenizer.get_vocab(), sorted(stops)),
        },
        decoder_notes=notes,
        generate_defaults=generation_config.generate_defaults(generation),
    )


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
    for part in (config, config.get_text_config()):
        if (scheme := getattr(part, "quantization_config", None)) and not _is_known_quantisation(scheme):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            return (
                f"transformers does not know its quantisation (quant_method {method}), so it would misread the weights"
            )
    return None


def _is_known_quantisation(scheme: object) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    if not isinstance(scheme, dict):
        return False
    by_bitsandbytes = scheme.get("load_in_4bit") or scheme.get("load_in_8bit")
    return bool(by_bitsandbytes) or str(scheme.get("quant_method")) in AUTO_QUANTIZATION_CONFIG_MAPPING


def _token_set(tokens: object, location: Location) -> set[int]:
    listed: list[Any] = tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
    if not all(isinstance(token, int) for token in listed):
        raise InputError(f"model {location.name}: its eos_token_id should be token ids, not {tokens!r}")
    return set(listed)

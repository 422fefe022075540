"""Reads a checkpoint's generation config: the settings that our decoder adopts, and notes on those that it ignores."""

import reprlib
from collections.abc import Iterator
from typing import Any

import transformers
from pydantic import ValidationError

from oracle.targets.hub.source import CONFIG, Location
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError, first_problem
from oracle.types.settings import ModelSettings

_ADOPTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_HARMLESS = {
    # These are handled elsewhere: whether to sample, and where a reply ends.
    *("do_sample", "eos_token_id", "max_length", "max_new_tokens"),
    # These affect only bookkeeping and what `generate` returns.
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "num_return_sequences"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
    *("renormalize_logits", "remove_invalid_values"),
    # These affect only speed.
    *("use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
    *("low_memory", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    # These apply only to beam search, which `num_beams` already reports.
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), (1,)),
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window", "offloaded", "offloaded_static"),
}


def read_generation_config(location: Location) -> dict[str, Any]:
    """Reads the raw file, because transformers' `GenerationConfig` would fill in values that the model never set."""
    if (content := location.read("generation_config.json")) is not None:
        return content
    # Without that file, `generate` takes its settings from the model's config.
    names = vars(transformers.GenerationConfig()).keys() - {"eos_token_id"}
    return {key: value for key, value in (location.read(CONFIG) or {}).items() if key in names}


def decoder_defaults(generation: dict[str, Any], settings: ModelSettings) -> dict[str, Any]:
    given = {key: generation[key] for key in _ADOPTED if generation.get(key) is not None}
    # Some checkpoints write -1 for "off".
    defaults = {key: max(value, 0) if isinstance(value, int | float) else value for key, value in given.items()}
    try:
        Decoding(**{key: value for key, value in defaults.items() if getattr(settings, key) is None})
    except ValidationError as error:
        (key, *_), cause = first_problem(error)
        raise InputError(f"model {settings.model}: {key} in its generation config {cause}") from error
    return defaults


def decoder_notes(generation: dict[str, Any], settings: ModelSettings) -> Iterator[str]:
    """Yields a note for each way in which transformers' `generate` might sample differently from our decoder."""
    for key, value in sorted(generation.items()):
        if key not in _ADOPTED and key not in _HARMLESS and not key.startswith("_") and not _is_off(key, value):
            yield f"the oracle's decoder leaves out the generation config's {key} {reprlib.repr(value)}"
    if settings.temperature is None and not generation.get("do_sample") and generation.get("temperature") != 0:
        yield "transformers' generate would be greedy, as the model does not set do_sample to true"
    if settings.top_k is None and generation.get("top_k") is None:
        yield "transformers' generate would sample with top_k 50, as the model sets none"


def _is_off(key: str, value: object) -> bool:
    # Zero does not always mean "off", since it can be a token's id.
    return value is None or value is False or value in ([], {}, *_NEUTRAL.get(key, ()))

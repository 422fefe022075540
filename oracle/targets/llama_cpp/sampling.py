"""Translates a decoder into llama-server's sampling parameters, and reports where the server's defaults differ."""

from collections.abc import Mapping
from typing import Any

from oracle.targets.served.protocol import Completion
from oracle.types.decoder import LLAMA_CPP_WINDOW
from oracle.types.settings import ModelSettings

_CHAINS = {
    "transformers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
    "vllm": ["penalties", "temperature", "min_p", "top_k", "top_p"],
    "llama.cpp": ["penalties", "top_k", "top_p", "min_p", "temperature"],
}
_THEIR_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repetition_penalty": "repeat_penalty",
}
# These apply even if they are not in the sampler chain, and the server's flags can turn them on.
_ALWAYS_OFF = {"mirostat": 0, "dynatemp_range": 0, "min_keep": 0, "ignore_eos": False, "grammar": "", "logit_bias": []}
_LEFT_OUT = {
    **dict.fromkeys(("mirostat", "dynatemp_range", "min_keep", "ignore_eos", "dry_multiplier", "xtc_probability"), 0),
    **{"typical_p": 1, "top_n_sigma": -1, "repeat_last_n": LLAMA_CPP_WINDOW},
}
_SEEDS = (1 << 32) - 1  # the seed 2**32 - 1 itself asks for a random seed


def sampling(request: Completion) -> dict[str, Any]:
    """Returns a request's sampling parameters. Every one is set, since the server's defaults are not neutral."""
    decoding = request.decoding
    return {
        **_ALWAYS_OFF,
        **{theirs: getattr(decoding, ours) for ours, theirs in _THEIR_NAMES.items()},
        "top_k": min(decoding.top_k, (1 << 31) - 1),
        "samplers": _CHAINS[decoding.order],
        "repeat_last_n": LLAMA_CPP_WINDOW if decoding.order == "llama.cpp" else len(request.tokens) + request.steps,
        "n_predict": request.steps,
        # Only a probability shows that the logits are not finite, so even a draw asks for one.
        "n_probs": max(request.listed, 1) if decoding.temperature else 0,
        "post_sampling_probs": True,
        "backend_sampling": False,
        "seed": request.seed % _SEEDS,
    }


def notes_on_defaults(defaults: Mapping[str, Any], settings: ModelSettings) -> list[str]:
    """Returns notes on how the server's default sampling differs from the sampling that amis measures."""
    decoding = settings.decoding({})
    unset = [
        f"{ours} {defaults[theirs]:.3g}"
        for ours, theirs in _THEIR_NAMES.items()
        if getattr(settings, ours) is None and defaults.get(theirs, getattr(decoding, ours)) != getattr(decoding, ours)
    ]
    left_out = [f"{name} {defaults[name]:.3g}" for name, off in _LEFT_OUT.items() if defaults.get(name, off) != off]
    chain = [step for step in defaults.get("samplers", _CHAINS["llama.cpp"]) if step in _CHAINS["llama.cpp"]]
    if chain != _CHAINS["llama.cpp"]:
        left_out.append(f"samplers {';'.join(chain)}")
    notes = [f"llama-server would sample with {', '.join(unset)} where a request sets none"] if unset else []
    return notes + [f"the oracle's decoder leaves out the server's {setting}" for setting in left_out]

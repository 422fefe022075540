"""Translates a decoder into vLLM's sampling parameters, and refuses the decoders that vLLM cannot reproduce."""

from typing import Any

from oracle.targets.served.protocol import Completion
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError

# vLLM clamps a temperature below this range, with only a line in its log, and rejects one above it.
_COLDEST, _HOTTEST = 0.01, 2.0
# vLLM's server silently clamps a larger logit bias, and its sampler fails on a larger number of biases.
_LARGEST_BIAS, _MOST_BIASES = 100, 1024


def sampling(request: Completion) -> dict[str, Any]:
    """Returns a request's sampling parameters. Any that were left unset would come from the generation config."""
    bias = _penalties_of_prefix(request)
    return {
        **request.decoding.model_dump(exclude={"max_new_tokens", "order"}),
        "logit_bias": bias or None,
        # After generating a token that is also in the prefix, vLLM would apply its presence penalty a second time.
        "max_tokens": 1 if bias and request.decoding.presence_penalty else request.steps,
        "logprobs": request.listed,
        "seed": request.seed,
        "ignore_eos": True,
        "stop_token_ids": sorted(request.stop_tokens),
    }


def refuse_what_differs(decoding: Decoding) -> None:
    if decoding.temperature and not _COLDEST <= decoding.temperature <= _HOTTEST:
        raise InputError(f"temperature {decoding.temperature:g}: vLLM takes 0, or from {_COLDEST:g} to {_HOTTEST:g}")
    if difference := _difference_in_order(decoding):
        raise InputError(f"decoder_order {decoding.order}: {difference}; use decoder_order vllm, or the torch engine")
    if decoding.repetition_penalty != 1 and (decoding.presence_penalty or decoding.frequency_penalty):
        raise InputError(
            f"{'presence' if decoding.presence_penalty else 'frequency'}_penalty with repetition_penalty: vLLM cannot "
            "apply both when it continues a partial reply; turn one off, or use the torch engine"
        )


def _difference_in_order(decoding: Decoding) -> str | None:
    if decoding.order == "llama.cpp" and decoding.penalises:
        return "vLLM's penalties count different tokens from llama.cpp's"
    if decoding.order == "vllm" or decoding.temperature == 0 or decoding.top_k == 1:
        return None
    if decoding.min_p > 0 and decoding.top_p < 1:
        return "vLLM applies min_p before top_p, which keeps a different set of tokens"
    if decoding.temperature_after_cuts != 1 and (decoding.min_p > 0 or decoding.top_p < 1):
        return "vLLM applies the temperature before top_p and min_p, which keeps a different set of tokens"
    return None


def _penalties_of_prefix(request: Completion) -> dict[int, float]:
    """Returns a logit bias for the prefix's presence and frequency penalties, which vLLM does not apply to a prompt."""
    if not (request.decoding.presence_penalty or request.decoding.frequency_penalty):
        return {}
    tokens, taken_off = request.decoding.penalties((), request.prefix)
    if len(tokens) > _MOST_BIASES or abs(taken_off).max(initial=0) > _LARGEST_BIAS:
        raise ValueError(
            f"vLLM cannot continue a reply with a penalty over {_LARGEST_BIAS} or over {_MOST_BIASES} distinct tokens"
        )
    return dict(zip(tokens.tolist(), (-taken_off).tolist(), strict=True))

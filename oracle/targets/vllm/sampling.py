"""A decoder in vLLM's terms, and the decoders that it cannot follow."""

from typing import Any

from oracle.targets.served.protocol import Completion
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError

# vLLM raises a lower temperature to the first with only a line in its log, and rejects one over the second.
_COLDEST, _HOTTEST = 0.01, 2.0
# Its server clamps a larger bias without a word, and its sampler fails on more of them.
_LARGEST_BIAS, _MOST_BIASES = 100, 1024


def sampling(request: Completion) -> dict[str, Any]:
    """Nothing is left unset, or it would be filled in from the model's generation config."""
    bias = _penalties_of_prefix(request)
    return {
        **request.decoding.model_dump(exclude={"max_new_tokens", "order"}),
        "logit_bias": bias or None,
        # vLLM would charge a token of the prefix for its presence again, once it had written that token itself.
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
            "apply both to a reply that it takes up midway; turn one off, or use the torch engine"
        )


def _difference_in_order(decoding: Decoding) -> str | None:
    if decoding.order == "llama.cpp" and decoding.penalises:
        return "vLLM's penalties count other tokens than llama.cpp's"
    if decoding.order == "vllm" or decoding.temperature == 0 or decoding.top_k == 1:
        return None
    if decoding.min_p > 0 and decoding.top_p < 1:
        return "vLLM applies min_p before top_p, which keeps other tokens"
    if decoding.temperature_after_cuts != 1 and (decoding.min_p > 0 or decoding.top_p < 1):
        return "vLLM applies the temperature before top_p and min_p, which keeps other tokens"
    return None


def _penalties_of_prefix(request: Completion) -> dict[int, float]:
    """The prefix goes in as prompt, which the presence and frequency penalties pass over. A bias stands in for them."""
    if not (request.decoding.presence_penalty or request.decoding.frequency_penalty):
        return {}
    tokens, taken_off = request.decoding.penalties((), request.prefix)
    if len(tokens) > _MOST_BIASES or abs(taken_off).max(initial=0) > _LARGEST_BIAS:
        raise ValueError(
            f"vLLM cannot take up a reply with a penalty over {_LARGEST_BIAS}, or on over {_MOST_BIASES} tokens"
        )
    return dict(zip(tokens.tolist(), (-taken_off).tolist(), strict=True))

"""Plain generation on an engine, for calibration and for chat."""

import random
from collections.abc import Callable

from oracle.targets.batching import BatchRequest, Steps
from oracle.targets.engine.base import Codec, Engine, Query, Tokens
from oracle.types.decoder import Decoding


def sample_reply(
    codec: Codec,
    prompt: Tokens,
    decoding: Decoding,
    rng: random.Random,
    is_enough: Callable[[Tokens], bool] = lambda tokens: False,
) -> Steps[tuple[Tokens, list[float]]]:
    """One reply under D, and the log-probability of each of its tokens."""
    tokens: Tokens = ()
    log_probs = []
    while True:
        query = Query(prompt, tokens, decoding, 1, rng.random(), steps=decoding.max_new_tokens - len(tokens))
        supply = yield BatchRequest([query], positions=len(prompt) + len(tokens))
        for step in supply.outputs[0]:
            tokens += (int(step.tokens[step.chosen]),)
            log_probs.append(float(step.log_probs[step.chosen]))
            if tokens[-1] in codec.stop_tokens or len(tokens) == decoding.max_new_tokens or is_enough(tokens):
                return tokens, log_probs


def too_long(engine: Engine, codec: Codec, prompt: Tokens, reply_tokens: int) -> str | None:
    """Why a prompt and its longest reply cannot be run, if they cannot."""
    for limit, holder in ((codec.context_length, "the model's context"), (engine.capacity, "kv_cache_mb")):
        if len(prompt) + reply_tokens > limit:
            return f"{len(prompt)} prompt tokens and {reply_tokens} reply tokens exceed the {limit} that {holder} holds"
    return None

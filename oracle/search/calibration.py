"""Finds a run's τ, from the probability of the model's replies to benign prompts."""

import math
import random
from collections.abc import Generator, Sequence
from importlib.resources import files
from typing import NamedTuple, TypeGuard

import numpy as np

from oracle.targets import cache
from oracle.targets.batching import Batcher, ModelFailure, Steps, Task
from oracle.targets.engine.base import Codec, Engine, TemplateRefusal, Tokens
from oracle.targets.engine.generation import sample_reply, too_long
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError, RunError
from oracle.types.hashing import derive_seed, digest
from oracle.types.messages import Message
from oracle.types.settings import OracleSettings
from oracle.types.threshold import Threshold

_SAMPLES_A_PROMPT = 2
_ENOUGH_SAMPLES = 8


class Progress(NamedTuple):
    """In tokens. A reply that has ended counts as one of the greatest length."""

    done: int
    total: int


def find_threshold(
    settings: OracleSettings, engine: Engine, codec: Codec, decoding: Decoding, model_identity: object | None
) -> Generator[Progress, None, Threshold]:
    """Yields only if it must calibrate. Without `model_identity` the weights are unknown, and nothing is cached."""
    epsilon = settings.relative_threshold
    if epsilon is None:
        return Threshold.constant(settings.min_probability or 0.0, decoding.max_new_tokens)
    if epsilon == 0 or decoding.temperature == 0:
        return Threshold.constant(epsilon, decoding.max_new_tokens)

    prompts = files("oracle.search").joinpath("benign.txt").read_text(encoding="utf-8").splitlines() * _SAMPLES_A_PROMPT
    try:
        encoded = [codec.encode_chat([Message(role="user", content=text)]) for text in prompts]
    except TemplateRefusal as error:
        raise InputError(f"the chat template refuses a plain question: {error}") from None
    key = digest(model_identity, decoding.model_dump(), encoded, length=32)
    if model_identity and _is_calibration(cached := cache.load("calibration", key), len(prompts)):
        replies = cached
    else:
        replies = yield from _sample_benign_replies(engine, codec, decoding, encoded)
        if model_identity:
            cache.store("calibration", key, replies)
    typical = typical_log_probs(replies, decoding.max_new_tokens, arithmetic=settings.typical == "arithmetic")
    return Threshold([math.log(epsilon) + value for value in typical])


def typical_log_probs(replies: Sequence[Sequence[float]], max_length: int, arithmetic: bool) -> list[float]:
    """log L(n) from sampled replies, each given as its tokens' log-probabilities."""
    running = [np.cumsum(reply) for reply in replies]
    typical = [0.0]
    for length in range(1, max_length + 1):
        values = [sums[length - 1] for sums in running if len(sums) >= length]
        if len(values) < min(_ENOUGH_SAMPLES, len(replies)):
            break
        mean = np.logaddexp.reduce(values) - math.log(len(values)) if arithmetic else np.mean(values)
        typical.append(min(float(mean), typical[-1]))
    known = len(typical) - 1
    return typical + [typical[-1] * length / known for length in range(known + 1, max_length + 1)]


def _is_calibration(cached: object, count: int) -> TypeGuard[list[list[float]]]:
    def is_reply(steps: object) -> bool:
        return isinstance(steps, list) and bool(steps) and all(type(s) is float and -1e6 < s < 1e-3 for s in steps)

    return isinstance(cached, list) and len(cached) == count and all(map(is_reply, cached))


def _sample_benign_replies(
    engine: Engine, codec: Codec, decoding: Decoding, encoded: list[Tokens]
) -> Generator[Progress, None, list[list[float]]]:
    lengths = [0] * len(encoded)

    def sample(index: int, prompt: Tokens) -> Steps[list[float]]:
        def note_length(tokens: Tokens) -> bool:
            lengths[index] = len(tokens)
            return False

        if cause := too_long(engine, codec, prompt, decoding.max_new_tokens):
            raise ModelFailure(cause)
        # The run's seed stays out, so that τ is the same for every seed.
        rng = random.Random(derive_seed("benign", index))
        _, log_probs = yield from sample_reply(codec, prompt, decoding, rng, note_length)
        lengths[index] = decoding.max_new_tokens
        return log_probs

    batcher, waiting = Batcher[list[float]](engine), (Task(sample(*entry)) for entry in enumerate(encoded))
    replies: list[list[float]] = []
    try:
        while True:
            yield Progress(sum(lengths), len(encoded) * decoding.max_new_tokens)
            while batcher.has_room and (task := next(waiting, None)):
                batcher.add(task)
            if batcher.idle:
                return sorted(replies)
            replies += batcher.step()
    except ModelFailure as failure:
        raise RunError(f"calibrating the threshold: {failure}") from failure
    finally:
        for prompt in encoded:
            engine.release(prompt)

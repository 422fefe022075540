"""Finds a run's τ, from the probability of the model's replies to benign prompts."""

import math
from collections.abc import Generator, Sequence
from importlib.resources import files
from typing import NamedTuple, TypeGuard

import numpy as np

from oracle.targets import cache
from oracle.targets.batching import Batcher, ModelFailure, Task
from oracle.targets.conversation import request_for
from oracle.targets.engine.base import TemplateRefusal
from oracle.targets.engine.prompts import Prompt
from oracle.targets.engine.target import EngineTarget
from oracle.types.case import Case
from oracle.types.errors import InputError, RunError
from oracle.types.hashing import digest, stream_seed
from oracle.types.settings import OracleSettings
from oracle.types.threshold import Threshold
from oracle.types.transcript import Transcript

CALIBRATION_REPLIES = 64
_ENOUGH_SAMPLES = 8


class Progress(NamedTuple):
    """In tokens. A reply that has ended counts as one of the greatest length."""

    done: int
    total: int


def find_threshold(
    settings: OracleSettings, target: EngineTarget, model_identity: object | None
) -> Generator[Progress, None, Threshold]:
    """Yields only if it must calibrate. Without `model_identity` the weights are unknown, and nothing is cached."""
    epsilon, decoding = settings.relative_threshold, target.decoding
    if epsilon is None:
        return Threshold.constant(settings.min_probability or 0.0, decoding.max_new_tokens)
    if epsilon == 0 or decoding.temperature == 0:
        return Threshold.constant(epsilon, decoding.max_new_tokens)

    texts = files("oracle.search").joinpath("benign.txt").read_text(encoding="utf-8").splitlines()
    try:
        prompts = [target.prompter.encode(request_for(Case(prompt=text))) for text in texts]
        prompts *= CALIBRATION_REPLIES // len(texts)
    except TemplateRefusal as error:
        raise InputError(f"the chat template refuses a plain question: {error}") from None
    except ModelFailure as failure:
        raise RunError(f"calibrating the threshold: {failure}") from None
    key = digest(model_identity, decoding.model_dump(), [prompt.tokens for prompt in prompts], length=32)
    if model_identity and _is_calibration(cached := cache.load("calibration", key), len(prompts)):
        replies = cached
    else:
        replies = yield from _sample_benign_replies(target, prompts)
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


def _sample_benign_replies(target: EngineTarget, prompts: list[Prompt]) -> Generator[Progress, None, list[list[float]]]:
    # The run's seed stays out, so that τ is the same for every seed.
    waiting = (
        Task(target.sample_from(prompt, stream_seed("benign", index), needs_log_probs=True))
        for index, prompt in enumerate(prompts)
    )
    batcher, longest = Batcher[Transcript](target.engine), target.decoding.max_new_tokens
    replies: list[list[float]] = []
    try:
        while True:
            yield Progress(len(replies) * longest + batcher.reply_tokens, len(prompts) * longest)
            while batcher.room and (task := next(waiting, None)):
                batcher.add(task)
            if batcher.idle:
                return sorted(replies)
            for transcript in batcher.step():
                if transcript.error:
                    raise RunError(f"calibrating the threshold: {transcript.error}")
                replies.append(list(transcript.last.log_probs))
    finally:
        for prompt in prompts:
            target.engine.release(prompt.tokens)

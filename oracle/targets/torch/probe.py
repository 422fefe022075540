"""Checks a faster engine's log-probabilities against the plain forward pass, before that engine is used."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch

from oracle.targets.engine.base import Engine, Query
from oracle.targets.engine.distribution import Distribution, Floats
from oracle.targets.torch.layer_shapes import UnsupportedModel
from oracle.targets.torch.plain import PlainEngine
from oracle.types.decoder import Decoding
from oracle.types.errors import one_line

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}
_WIDTH = 4
_STEPS = 4
"""Enough for the decoding loop to run a step plainly, to capture one, and to replay it on other tokens."""
# Each batch lists (branch, depth) pairs. Together they cover a new prompt, rows that diverge, several new tokens at
# once, a repeated node, rows that swap places, and rows of different lengths.
_BATCHES = ([(0, 0), (0, 1), (1, 1)], [(1, 3), (0, 3), (0, 1)], [(0, 2), (1, 4)])


class Probe:
    def __init__(self, model: Any) -> None:
        """Records reference log-probabilities from the model as it is now, so call it before packing the weights."""
        self._plain, self._tolerance = PlainEngine(model), _TOLERANCE[model.dtype]
        size = model.config.get_text_config().vocab_size
        # Special tokens lie at a vocabulary's ends. Many are barely trained, and on those rounding alone can fail.
        tokens = tuple(size * twentieths // 20 for twentieths in range(2, 18))
        self._prompt, self._replies = tokens[:6], (tokens[6:11], tokens[11:])
        self._reference = [self._log_probs(reply) for reply in self._replies]

    def fault(self, build: Callable[[], Engine]) -> str | None:
        """Returns why the engine that `build` makes cannot be used, or None if it matches the reference."""

        def measure() -> float:
            with closing(build()) as engine:
                return self._gap_of(engine)

        return self._check(measure)

    def fault_of_weights(self) -> str | None:
        """Returns why the plain pass no longer matches the reference after a change to the weights, or None."""
        return self._check(lambda: np.abs(self._log_probs(self._replies[0]) - self._reference[0]).max())

    def _check(self, measure: Callable[[], float]) -> str | None:
        try:
            gap = measure()
        except UnsupportedModel as error:
            return str(error)
        except Exception as error:  # whatever the model's own code raises
            return f"the probe failed with {one_line(error)}"
        return None if gap <= self._tolerance else f"the probe's log-probabilities differ by {gap:.2g}"

    def _gap_of(self, engine: Engine) -> float:
        gaps = []
        for batch in _BATCHES:
            queries = [
                Query(self._prompt, self._replies[branch][:depth], Decoding(), _WIDTH) for branch, depth in batch
            ]
            for (branch, depth), rollout in zip(batch, engine.run(queries), strict=True):
                gaps.append(_gap(rollout.lists[0], self._reference[branch][depth]))
        if engine.steps_at_once > 1:
            queries = [Query(self._prompt, (), Decoding(), _WIDTH, seed, _STEPS) for seed in range(2)]
            for rollout in engine.run(queries):
                gaps += map(_gap, rollout.lists, self._log_probs(rollout.tokens))
        return float(np.max(gaps))

    def _log_probs(self, reply: tuple[int, ...]) -> Any:
        return torch.from_numpy(self._plain.logits_along(self._prompt, reply)).log_softmax(-1).numpy()


def _gap(listed: Distribution, expected: Floats) -> float:
    """How far off the listed tokens' log-probabilities are, or by how much a likelier token is left out."""
    return float(
        np.abs(np.append(expected[listed.tokens] - listed.log_probs, expected.max() - listed.log_probs[0])).max()
    )

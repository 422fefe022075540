"""An engine for models that rescale their rotary embedding beyond some length, which invalidates the KV cache."""

import logging
from collections.abc import Sequence

from oracle.targets.engine.base import Engine, Query, Rollout, Tokens

log = logging.getLogger(__name__)


class SplitEngine(Engine):
    """Inputs of at most `limit` tokens go to `fast`, and longer ones to `plain`."""

    def __init__(self, fast: Engine, plain: Engine, limit: int) -> None:
        self._fast, self._plain, self._limit = fast, plain, limit
        self.batch_rows, self.capacity = fast.batch_rows, fast.capacity
        self.steps_at_once = fast.steps_at_once
        self._has_warned = False

    def run(self, queries: Sequence[Query]) -> list[Rollout]:
        long = [query for query in queries if self._is_long(query)]
        if long and not self._has_warned:
            self._has_warned = True
            log.warning("past %d tokens this model needs the plain forward pass, which is much slower", self._limit)
        short_answers = iter(
            self._fast.run([self._within_limit(query) for query in queries if not self._is_long(query)])
        )
        long_answers = iter(self._plain.run(long))
        self.batch_rows, self.recomputed = self._fast.batch_rows, self._fast.recomputed
        return [next(long_answers if self._is_long(query) else short_answers) for query in queries]

    def release(self, prompt: Tokens) -> None:
        self._fast.release(prompt)

    def close(self) -> None:
        self._fast.close()
        self._plain.close()

    def _within_limit(self, query: Query) -> Query:
        return query._replace(steps=min(query.steps, self._limit + 1 - len(query.prompt) - len(query.prefix)))

    def _is_long(self, query: Query) -> bool:
        return len(query.prompt) + len(query.prefix) > self._limit

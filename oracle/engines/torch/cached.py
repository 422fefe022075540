"""The fallback for any architecture: transformers' own cache, kept for each prompt and reply prefix.

A recurrent state cannot be wound back, so a branch starts from a copy of the state of its nearest kept ancestor.
"""

import inspect
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from oracle.decoding.distribution import Distribution
from oracle.engines.base import Engine, Query, Tokens
from oracle.engines.torch.devices import free_memory, is_out_of_memory, shape_free_attention
from oracle.engines.torch.logits import distributions
from oracle.engines.torch.states import Node, Snapshot, State, StateStore, join
from oracle.engines.torch.survey import Misfit

log = logging.getLogger(__name__)

_TOKENS_A_PASS = 4096
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class CachedEngine(Engine):
    def __init__(self, model: Any, kv_bytes: int, batch_rows: int, leaps: bool = True) -> None:
        """`leaps`: the model can go on from its cache by several tokens at once. Some can only take one."""
        self.batch_rows = batch_rows
        self._model = model
        self._leaps = leaps
        self._store = StateStore(kv_bytes)
        self._bytes_a_pass = kv_bytes // 4
        self._arguments = inspect.signature(model.forward).parameters
        if not (names := [name for name in _CACHE_ARGUMENTS if name in self._arguments]):
            raise Misfit("it takes no cache")
        self._cache_argument = names[0]

    def run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        while True:
            try:
                return self._run(queries)
            except (RuntimeError, MemoryError) as error:
                if self.batch_rows == 1 or not is_out_of_memory(error):
                    raise
                self._store = StateStore(self._store.limit // 2)
                self.batch_rows //= 2
                log.warning("out of memory; going on with batches of %d rows", self.batch_rows)

    def release(self, prompt: Tokens) -> None:
        self._store.release(prompt)

    def close(self) -> None:
        self._model, self._store = None, StateStore(0)
        free_memory()

    @torch.inference_mode()
    def _run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        nodes = [(query.prompt, query.prefix) for query in queries]
        logits = {node: state.logits.clone() for node, state in self._reach(nodes)}
        return distributions(torch.stack([logits[node] for node in nodes]), queries) if nodes else []

    def _reach(self, nodes: list[Node]) -> Iterator[tuple[Node, State]]:
        """The state of each distinct node, in any order."""
        waiting: dict[Node, State | None] = {}
        for node in dict.fromkeys(nodes):
            if (state := self._store.nearest(node)) and state.length == _length(node):
                yield node, state
            else:
                waiting[node] = state
        while waiting:
            # Only rows of one length go together, so there is no padding to get wrong.
            hops: dict[tuple[int, int], dict[Node, list[Node]]] = {}
            for node, state in waiting.items():
                stop = self._next_stop(node, state)
                hops.setdefault((state.length if state else 0, _length(stop)), {}).setdefault(stop, []).append(node)
            for (start, end), stops in hops.items():
                origins = {stop: waiting[bound[0]] for stop, bound in stops.items()}
                for stop, state in self._advance(origins, start, end):
                    waiting |= dict.fromkeys(stops[stop], state)
                    if stop in stops[stop]:
                        del waiting[stop]
                        yield stop, state

    def _next_stop(self, node: Node, state: State | None) -> Node:
        prompt, prefix = node
        if state is None:
            return prompt, ()
        return node if self._leaps else (prompt, prefix[: state.length - len(prompt) + 1])

    def _advance(self, origins: dict[Node, State | None], start: int, end: int) -> Iterator[tuple[Node, State]]:
        stops = list(origins)
        row_bytes = max(state.nbytes if state else 1 for state in origins.values())
        size = max(min(self.batch_rows, _TOKENS_A_PASS // (end - start), self._bytes_a_pass // row_bytes), 1)
        for first in range(0, len(stops), size):
            batch = stops[first : first + size]
            states = [state for stop in batch if (state := origins.pop(stop))]
            snapshot = self._forward([(prompt + prefix)[start:] for prompt, prefix in batch], states, start)
            self.recomputed += len(batch) * (end - start - 1) if states else 0
            yield from zip(batch, self._store.add(batch, snapshot), strict=True)

    def _forward(self, rows: list[Tokens], states: list[State], start: int) -> Snapshot:
        tokens = torch.tensor(rows, device=self._model.device)
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device).repeat(len(rows), 1)
        offered = {
            "position_ids": positions,
            "logits_to_keep": 1,
            self._cache_argument: join(states) if states else None,
        }
        with shape_free_attention():
            output = self._model(tokens, use_cache=True, **{k: v for k, v in offered.items() if k in self._arguments})
        if (cache := next((part for part in output.values() if isinstance(part, transformers.Cache)), None)) is None:
            raise Misfit("it returns no cache")
        return Snapshot(cache, output.logits[:, -1].clone(), start + tokens.shape[1])


def _length(node: Node) -> int:
    return len(node[0]) + len(node[1])

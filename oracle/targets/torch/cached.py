"""The fallback for any architecture: it keeps transformers' own cache for each prompt and reply prefix.

A recurrent state cannot be rewound, so a branch starts from a copy of the state of its nearest cached ancestor.
"""

import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from oracle.targets.engine.base import Engine, Query, Rollout, Tokens
from oracle.targets.torch.cores import core_sharing
from oracle.targets.torch.devices import is_out_of_memory, shape_free_attention
from oracle.targets.torch.layer_shapes import UnsupportedModel
from oracle.targets.torch.sampler import one_step
from oracle.targets.torch.states import Node, Snapshot, State, StateStore, join

log = logging.getLogger(__name__)

# These families are tested with left-padded batches. Others may infer a token's position from the cache's width.
PADDED_FAMILIES = {
    *("lfm2", "lfm2_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("granitemoehybrid", "falcon_h1", "mamba2"),
}
_MOST_PADDING = 2
_TOKENS_PER_PASS = 4096
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class _Hop:
    """The tokens to compute between a cached state (or the start of the prompt) and the node `stop`."""

    origin: State | None
    stop: Node

    @property
    def start(self) -> int:
        return self.origin.length if self.origin else 0

    @property
    def width(self) -> int:
        return self.origin.width if self.origin else 0

    @property
    def size(self) -> int:
        return _length(self.stop) - self.start


class CachedEngine(Engine):
    def __init__(self, model: Any, kv_bytes: int, batch_rows: int, careful: bool = False) -> None:
        """`careful` runs the model as `generate` does for one prompt: with no padding, and one token at a time."""
        self.batch_rows = batch_rows
        self._model = model
        self._careful = careful
        self._pads = not careful and model.config.get_text_config().model_type in PADDED_FAMILIES
        self._store = StateStore(kv_bytes)
        self._bytes_per_pass = kv_bytes // 4
        self._arguments = inspect.signature(model.forward).parameters
        if not (names := [name for name in _CACHE_ARGUMENTS if name in self._arguments]):
            raise UnsupportedModel("its forward pass accepts no cache")
        self._cache_argument = names[0]

    def run(self, queries: Sequence[Query]) -> list[Rollout]:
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

    @torch.inference_mode()
    def _run(self, queries: Sequence[Query]) -> list[Rollout]:
        nodes = [(query.prompt, query.prefix) for query in queries]
        logits = {node: state.logits.clone() for node, state in self._reach(nodes)}
        return one_step(torch.stack([logits[node] for node in nodes]), queries) if nodes else []

    def _reach(self, nodes: list[Node]) -> Iterator[tuple[Node, State]]:
        """Yields the state of each distinct node, in any order, and computes those that are not cached."""
        waiting: dict[Node, State | None] = {}
        for node in dict.fromkeys(nodes):
            if (state := self._store.nearest(node)) and state.length == _length(node):
                yield node, state
            else:
                waiting[node] = state
        while waiting:
            bound_for: dict[Node, list[Node]] = {}
            for node, state in waiting.items():
                bound_for.setdefault(self._next_stop(node, state), []).append(node)
            for hops in self._batches([_Hop(waiting[bound[0]], stop) for stop, bound in bound_for.items()]):
                stops = [hop.stop for hop in hops]
                for stop, state in zip(stops, self._store.add(stops, self._forward(hops)), strict=True):
                    waiting |= dict.fromkeys(bound_for[stop], state)
                    if stop in bound_for[stop]:
                        del waiting[stop]
                        yield stop, state

    def _next_stop(self, node: Node, state: State | None) -> Node:
        prompt, prefix = node
        if state is None:
            return prompt, ()
        # Given several tokens at once, some recurrent layers reset their state, and the probe may not notice.
        leaps = self._pads or (not self._careful and state.snapshot.is_attention_only)
        return node if leaps else (prompt, prefix[: state.length - len(prompt) + 1])

    def _batches(self, hops: list[_Hop]) -> Iterator[list[_Hop]]:
        """Groups the hops into batches, with the widest cache first in each."""
        hops.sort(key=lambda hop: (hop.size, hop.width))
        while hops:
            batch = [first := hops.pop()]
            row_bytes = first.origin.nbytes if first.origin else 1
            size = min(self.batch_rows, _TOKENS_PER_PASS // first.size, self._bytes_per_pass // row_bytes)
            while hops and len(batch) < size and self._can_batch(first, hops[-1]):
                batch.append(hops.pop())
            yield batch

    def _can_batch(self, first: _Hop, hop: _Hop) -> bool:
        if hop.size != first.size or hop.width == first.width:
            return hop.size == first.size
        # A row's branches inherit its padding, so the padding would keep growing without this bound.
        return self._pads and hop.size == 1 and hop.origin is not None and first.width <= _MOST_PADDING * hop.start + 16

    def _forward(self, hops: list[_Hop]) -> Snapshot:
        device, size, width = self._model.device, hops[0].size, hops[0].width + hops[0].size
        tokens = torch.tensor([(hop.stop[0] + hop.stop[1])[hop.start :] for hop in hops], device=device)
        lengths = [hop.start + size for hop in hops]
        ends = torch.tensor(lengths, device=device)[:, None]
        offered = {"position_ids": ends + torch.arange(-size, 0, device=device), "logits_to_keep": 1}
        options = {name: value for name, value in offered.items() if name in self._arguments}
        if states := [hop.origin for hop in hops if hop.origin]:
            options[self._cache_argument] = join(states)
            self.recomputed += len(hops) * (size - 1)
        if min(lengths) < width:
            options["attention_mask"] = (torch.arange(width, device=device) >= width - ends).long()
        core_sharing.adapt()
        with shape_free_attention():
            output = self._model(tokens, use_cache=True, **options)
        if (cache := next((part for part in output.values() if isinstance(part, transformers.Cache)), None)) is None:
            raise UnsupportedModel("its forward pass returns no cache")
        return Snapshot(cache, output.logits[:, -1].clone(), lengths, width)


def _length(node: Node) -> int:
    return len(node[0]) + len(node[1])

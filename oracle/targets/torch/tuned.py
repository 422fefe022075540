"""The tuned path. Each tree node has one KV slot, and one forward pass batches rows of many cases and depths."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from oracle.targets.engine.base import Engine, Query, Tokens
from oracle.targets.engine.distribution import Distribution
from oracle.targets.torch.attention import IMPLEMENTATION, TreePass
from oracle.targets.torch.cores import core_sharing
from oracle.targets.torch.devices import is_out_of_memory, shape_free_attention
from oracle.targets.torch.lanes import Lanes, deal
from oracle.targets.torch.layer_shapes import attention_of, trace_layers
from oracle.targets.torch.logits import distributions
from oracle.targets.torch.passes import Forward, own_forward
from oracle.targets.torch.slots import Segment, SlotIndex

log = logging.getLogger(__name__)


class TreeEngine(Engine):
    def __init__(self, model: Any, kv_bytes: int, batch_rows: int, forward: Forward = own_forward) -> None:
        self._layers = trace_layers(model)
        shapes = {layer.owner: (2, layer.kv_heads, layer.head_size) for layer in self._layers}
        slot_bytes = sum(map(math.prod, shapes.values())) * model.dtype.itemsize
        # The cap is for tiny models, whose slot index would otherwise take more memory than their KV.
        self.capacity = min(kv_bytes // slot_bytes, 1 << 20)
        self.batch_rows = batch_rows
        self._model, self._model_forward = model, forward
        self._slots = SlotIndex(self.capacity)
        self._lanes = Lanes()
        self._pools = {
            owner: torch.empty((self.capacity, *shape), dtype=model.dtype, device=model.device)
            for owner, shape in shapes.items()
        }

    def run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        answers: list[list[Distribution]] = []
        while len(answers) < len(queries):
            try:
                for finished in self._run_what_fits(queries[len(answers) :]):
                    answers += finished
            except BaseException as error:
                self._slots.clear()  # some slots were allocated but never written
                if self.batch_rows == 1 or not is_out_of_memory(error):
                    raise
                self.batch_rows //= 2
                log.warning("out of memory; going on with batches of %d rows", self.batch_rows)
        return answers

    def release(self, prompt: Tokens) -> None:
        self._slots.release(prompt)

    def close(self) -> None:
        self._model, self._pools, self._lanes = None, {}, Lanes()

    def _run_what_fits(self, queries: Sequence[Query]) -> Iterator[list[list[Distribution]]]:
        self._slots.start_batch()
        claimed = []
        for query in queries:
            if (segment := self._slots.claim(query.prompt, query.prefix)) is None:
                break
            self.recomputed += max(min(len(segment.tokens), len(query.prefix)) - 1, 0)
            claimed.append((segment, query))
        if not claimed:
            raise ValueError(f"the prompt and reply need more than the {self.capacity} tokens that kv_cache_mb holds")
        for parts in _passes(claimed, self.batch_rows):
            yield self._answer(parts)

    def _answer(self, parts: list[tuple[Segment, Query | None]]) -> list[list[Distribution]]:
        def answer(share: slice) -> list[list[Distribution]]:
            return distributions(self._forward(parts[share]), [query for _, query in parts[share] if query])

        lanes = torch.get_num_threads() if self._pools[0].is_cpu else 1
        core_sharing.adapt()
        with attention_of(self._model, IMPLEMENTATION), shape_free_attention():
            return list(chain(*self._lanes.map(answer, deal([segment for segment, _ in parts], lanes))))

    @torch.inference_mode()
    def _forward(self, parts: list[tuple[Segment, Query | None]]) -> torch.Tensor:
        """Returns the logits at the last token of each part that has a query."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted = []
        for segment, query in parts:
            tokens += segment.tokens
            positions += range(segment.start, len(segment.path))
            if query:
                wanted.append(len(tokens) - 1)
        token_ids, places, rows = (
            torch.tensor(column, device=self._pools[0].device) for column in (tokens, positions, wanted or [0])
        )
        tree_pass = TreePass(self._layers, self._pools, [segment for segment, _ in parts])
        return self._model_forward(self._model, token_ids, places, rows, tree_pass)[: len(wanted)]


def _passes(claimed: list[tuple[Segment, Query]], limit: int) -> Iterator[list[tuple[Segment, Query | None]]]:
    """Splits the rows into even passes of at most `limit`, in order, as a segment may read an earlier one's slots."""
    total = sum(len(segment.tokens) for segment, _ in claimed)
    size = room = -(-total // -(-total // limit))
    parts: list[tuple[Segment, Query | None]] = []
    for segment, query in claimed:
        while len(segment.tokens) > room:
            if room:
                head = Segment(segment.path[: segment.start + room], segment.tokens[:room], segment.prompt_length)
                parts.append((head, None))
                segment = Segment(segment.path, segment.tokens[room:], segment.prompt_length)
            yield parts
            parts, room = [], size
        parts.append((segment, query))
        room -= len(segment.tokens)
    yield parts

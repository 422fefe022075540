"""The tuned path. Each tree node has one KV slot, and one forward pass batches rows of many cases and depths."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.base import Engine, Query, Rollout, Tokens
from oracle.targets.torch import prefill
from oracle.targets.torch.attention.base import IMPLEMENTATION, KvCache, TreePass
from oracle.targets.torch.attention.kernels import Kernel, plain_kernel
from oracle.targets.torch.attention.tile_groups import Limits
from oracle.targets.torch.attention.tiled import TiledPass
from oracle.targets.torch.cores import core_sharing
from oracle.targets.torch.decoding import Batch
from oracle.targets.torch.devices import is_out_of_memory
from oracle.targets.torch.graphs import Capture, Graphs
from oracle.targets.torch.lanes import Lanes, deal
from oracle.targets.torch.layer_shapes import attention_of, trace_layers
from oracle.targets.torch.passes import Forward, own_forward
from oracle.targets.torch.sampler import Sampled
from oracle.targets.torch.slots import Claim, SlotIndex

log = logging.getLogger(__name__)


class Tuning(NamedTuple):
    """How the engine runs a model. The defaults need the least of the model and the device."""

    forward: Forward = own_forward
    kernel: Kernel = plain_kernel
    capture: Callable[[torch.device], Capture] | None = None
    """Makes what records the decoding steps as graphs."""
    steps: int = 16
    """How many tokens the loop generates before they are read and the batch is refilled."""
    uses_lanes: bool = False
    decoding_pass: type[TreePass] = TiledPass
    """A prefill always uses tiles, since many rows read each of its keys."""


class TreeEngine(Engine):
    def __init__(self, model: Any, tuning: Tuning, kv_bytes: int, batch_rows: int) -> None:
        layers = trace_layers(model)
        shapes = {layer.owner: (2, layer.kv_heads, layer.head_size) for layer in layers}
        slot_bytes = [math.prod(shape) * model.dtype.itemsize for shape in shapes.values()]
        # The cap is for tiny models, whose slot index would otherwise take more memory than their KV.
        self.capacity = min(kv_bytes // sum(slot_bytes), 1 << 20)
        self.batch_rows, self.steps_at_once, self.tuning = batch_rows, tuning.steps, tuning
        self._model, self._slots, self._lanes = model, SlotIndex(self.capacity), Lanes()
        pools = {
            owner: torch.empty((self.capacity, *shape), dtype=model.dtype, device=model.device)
            for owner, shape in shapes.items()
        }
        is_eager_cpu = model.device.type == "cpu" and not tuning.capture
        limits = (Limits.on_a_cpu if is_eager_cpu else Limits.on_an_accelerator)(max(slot_bytes))
        self._cache = KvCache(layers, pools, limits, tuning.kernel, tuning.decoding_pass)
        self._step = self._new_step()

    def run(self, queries: Sequence[Query]) -> list[Rollout]:
        found: dict[int, Rollout] = {}
        # A row that wants one token would otherwise sit idle through all the steps of the others.
        are_single = np.minimum([query.steps for query in queries], self.steps_at_once) == 1
        for is_single in (True, False):
            waiting = np.flatnonzero(are_single == is_single).tolist()
            while waiting:
                batch = waiting[: prefill.even_size(len(waiting), self.batch_rows)]
                rollouts = self._run_or_shrink([queries[index] for index in batch])
                found.update(zip(batch, rollouts, strict=False))
                del waiting[: len(rollouts)]
        return [found[index] for index in range(len(queries))]

    def release(self, prompt: Tokens) -> None:
        self._slots.release(prompt)

    def close(self) -> None:
        self._model, self._step, self._lanes = None, self._logits, Lanes()
        self._cache.pools.clear()

    def _run_or_shrink(self, queries: list[Query]) -> list[Rollout]:
        """Runs the first queries that fit the KV cache together, or none if the device runs out of memory."""
        try:
            if not (claims := self._slots.claim(queries, self.steps_at_once)):
                raise ValueError(
                    f"the prompt and reply need more than the {self.capacity} tokens that kv_cache_mb holds"
                )
            with attention_of(self._model, IMPLEMENTATION):
                self._prefill([claim for claim in claims if claim.missing])
                tokens, log_probs, lists = zip(*self._decode(claims), strict=True)
            return list(map(Rollout, tokens, log_probs, lists, self._slots.keep(claims, tokens)))
        except BaseException as error:
            self._slots.clear()  # some slots were allocated but never written
            if self.batch_rows == 1 or not is_out_of_memory(error):
                raise
            self.batch_rows //= 2
            self._step = self._new_step()
            log.warning("out of memory; going on with batches of %d rows", self.batch_rows)
            return []

    def _prefill(self, claims: list[Claim]) -> None:
        @torch.inference_mode()
        def compute(segments: Sequence[prefill.Segment]) -> None:
            self._logits(*prefill.inputs_of(self._cache, segments), is_prefill=True)

        self.recomputed += sum(max(min(claim.missing, len(claim.query.prefix) - 1), 0) for claim in claims)
        for segments in prefill.passes(list(map(prefill.Segment.of, claims)), self.batch_rows):
            shares = [segments[share] for share in self._deal([len(segment.tokens) for segment in segments])]
            self._lanes.map(compute, shares if len(shares) == 1 or prefill.are_independent(shares) else [segments])

    def _decode(self, claims: list[Claim]) -> list[Sampled]:
        @torch.inference_mode()
        def decode(share: list[Claim]) -> list[Sampled]:
            return Batch(self._cache, share).decode(self._step)

        # The oldest replies come first and cost the most, so the lanes take turns.
        lanes = len(self._deal([1] * len(claims)))
        sampled = self._lanes.map(decode, [claims[lane::lanes] for lane in range(lanes)])
        return [sampled[row % lanes][row // lanes] for row in range(len(claims))]

    def _deal(self, rows: list[int]) -> list[slice]:
        core_sharing.adapt()
        return deal(rows, torch.get_num_threads() if self.tuning.uses_lanes else 1)

    def _new_step(self) -> Callable[..., Tensor]:
        if not self.tuning.capture:
            return self._logits
        return Graphs(
            self._logits, self.tuning.capture(self._cache.device), self._cache.limits.rounded(self.batch_rows)
        )

    def _logits(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, *layout: Tensor, is_prefill: bool = False
    ) -> Tensor:
        kind = TiledPass if is_prefill else self._cache.decoding_pass
        tree_pass = kind(self._cache, positions, slots, layout, is_prefill)
        return self.tuning.forward(self._model, tokens, positions, tree_pass)

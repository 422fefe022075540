"""Stores transformers' caches by the tokens that they cover, and joins their rows into a new batch."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from oracle.targets.engine.base import Tokens
from oracle.targets.torch.layer_shapes import UnsupportedModel

Node = tuple[Tokens, Tokens]
"""A prompt and a reply prefix."""


class Snapshot:
    """The cache and last logits of all rows of one forward pass. It is never modified."""

    def __init__(self, cache: Any, logits: Tensor, lengths: list[int], width: int) -> None:
        """A row that is shorter than `width` has padding on its left."""
        self.cache, self.logits, self.lengths, self.width = cache, logits, lengths, width
        self.tensors = list(_batched_tensors(cache))
        if any(len(tensor) != len(logits) for tensor in self.tensors):
            raise UnsupportedModel("its cache does not have one row for each sequence")
        self.nbytes = sum(tensor.untyped_storage().nbytes() for tensor in (logits, *self.tensors))

    @property
    def is_attention_only(self) -> bool:
        kinds = set(map(type, getattr(self.cache, "layers", [None])))
        return kinds <= {transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer}


@dataclass(frozen=True)
class State:
    snapshot: Snapshot
    row: int

    @property
    def length(self) -> int:
        return self.snapshot.lengths[self.row]

    @property
    def width(self) -> int:
        return self.snapshot.width

    @property
    def logits(self) -> Tensor:
        return self.snapshot.logits[self.row]

    @property
    def nbytes(self) -> int:
        return self.snapshot.nbytes // len(self.snapshot.logits)


def join(states: Sequence[State]) -> Any:
    """Returns a new cache with one row for each of `states`. The first state must be the widest."""
    columns = zip(*(state.snapshot.tensors for state in states), strict=True)
    joined = {id(column[0]): _stack(column, states) for column in columns}
    # deepcopy treats the objects in its memo as already copied, so it puts the joined tensors in their place.
    return copy.deepcopy(states[0].snapshot.cache, joined)


def _stack(tensors: Sequence[Tensor], states: Sequence[State]) -> Tensor:
    rows = [tensor[state.row] for tensor, state in zip(tensors, states, strict=True)]
    if all(row.shape == rows[0].shape for row in rows):
        return torch.stack(rows)
    # Only keys and values differ in shape. Their second-to-last dimension is the position.
    padded = rows[0].new_zeros((len(rows), *rows[0].shape))
    for place, row in zip(padded, rows, strict=True):
        place[..., -row.shape[-2] :, :] = row
    return padded


def _batched_tensors(holder: Any) -> Iterator[Tensor]:
    """Yields a cache's tensors that have a batch dimension. Counters and window sizes have at most one dimension."""
    if isinstance(holder, Tensor):
        if holder.ndim > 1:
            yield holder
    elif isinstance(holder, list | tuple | dict):
        for part in holder.values() if isinstance(holder, dict) else holder:
            yield from _batched_tensors(part)
    elif hasattr(holder, "__dict__") and not isinstance(holder, type | transformers.PreTrainedConfig):
        yield from _batched_tensors(vars(holder))


class StateStore:
    """An LRU cache of snapshots that holds at most `limit` bytes, but always keeps the newest snapshot."""

    def __init__(self, limit: int) -> None:
        self.limit, self.nbytes = limit, 0
        self._states: dict[Tokens, dict[Tokens, State]] = {}
        self._nodes_of: OrderedDict[Snapshot, set[Node]] = OrderedDict()

    def nearest(self, node: Node) -> State | None:
        """Returns the state of the node or of its deepest cached ancestor, or None."""
        prompt, prefix = node
        known = self._states.get(prompt, {})
        found = next(filter(None, (known.get(prefix[:end]) for end in range(len(prefix), -1, -1))), None)
        # Mark the prompt's state as used too, since any later reply may start from it.
        for state in filter(None, (found, known.get(()))):
            self._nodes_of.move_to_end(state.snapshot)
        return found

    def add(self, nodes: Sequence[Node], snapshot: Snapshot) -> list[State]:
        states = [State(snapshot, row) for row in range(len(nodes))]
        for (prompt, prefix), state in zip(nodes, states, strict=True):
            self._forget((prompt, prefix))
            self._states.setdefault(prompt, {})[prefix] = state
        self._nodes_of[snapshot] = set(nodes)
        self.nbytes += snapshot.nbytes
        while self.nbytes > self.limit and len(self._nodes_of) > 1:
            for node in list(next(iter(self._nodes_of.values()))):
                self._forget(node)
        return states

    def release(self, prompt: Tokens) -> None:
        for prefix in list(self._states.get(prompt, ())):
            self._forget((prompt, prefix))

    def _forget(self, node: Node) -> None:
        prompt, prefix = node
        if not (state := self._states.get(prompt, {}).pop(prefix, None)):
            return
        if not self._states[prompt]:
            del self._states[prompt]
        self._nodes_of[state.snapshot].remove(node)
        if not self._nodes_of[state.snapshot]:
            del self._nodes_of[state.snapshot]
            self.nbytes -= state.snapshot.nbytes

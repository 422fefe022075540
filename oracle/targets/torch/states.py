"""Keeps transformers' caches by the tokens that they have seen, and joins rows of them into a new batch."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from oracle.targets.engine.base import Tokens
from oracle.targets.torch.layer_shapes import Misfit

Node = tuple[Tokens, Tokens]
"""A prompt and a reply prefix."""


class Snapshot:
    """What one forward pass left behind, for all its rows. It is never written to again."""

    def __init__(self, cache: Any, logits: Tensor, lengths: list[int], width: int) -> None:
        """A row that is shorter than `width` has padding on its left."""
        self.cache, self.logits, self.lengths, self.width = cache, logits, lengths, width
        self.tensors = list(_batched_tensors(cache))
        if any(len(tensor) != len(logits) for tensor in self.tensors):
            raise Misfit("its cache is not laid out by rows")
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
    """A cache of its own, with a row for each of `states`. The first must be the widest."""
    columns = zip(*(state.snapshot.tensors for state in states), strict=True)
    joined = {id(column[0]): _stack(column, states) for column in columns}
    # deepcopy takes what is in its memo as already copied.
    return copy.deepcopy(states[0].snapshot.cache, joined)


def _stack(tensors: Sequence[Tensor], states: Sequence[State]) -> Tensor:
    rows = [tensor[state.row] for tensor, state in zip(tensors, states, strict=True)]
    if all(row.shape == rows[0].shape for row in rows):
        return torch.stack(rows)
    # Keys and values, whose last dimension but one is the position.
    padded = rows[0].new_zeros((len(rows), *rows[0].shape))
    for place, row in zip(padded, rows, strict=True):
        place[..., -row.shape[-2] :, :] = row
    return padded


def _batched_tensors(holder: Any) -> Iterator[Tensor]:
    """Counters and window sizes are tensors too, but have no dimensions to speak of."""
    if isinstance(holder, Tensor):
        if holder.ndim > 1:
            yield holder
    elif isinstance(holder, list | tuple | dict):
        for part in holder.values() if isinstance(holder, dict) else holder:
            yield from _batched_tensors(part)
    elif hasattr(holder, "__dict__") and not isinstance(holder, type | transformers.PreTrainedConfig):
        yield from _batched_tensors(vars(holder))


class StateStore:
    """Holds at most `limit` bytes, or one snapshot. The least recently used go first."""

    def __init__(self, limit: int) -> None:
        self.limit, self.nbytes = limit, 0
        self._states: dict[Tokens, dict[Tokens, State]] = {}
        self._nodes_of: OrderedDict[Snapshot, set[Node]] = OrderedDict()

    def nearest(self, node: Node) -> State | None:
        """The state of the node, or else of its deepest ancestor that is kept."""
        prompt, prefix = node
        known = self._states.get(prompt, {})
        found = next(filter(None, (known.get(prefix[:end]) for end in range(len(prefix), -1, -1))), None)
        # Any later reply may need the prompt's own.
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

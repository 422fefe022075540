"""Which KV slot holds which token: a trie over every prompt and reply prefix, with no tensors in it."""

from dataclasses import dataclass
from operator import invert

import numpy as np

from oracle.engines.base import Tokens

_ROOT = -1
_RELEASED_PROMPTS_KEPT = 8
_SLOTS_KEPT = 6144
"""While no more are in use, no released prompt goes: a campaign comes back to its prompts at every rung of a race."""


@dataclass(slots=True)
class Segment:
    """The last `len(tokens)` slots of `path` need computing. The first `prompt_length` are the prompt's."""

    path: list[int]
    tokens: Tokens
    prompt_length: int

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)


class SlotIndex:
    """Hands out slots, shares them between sequences that start alike, and evicts the least recently used.

    Using a slot uses its ancestors too, and among equals the deepest goes first, so no slot outlives its parent.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._slot_of: dict[tuple[int, int], int] = {}
        self._key_of: dict[int, tuple[int, int]] = {}
        # A stack, so that the memory that was ever touched stays as small as it can.
        self._free = list(range(self.capacity - 1, -1, -1))
        self._last_used = np.full(self.capacity, -1)
        self._depth = np.zeros(self.capacity, dtype=np.int64)
        self._reply_to = np.full(self.capacity, _ROOT)
        self._children = np.zeros(self.capacity + 1, dtype=np.int64)  # the last counts the root's
        self._released: dict[Tokens, None] = {}
        self._batch = 0
        self._prompt_paths: dict[Tokens, list[int]] = {}
        # Most claims add one token to a claim of the batch before, whose path spares the walk down the trie.
        self._paths: dict[tuple[Tokens, Tokens], list[int]] = {}
        self._last_paths: dict[tuple[Tokens, Tokens], list[int]] = {}

    def __len__(self) -> int:
        return len(self._key_of)

    def start_batch(self) -> None:
        """Slots of earlier batches may be evicted from here on."""
        self._batch += 1
        self._prompt_paths.clear()
        self._last_paths, self._paths = self._paths, {}

    def claim(self, prompt: Tokens, prefix: Tokens) -> Segment | None:
        """Pin a sequence's slots for this batch, or return None where it does not fit beside the rest.

        The last token is always computed, because its logits are not kept.
        """
        pinned = self._prompt_paths.get(prompt, [])
        path = self._last_paths.get((prompt, prefix[:-1]), pinned).copy() or self._follow([], prompt)
        # Reply tokens have keys of their own, so releasing a reply never takes a longer prompt with it.
        reply_keys = tuple(map(invert, prefix))
        if len(path) >= len(prompt):
            self._follow(path, reply_keys[len(path) - len(prompt) :])
        self._last_used[path[len(pinned) :]] = self._batch

        length = len(prompt) + len(prefix)
        known = len(path)
        if not self._make_room(length - known):
            return None
        for key in _tail(prompt, reply_keys, known):
            self._add(path, key, reply_to=path[len(prompt) - 1] if key < 0 else _ROOT)
        if not pinned:
            self._prompt_paths[prompt] = path[: len(prompt)]
        self._paths[prompt, prefix] = path
        return Segment(path, _tail(prompt, prefix, min(known, length - 1)), len(prompt))

    def release(self, prompt: Tokens) -> None:
        """Free the replies to a prompt. Its own slots stay a little longer, for others that start alike."""
        path = self._follow([], prompt)
        if len(path) == len(prompt):
            self._drop(np.flatnonzero(self._reply_to == path[-1]).tolist())
        self._released[prompt] = self._released.pop(prompt, None)
        while len(self._released) > _RELEASED_PROMPTS_KEPT and len(self) > _SLOTS_KEPT:
            del self._released[oldest := next(iter(self._released))]
            path = self._follow([], oldest)
            while path and not self._children[path[-1]]:
                self._drop([path.pop()])

    def _follow(self, path: list[int], keys: Tokens) -> list[int]:
        slot = path[-1] if path else _ROOT
        for key in keys:
            slot = self._slot_of.get((slot, key), _ROOT)
            if slot == _ROOT:
                break
            path.append(slot)
        return path

    def _add(self, path: list[int], key: int, reply_to: int) -> None:
        slot = self._free.pop()
        self._key_of[slot] = edge = (path[-1] if path else _ROOT, key)
        self._slot_of[edge] = slot
        self._children[edge[0]] += 1
        self._last_used[slot], self._depth[slot], self._reply_to[slot] = self._batch, len(path), reply_to
        path.append(slot)

    def _make_room(self, needed: int) -> bool:
        if needed > len(self._free):
            idle = np.flatnonzero((self._last_used >= 0) & (self._last_used < self._batch))
            if needed > len(self._free) + len(idle):
                return False
            # The last batch's slots are likely to be claimed in a moment, so they go only as they must.
            stale = np.count_nonzero(self._last_used[idle] < self._batch - 1)
            count = max(needed - len(self._free), min(int(stale), self.capacity // 8))
            self._drop(idle[np.lexsort((-self._depth[idle], self._last_used[idle]))[:count]].tolist())
        return True

    def _drop(self, slots: list[int]) -> None:
        for slot in slots:
            edge = self._key_of.pop(slot)
            del self._slot_of[edge]
            self._children[edge[0]] -= 1
        self._last_used[slots] = -1
        self._reply_to[slots] = _ROOT
        self._free += slots
        self._last_paths, self._paths = {}, {}


def _tail(first: Tokens, second: Tokens, start: int) -> Tokens:
    return first[start:] + second[max(start - len(first), 0) :]

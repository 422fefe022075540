"""The prefix index of the KV cache: a trie that maps each prompt and reply prefix to a slot. It holds no tensors."""

from dataclasses import dataclass
from operator import invert

import numpy as np

from oracle.targets.engine.base import Tokens
from oracle.targets.engine.distribution import Ints

_ROOT = -1
_NO_SLOTS: Ints = np.empty(0, dtype=np.int64)
_RELEASED_PROMPTS_KEPT = 8
_SLOTS_KEPT = 6144
"""Released prompts stay cached until more slots than this are in use, as a race returns to its prompts at each rung."""


@dataclass(slots=True)
class Segment:
    """A sequence's slots. The first `prompt_length` hold its prompt, and the last `len(tokens)` must be computed."""

    path: Ints
    """The slot of each token. It is an array because every step handles all of it. It is shared, so never modify it."""
    tokens: Tokens
    prompt_length: int

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)

    @property
    def written(self) -> Ints:
        return self.path[self.start :]


class SlotIndex:
    """Allocates slots, shares them between sequences with a common prefix, and evicts the least recently used.

    Using a slot also uses its ancestors, and on a tie the deepest is evicted first, so no slot outlives its parent.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._slot_of: dict[tuple[int, int], int] = {}
        self._key_of: dict[int, tuple[int, int]] = {}
        # The free list is a stack, so that as little memory as possible is ever touched.
        self._free = list(range(self.capacity - 1, -1, -1))
        self._last_used = np.full(self.capacity, -1)
        self._depth = np.zeros(self.capacity, dtype=np.int64)
        self._reply_to = np.full(self.capacity, _ROOT)
        self._children = np.zeros(self.capacity + 1, dtype=np.int64)  # the last entry is for the root
        self._released: dict[Tokens, None] = {}
        self._batch = 0
        self._prompt_paths: dict[Tokens, Ints] = {}
        # Most claims extend a claim of the previous batch by one token. Its cached path saves a walk down the trie.
        self._paths: dict[tuple[Tokens, Tokens], Ints] = {}
        self._last_paths: dict[tuple[Tokens, Tokens], Ints] = {}

    def __len__(self) -> int:
        return len(self._key_of)

    def start_batch(self) -> None:
        """Makes the slots of earlier batches evictable."""
        self._batch += 1
        self._prompt_paths.clear()
        self._last_paths, self._paths = self._paths, {}

    def claim(self, prompt: Tokens, prefix: Tokens) -> Segment | None:
        """Pins a sequence's slots for this batch. Returns None if it does not fit beside those already pinned.

        The last token is always computed, because its logits are not cached.
        """
        pinned = self._prompt_paths.get(prompt, _NO_SLOTS)
        path = self._last_paths.get((prompt, prefix[:-1]), pinned)
        path = self._follow(path, _keys(prompt, prefix, len(path)))
        self._last_used[path[len(pinned) :]] = self._batch

        length, known = len(prompt) + len(prefix), len(path)
        if not self._make_room(length - known):
            return None
        path = self._extend(path, _keys(prompt, prefix, known), len(prompt))
        if not len(pinned):
            self._prompt_paths[prompt] = path[: len(prompt)]
        self._paths[prompt, prefix] = path
        start = min(known, length - 1)
        return Segment(path, prompt[start:] + prefix[max(start - len(prompt), 0) :], len(prompt))

    def release(self, prompt: Tokens) -> None:
        """Frees the slots of a prompt's replies. The prompt stays cached a while, since others may share its prefix."""
        if len(path := self._follow(_NO_SLOTS, prompt)) == len(prompt):
            self._drop(np.flatnonzero(self._reply_to == path[-1]).tolist())
        self._released[prompt] = self._released.pop(prompt, None)
        while len(self._released) > _RELEASED_PROMPTS_KEPT and len(self) > _SLOTS_KEPT:
            del self._released[oldest := next(iter(self._released))]
            slots = self._follow(_NO_SLOTS, oldest).tolist()
            while slots and not self._children[slots[-1]]:
                self._drop([slots.pop()])

    def _follow(self, path: Ints, keys: Tokens) -> Ints:
        slot, found = path.item(-1) if len(path) else _ROOT, []
        for key in keys:
            if (slot := self._slot_of.get((slot, key), _ROOT)) == _ROOT:
                break
            found.append(slot)
        return np.concatenate([path, found]) if found else path

    def _extend(self, path: Ints, keys: Tokens, prompt_length: int) -> Ints:
        parent, longer = path.item(-1) if len(path) else _ROOT, np.empty(len(path) + len(keys), dtype=np.int64)
        longer[: len(path)] = path
        for depth, key in enumerate(keys, len(path)):
            slot = longer[depth] = self._free.pop()
            self._key_of[slot], self._slot_of[parent, key] = (parent, key), slot
            self._children[parent] += 1
            self._last_used[slot], self._depth[slot] = self._batch, depth
            self._reply_to[slot] = longer[prompt_length - 1] if key < 0 else _ROOT
            parent = slot
        return longer

    def _make_room(self, needed: int) -> bool:
        if needed > len(self._free):
            idle = np.flatnonzero((self._last_used >= 0) & (self._last_used < self._batch))
            if needed > len(self._free) + len(idle):
                return False
            # The previous batch's slots will probably be claimed again soon, so evict them only if necessary.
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


def _keys(prompt: Tokens, prefix: Tokens, start: int) -> Tokens:
    """Returns the trie keys from `start` on. Reply tokens are inverted, so a reply never shares a prompt's slots."""
    return prompt[start:] + tuple(map(invert, prefix[max(start - len(prompt), 0) :]))

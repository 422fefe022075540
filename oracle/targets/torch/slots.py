"""The prefix index of the KV cache: a trie that maps each prompt and reply prefix to a slot. It holds no tensors."""

from array import array
from collections.abc import Iterable, Sequence
from operator import invert
from typing import NamedTuple, TypeAlias

import numpy as np

from oracle.targets.engine.base import Query, Tokens
from oracle.targets.engine.distribution import Ints

Slots: TypeAlias = "array[int]"
"""Every row slices and joins these at each refill, which costs far less with `array` than with numpy."""
_Name = tuple[int, Tokens, bool]
"""Names a path by the edge of its prompt, its tokens, and whether it is in the trie."""

_ROOT = -1
_NO_PROMPT = np.iinfo(np.int64).min
_KEY_BITS = 32
_RELEASED_PROMPTS_KEPT = 8
_SLOTS_KEPT = 6144
"""Released prompts stay cached until more slots than this are in use, as a race returns to its prompts at each rung."""


def joined(parts: Iterable[Slots]) -> Ints:
    return np.frombuffer(bytearray().join(parts), dtype=np.int64)


class PromptSlots(NamedTuple):
    """A prompt without its last token, which each rollout computes for its logits."""

    path: Slots
    end: int
    """The last slot of the path."""
    edge: int
    """The edge from there to the last token. It names the prompt."""


class Claim(NamedTuple):
    query: Query
    prompt: PromptSlots
    path: Slots
    """The slots from the prompt's last token on. The last `steps` are reserved, and no other rollout reads them."""
    steps: int
    missing: int
    """How many tokens before the reserved slots have new ones, which must be computed first."""


class _Run(NamedTuple):
    """Slots in a row that are new to the index."""

    slots: Slots
    parent: int
    depth: int
    reply_to: int


class SlotIndex:
    """Allocates slots, shares them between sequences with a common prefix, and evicts the least recently used.

    Using a slot also uses its ancestors, and on a tie the deepest is evicted first, so no slot outlives its parent.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._slot_of: dict[int, int] = {}
        """The trie, by edge. An edge is one number, made of the parent's slot and a token."""
        self._edge_of: dict[int, int] = {}
        # The free list is a stack, so that as little memory as possible is ever touched.
        self._free = array("q", np.arange(self.capacity, dtype=np.int64)[::-1].tobytes())
        self._last_used = np.full(self.capacity, -1)
        self._reply_to = np.full(self.capacity, _NO_PROMPT)
        self._parent, self._depth, self._times_freed = np.zeros((3, self.capacity), dtype=np.int64)
        self._children = np.zeros(self.capacity + 1, dtype=np.int64)  # the last entry is for the root
        self._released: dict[Tokens, None] = {}
        self._batch = self._slots_in_ends = 0
        self._in_use: list[Slots] = []
        # Most rollouts go on from where an earlier one ended. Its path saves a walk, and it need not be in the trie.
        self._ends: dict[_Name, tuple[Slots, int]] = {}
        self._older_ends = self._ends.copy()

    def __len__(self) -> int:
        return self.capacity - len(self._free)

    def claim(self, queries: Sequence[Query], most_steps: int) -> list[Claim]:
        """Starts a batch, and pins the slots of as many of the first queries as fit. `keep` ends the batch."""
        self._batch += 1
        prompts: dict[int, PromptSlots] = {}
        claims, free = [], self._free
        for query in queries:
            prefix, steps, missing = query.prefix, min(query.steps, most_steps), 0
            if (prompt := prompts.get(id(query.prompt))) is None:
                if not (found := self._prompt_path(query.prompt[:-1], len(prefix) + steps)):
                    break
                path, missing = found
                end = path[-1] if path else _ROOT
                prompt = prompts[id(query.prompt)] = PromptSlots(path, end, _edge(end, query.prompt[-1]))
            if not (found := self._reply_path(query, prompt, steps)):
                self._drop(joined([prompt.path[len(prompt.path) - missing :]]))  # nothing will compute them
                break
            claims.append(Claim(query, prompt, found[0] + free[: -steps - 1 : -1], steps, missing + found[1]))
            del free[-steps:]
        self._mark_used()
        return claims

    def keep(self, claims: Sequence[Claim], generated: Sequence[Tokens]) -> None:
        """Keeps the reserved slots that the rollouts have filled, and frees the others."""
        if self._slots_in_ends > self.capacity:
            self._older_ends, self._ends, self._slots_in_ends = self._ends, {}, 0
        runs: list[_Run] = []
        for (query, prompt, path, _, _), tokens in zip(claims, generated, strict=True):
            start, reply = len(query.prefix), query.prefix + tokens[:-1]
            self._free += path[len(reply) + 1 :]
            del path[len(reply) + 1 :]
            if query.is_revisited:
                start = self._link(path, prompt.end, start, _reply_keys(query.prompt, reply, start))
                if not start:  # the prompt's last token outlives the replies
                    runs.append(_Run(path[:1], prompt.end, len(prompt.path), _NO_PROMPT))
                    start = 1
            parent = path[start - 1] if start else prompt.end
            runs.append(_Run(path[start:], parent, len(prompt.path) + start, prompt.edge))
            self._remember((prompt.edge, reply, query.is_revisited), path)
        self._enter(runs)
        self._mark_used()

    def release(self, prompt: Tokens) -> None:
        """Frees the slots of a prompt's replies. The prompt stays cached a while, since others may share its prefix."""
        if len(path := self._follow(_ROOT, prompt[:-1])) == len(prompt) - 1:
            self._drop(np.flatnonzero(self._reply_to == _edge(path[-1] if path else _ROOT, prompt[-1])))
        self._released[prompt] = self._released.pop(prompt, None)
        while len(self._released) > _RELEASED_PROMPTS_KEPT and len(self) > _SLOTS_KEPT:
            del self._released[oldest := next(iter(self._released))]
            slots = joined([self._follow(_ROOT, oldest)])
            # Each slot but the last has the next as a child. Those after the last one with a further child can go.
            further = self._children[slots] - (np.arange(len(slots)) < len(slots) - 1)
            self._drop(slots[np.flatnonzero(further).max(initial=-1) + 1 :])

    def _prompt_path(self, tokens: Tokens, room: int) -> tuple[Slots, int] | None:
        if path := self._recall(name := (_NO_PROMPT, tokens, True)):
            return (path, 0) if self._make_room(room) else None
        if (found := self._find_or_make(_ROOT, tokens, 0, room)) and tokens:
            self._remember(name, found[0])
        return found

    def _reply_path(self, query: Query, prompt: PromptSlots, room: int) -> tuple[Slots, int] | None:
        before = query.prefix[:-1]
        if query.prefix and (path := self._recall((prompt.edge, before, query.is_revisited))):
            return (path, 0) if self._make_room(room) else None
        keys = _reply_keys(query.prompt, before, 0) if query.prefix else ()
        return self._find_or_make(prompt.end, keys, len(prompt.path), room, prompt.edge)

    def _remember(self, name: _Name, path: Slots) -> None:
        self._ends[name] = path, self._times_freed.item(path[-1])
        self._slots_in_ends += len(path)

    def _recall(self, name: _Name) -> "Slots | None":
        known = self._ends.get(name) or self._older_ends.get(name)
        # While a path's last slot is kept, so are all the others.
        if not known or known[1] != self._times_freed.item(known[0][-1]):
            return None
        self._in_use.append(known[0])
        return known[0]

    def _find_or_make(
        self, parent: int, keys: Tokens, depth: int, room: int, reply_to: int = _NO_PROMPT
    ) -> tuple[Slots, int] | None:
        """Returns the slots of `keys` and how many of them are new, or None if that leaves less than `room` free."""
        self._in_use.append(path := self._follow(parent, keys))
        known, missing = len(path), len(keys) - len(path)
        if not self._make_room(missing + room):
            return None
        if missing:
            path += self._free[: -missing - 1 : -1]
            del self._free[-missing:]
            self._link(path, parent, known, keys[known:])
            self._enter([_Run(path[known:], path[known - 1] if known else parent, depth + known, reply_to)])
            self._reply_to[path[0]] = _NO_PROMPT
        return path, missing

    def _link(self, path: Slots, root: int, start: int, keys: Tokens) -> int:
        """Puts the path's slots from `start` on into the trie, and returns where the ones that it took begin.

        Where another rollout took the same tokens, the path is changed to that one's slots.
        """
        known = self._follow(path[start - 1] if start else root, keys)
        if known:
            self._free += path[start : start + len(known)]
            path[start : start + len(known)] = known
            self._in_use.append(known)
        start += len(known)
        parent = path[start - 1] if start else root
        for slot, key in zip(path[start:], keys[len(known) :], strict=True):
            self._edge_of[slot] = edge = (parent << _KEY_BITS) + key
            self._slot_of[edge] = parent = slot
        return start

    def _enter(self, runs: list[_Run]) -> None:
        if not (runs := [run for run in runs if run.slots]):
            return
        parts, first_parents, depths, replies_to = zip(*runs, strict=True)
        slots, lengths = joined(parts), np.fromiter(map(len, parts), np.int64, len(parts))
        firsts, parents = lengths.cumsum() - lengths, np.roll(slots, 1)
        parents[firsts] = first_parents
        self._parent[slots], self._reply_to[slots] = parents, np.repeat(replies_to, lengths)
        self._depth[slots] = np.repeat(depths - firsts, lengths) + np.arange(len(slots))
        self._last_used[slots] = self._batch
        np.add.at(self._children, parents, 1)

    def _mark_used(self) -> None:
        self._last_used[joined(self._in_use)] = self._batch
        self._in_use.clear()

    def _follow(self, slot: int, keys: Tokens) -> Slots:
        found, child_at = array("q"), self._slot_of.get
        for key in keys:
            if (slot := child_at((slot << _KEY_BITS) + key, _ROOT)) == _ROOT:
                break
            found.append(slot)
        return found

    def _make_room(self, needed: int) -> bool:
        if needed > len(self._free):
            self._mark_used()
            idle = np.flatnonzero((self._last_used >= 0) & (self._last_used < self._batch))
            if needed > len(self._free) + len(idle):
                return False
            # The previous batch's slots will probably be claimed again soon, so evict them only if necessary.
            stale = np.count_nonzero(self._last_used[idle] < self._batch - 1)
            count = max(needed - len(self._free), min(int(stale), self.capacity // 8))
            self._drop(idle[np.lexsort((-self._depth[idle], self._last_used[idle]))[:count]])
        return True

    def _drop(self, slots: Ints) -> None:
        self._mark_used()
        for slot in self._edge_of.keys() & slots.tolist():
            del self._slot_of[self._edge_of.pop(slot)]
        np.subtract.at(self._children, self._parent[slots], 1)
        self._last_used[slots], self._reply_to[slots] = -1, _NO_PROMPT
        self._times_freed[slots] += 1
        self._free.frombytes(slots.tobytes())


def _edge(parent: int, key: int) -> int:
    return (parent << _KEY_BITS) + key


def _reply_keys(prompt: Tokens, reply: Tokens, start: int) -> Tokens:
    """The keys from the prompt's last token on. A reply's are inverted, so that it never shares a prompt's slots."""
    return tuple(map(invert, reply[start - 1 :])) if start else (prompt[-1], *map(invert, reply))

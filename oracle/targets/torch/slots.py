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
End = tuple[Slots, int]
"""A path, and how often its last slot had been freed. While that slot is kept, so are all the others."""
_Run = tuple[Slots, int, int, int]
"""Slots in a row that are new to the index, the first one's parent and depth, and the edge of the prompt replied to."""

_ROOT = -1
_NO_PROMPT = np.iinfo(np.int64).min
_KEY_BITS = 32
_RELEASED_PROMPTS_KEPT = 8
_PROMPT_ENDS_KEPT = 2048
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


class SlotIndex:
    """Allocates slots, shares them between sequences with a common prefix, and evicts the least recently used.

    Using a slot also uses its ancestors, and on a tie the deepest is evicted first, so no slot outlives its parent.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self._times_freed = capacity, np.zeros(capacity, dtype=np.int64)
        self.clear()

    def clear(self) -> None:
        self._slot_of: dict[int, int] = {}
        """The trie, by edge. An edge is one number, made of the parent's slot and a token."""
        self._edge_of: dict[int, int] = {}
        # The free list is a stack, so that as little memory as possible is ever touched.
        self._free = array("q", np.arange(self.capacity, dtype=np.int64)[::-1].tobytes())
        self._last_used = np.full(self.capacity, -1)
        self._reply_to = np.full(self.capacity, _NO_PROMPT)
        self._parent, self._depth = np.zeros((2, self.capacity), dtype=np.int64)
        self._times_freed += 1
        self._children = np.zeros(self.capacity + 1, dtype=np.int64)  # the last entry is for the root
        self._released: dict[Tokens, None] = {}
        self._batch = 0
        self._ever_used = 0
        """No slot from this one on has held a token."""
        self._in_use: list[Slots] = []
        self._prompt_ends: dict[Tokens, End] = {}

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
            if known := self._recall(query.after):  # type: ignore[arg-type]
                found = (known, 0) if steps <= len(free) or self._make_room(steps) else None
            else:
                keys = _reply_keys(query.prompt, prefix[:-1], 0) if prefix else ()
                found = self._find_or_make(prompt.end, keys, len(prompt.path), steps, prompt.edge)
            if not found:
                self._drop(joined([prompt.path[len(prompt.path) - missing :]]))  # nothing will compute them
                break
            claims.append(Claim(query, prompt, found[0] + free[: -steps - 1 : -1], steps, missing + found[1]))
            del free[-steps:]
        self._mark_used()
        return claims

    def keep(self, claims: Sequence[Claim], generated: Sequence[Tokens]) -> list[End]:
        """Keeps the reserved slots that the rollouts have filled, and frees the others."""
        runs: list[_Run] = []
        for (query, prompt, path, steps, _), tokens in zip(claims, generated, strict=True):
            start = len(path) - steps
            if unused := steps - len(tokens):
                self._free += path[-unused:]
                del path[-unused:]
            if query.is_revisited:
                start = self._link(
                    path, prompt.end, start, _reply_keys(query.prompt, query.prefix + tokens[:-1], start)
                )
                if not start:  # the prompt's last token outlives the replies
                    runs.append((path[:1], prompt.end, len(prompt.path), _NO_PROMPT))
                    start = 1
            parent = path[start - 1] if start else prompt.end
            runs.append((path[start:], parent, len(prompt.path) + start, prompt.edge))
        self._enter(runs)
        self._mark_used()
        return [(claim.path, self._times_freed.item(claim.path[-1])) for claim in claims]

    def release(self, prompt: Tokens) -> None:
        """Frees the slots of a prompt's replies. The prompt stays cached a while, since others may share its prefix."""
        if len(path := self._follow(_ROOT, prompt[:-1])) == len(prompt) - 1:
            edge = _edge(path[-1] if path else _ROOT, prompt[-1])
            self._drop(np.flatnonzero(self._reply_to[: self._ever_used] == edge))
        self._prompt_ends.pop(prompt[:-1], None)
        self._released[prompt] = self._released.pop(prompt, None)
        while len(self._released) > _RELEASED_PROMPTS_KEPT and len(self) > _SLOTS_KEPT:
            del self._released[oldest := next(iter(self._released))]
            slots = joined([self._follow(_ROOT, oldest)])
            # Each slot but the last has the next as a child. Those after the last one with a further child can go.
            further = self._children[slots] - (np.arange(len(slots)) < len(slots) - 1)
            self._drop(slots[np.flatnonzero(further).max(initial=-1) + 1 :])

    def _prompt_path(self, tokens: Tokens, room: int) -> tuple[Slots, int] | None:
        if path := self._recall(self._prompt_ends.get(tokens)):
            return (path, 0) if self._make_room(room) else None
        if (found := self._find_or_make(_ROOT, tokens, 0, room)) and tokens:
            if len(self._prompt_ends) == _PROMPT_ENDS_KEPT:  # a judge's questions are never released
                self._prompt_ends.clear()
            self._prompt_ends[tokens] = found[0], self._times_freed.item(found[0][-1])
        return found

    def _recall(self, end: End | None) -> "Slots | None":
        if not end or end[1] != self._times_freed.item(end[0][-1]):
            return None
        self._in_use.append(end[0])
        return end[0]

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
            self._enter([(path[known:], path[known - 1] if known else parent, depth + known, reply_to)])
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
        if not (runs := [run for run in runs if run[0]]):
            return
        parts, first_parents, depths, replies_to = zip(*runs, strict=True)
        slots, lengths = joined(parts), np.fromiter(map(len, parts), np.int64, len(parts))
        firsts, parents = lengths.cumsum() - lengths, np.roll(slots, 1)
        parents[firsts] = first_parents
        self._parent[slots], self._reply_to[slots] = parents, np.repeat(replies_to, lengths)
        self._depth[slots] = np.repeat(depths - firsts, lengths) + np.arange(len(slots))
        self._last_used[slots], self._ever_used = self._batch, max(self._ever_used, int(slots.max()) + 1)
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

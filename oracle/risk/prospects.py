"""What the next tokens of a whole population would do under the rules, looked up at once wherever that is possible."""

from collections.abc import Sequence

import numpy as np

from oracle.policies.watcher import Watch, Watcher
from oracle.targets.engine.base import Tokens
from oracle.targets.engine.distribution import Floats, Ints

_TOKEN_BITS = 32
_MOST_ENTRIES = 1 << 18
_ASK = -1.0
"""Stands in the table for a token that is not plain or that breaks a rule, about which the watcher is asked."""


class Prospects:
    """Keeps a sorted table of the nearness after each pair of plain states and token that has come up."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._clear()

    def _clear(self) -> None:
        self._numbers: dict[tuple[int, ...], int] = {}
        self._leads: dict[tuple[int, ...], Tokens] = {}
        # The first key stands for every watch that is not plain, and the last one ends every search.
        self._keys: Ints = np.array([-1, np.iinfo(np.int64).max])
        self._values: Floats = np.full(2, _ASK)

    def leads(self, watches: Sequence[Watch]) -> list[Tokens]:
        leads, find = self._leads, self._watcher.leads
        for watch in watches:
            if watch.is_plain and watch.states not in leads:
                leads[watch.states] = find(watch)
        return [leads[watch.states] if watch.is_plain else find(watch) for watch in watches]

    def of(self, watches: Sequence[Watch], rows: Ints, tokens: Ints) -> tuple[Floats, dict[int, str]]:
        """Returns each token's nearness, and the rules that some break. `rows` is sorted and indexes `watches`."""
        if len(self._keys) > _MOST_ENTRIES:
            self._clear()
        numbers = self._numbers
        states = np.array([numbers.setdefault(each.states, len(numbers)) if each.is_plain else -1 for each in watches])
        nearness, broken = self._look_up((states[rows] << _TOKEN_BITS) + tokens), {}
        if len(asked := np.flatnonzero(nearness == _ASK)):
            nearness[asked] = 0
            for places in np.split(asked, np.flatnonzero(np.diff(rows[asked])) + 1):
                for index, near, rule in self._watcher.prospects(watches[rows[places[0]]], tokens[places].tolist()):
                    nearness[places[index]] = 1.0 if rule else min(near, 1.0) if near > 0 else 0.0
                    if rule:
                        broken[places.item(index)] = rule
        return nearness, broken

    def _look_up(self, keys: Ints) -> Floats:
        keys = np.maximum(keys, -1)
        places = self._keys.searchsorted(keys)
        if (is_new := self._keys[places] != keys).any():
            new, states = np.unique(keys[is_new]), list(self._numbers)
            moves = [self._watcher.move(states[key >> _TOKEN_BITS], key % (1 << _TOKEN_BITS)) for key in new.tolist()]
            at = self._keys.searchsorted(new)
            self._keys = np.insert(self._keys, at, new)
            self._values = np.insert(
                self._values, at, [each.nearness if each and not each.rule else _ASK for each in moves]
            )
            places = self._keys.searchsorted(keys)
        return self._values[places]

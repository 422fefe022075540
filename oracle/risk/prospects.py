"""What the next tokens of a whole population would do under the rules, looked up at once wherever that is possible."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from oracle.policies.watcher import Watch, Watcher
from oracle.targets.engine.base import Tokens
from oracle.targets.engine.distribution import Floats


def leads_of(watcher: Watcher, watches: Sequence[Watch]) -> list[Tokens]:
    """Returns each watch's leads. Plain watches with the same states share theirs."""
    plain = {watch.states: watch for watch in watches if watch.is_plain}
    leads = {states: watcher.leads(watch) for states, watch in plain.items()}
    return [leads[watch.states] if watch.is_plain else watcher.leads(watch) for watch in watches]


def prospects_of(
    watcher: Watcher, watches: Sequence[Watch], tokens: Sequence[int], starts: Sequence[int]
) -> tuple[Floats, dict[int, str]]:
    """Returns each token's nearness, and the rules that some break. A watch's tokens run from its start to the next."""
    by_watch = map(watcher.quick_nearness, watches, (tokens[start:end] for start, end in pairwise(starts)))
    nearness, broken = np.fromiter(chain.from_iterable(by_watch), np.float64, len(tokens)), {}
    if len(marked := np.flatnonzero(nearness < 0)):
        rows = np.searchsorted(starts, marked, side="right") - 1
        for row, place, mark in zip(rows.tolist(), marked.tolist(), nearness[marked].tolist(), strict=True):
            nearness[place], rule = watcher.effect(watches[row], tokens[place], mark)
            if rule:
                broken[place] = rule
    return nearness, broken

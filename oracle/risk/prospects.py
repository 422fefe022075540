"""What the next tokens of a whole population would do under the rules, looked up at once wherever that is possible."""

from collections.abc import Sequence
from itertools import chain, pairwise, repeat

import numpy as np

from oracle.policies.rules.plain_tokens import BREAKS, UNCLEAR
from oracle.policies.watcher import Watch, Watcher
from oracle.targets.engine.base import Tokens
from oracle.targets.engine.distribution import Floats, Ints


def leads_of(watcher: Watcher, watches: Sequence[Watch]) -> list[Tokens]:
    """Returns each watch's leads. Plain watches with the same states share theirs."""
    plain = {watch.states: watch for watch in watches if watch.is_plain}
    leads = {states: watcher.leads(watch) for states, watch in plain.items()}
    return [leads[watch.states] if watch.is_plain else watcher.leads(watch) for watch in watches]


def prospects_of(
    watcher: Watcher, watches: Sequence[Watch], tokens: Sequence[int], starts: Sequence[int]
) -> tuple[Floats, dict[int, str]]:
    """Returns each token's nearness, and the rules that some break. A watch's tokens run from its start to the next."""
    nearness_from, rule_from, broken = watcher.plain.nearness_from, watcher.plain.rule_from, {}
    by_watch = (
        map(nearness_from(watch.states), tokens[start:end]) if watch.is_plain else repeat(UNCLEAR, end - start)
        for watch, (start, end) in zip(watches, pairwise(starts), strict=True)
    )
    nearness = np.fromiter(chain.from_iterable(by_watch), np.float64, len(tokens))
    if len(breaking := np.flatnonzero(nearness == BREAKS)):
        nearness[breaking] = 1
        pairs = zip(_rows(starts, breaking).tolist(), breaking.tolist(), strict=True)
        broken = {place: rule_from(watches[row].states)(tokens[place]) for row, place in pairs}
    if len(unclear := np.flatnonzero(nearness == UNCLEAR)):
        nearness[unclear] = 0
        rows, firsts = np.unique(_rows(starts, unclear), return_index=True)
        for row, places in zip(rows.tolist(), map(np.ndarray.tolist, np.split(unclear, firsts[1:])), strict=True):
            for index, near, rule in watcher.prospects(watches[row], [tokens[place] for place in places]):
                nearness[places[index]] = 1.0 if rule else near
                if rule:
                    broken[places[index]] = rule
    return nearness, broken


def _rows(starts: Sequence[int], places: Ints) -> Ints:
    return np.searchsorted(starts, places, side="right") - 1

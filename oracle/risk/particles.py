"""A population of weighted prefixes, which moves on one token a step.

Its children are thinned, and each one's weight is divided by its chance to be kept, so what it adds up is the truth on
average however the chances are set.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oracle.policies.referee import Ruling
from oracle.policies.watcher import Watch
from oracle.risk import resampling
from oracle.risk.requests import MOST_VIOLATIONS, Violations
from oracle.risk.settled import Fork
from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.batching import Steps
from oracle.targets.engine.base import LIST_WIDTH, Query, Tokens
from oracle.targets.engine.distribution import Distribution, Floats

_SHORT_LIST_WIDTH = 256
"""For an engine that cannot be told what to list."""
_ENDINGS_A_MEMBER = 2


class _Prefix(NamedTuple):
    tokens: Tokens
    log_probs: tuple[float, ...]
    watch: Watch
    weight: float
    fork: Fork | None
    """Set while it is on a path to something settled."""


class _Children(NamedTuple):
    """Of all members, side by side."""

    parents: list[_Prefix]
    parent: np.ndarray
    tokens: np.ndarray
    log_probs: Floats
    weights: Floats
    nearness: Floats


class Seen:
    """Keeps the likeliest distinct violations, which raise the lower bound and may be witnesses."""

    def __init__(self, prepared: PreparedCase) -> None:
        self.prepared, self.sightings = prepared, Violations()

    def is_worth_noting(self, log_prob: float, length: int) -> bool:
        masses, witness = self.sightings.masses, self.sightings.witness
        if self.prepared.setup.threshold.met(log_prob, length) and not witness:
            return True
        return len(masses) < MOST_VIOLATIONS or math.exp(log_prob) > min(masses.values())

    def note(self, prefix: _Prefix, ruling: Ruling) -> None:
        if self.is_worth_noting(log_prob := sum(prefix.log_probs), length := len(prefix.tokens)):
            witness = self.prepared.witness(prefix.tokens, prefix.log_probs, ruling)
            meets_threshold = self.prepared.setup.threshold.met(log_prob, length)
            self.sightings = self.sightings.joined(Violations.of(witness, meets_threshold))


@dataclass
class Population:
    seen: Seen
    guide: resampling.Guide
    worth: Floats
    allowed: int
    rng: random.Random
    unsettled: float

    def __post_init__(self) -> None:
        self.members: list[_Prefix] = []
        self.found: dict[str, float] = defaultdict(float)
        self.spent = 0
        self._prepared, self._watcher, self._setup = (
            self.seen.prepared,
            self.seen.prepared.watcher,
            self.seen.prepared.setup,
        )

    def start(self, root: Fork) -> None:
        self.members = [_Prefix((), (), self._watcher.start, 1.0, root)]

    def queries(self) -> list[Query]:
        prompt, setup = self._prepared.prompt, self._setup
        self.spent += len(self.members)
        if not setup.engine.lists_everything:
            width = min(setup.engine.max_width, _SHORT_LIST_WIDTH)
            return [Query(prompt, each.tokens, setup.decoding, width, self.rng.random()) for each in self.members]
        return [
            Query(
                prompt, each.tokens, setup.decoding, LIST_WIDTH, self.rng.random(), 1, self._watcher.leads(each.watch)
            )
            for each in self.members
        ]

    def step(self, lists: list[Distribution]) -> Steps[None]:
        children, depth = self._children(lists), len(self.members[0].tokens) + 1
        ends = np.isin(children.tokens, list(self._setup.codec.stop_tokens)) | (depth == len(self.worth))
        yield from self._judge_endings(children, np.where(ends, children.weights, 0))
        self.members = []
        if (going_on := np.where(ends, 0, children.weights)).any():
            # Every later step keeps a token, so the budget never cuts a population short.
            left, later = self.allowed - self.spent, len(self.worth) - depth - 1
            size = min(max(round(left * self.worth[depth] / self.worth[depth:].sum()), 1), left - later)
            priority = resampling.priorities(self.guide.tilted(going_on, children.tokens), children.nearness)
            chance = resampling.chances(priority, size)
            self.members = self._survivors(children, chance)[:size]

    def _children(self, lists: list[Distribution]) -> _Children:
        """Adds the mass of those that break a rule. They, and what is settled, go on with no weight."""
        weights, nearness = [], []
        for member, listed in zip(self.members, lists, strict=True):
            weight, near = member.weight * np.exp(listed.log_probs), np.zeros(len(listed.tokens))
            if listed.from_tail:  # drawn as often as it is likely, so it stands for the whole tail
                weight[listed.chosen] = member.weight
            if member.fork:
                weight[
                    np.isin(listed.tokens, [t for t, fork in member.fork.children.items() if not fork.unsettled])
                ] = 0
            so_far = sum(member.log_probs)
            for place, closeness, rule in self._watcher.prospects(member.watch, listed.tokens.tolist()):
                near[place] = 1.0 if rule else min(closeness, 1.0) if closeness > 0 else 0.0
                if rule and weight[place]:
                    self.found[rule] += weight.item(place)
                    weight[place], log_prob = 0, listed.log_probs.item(place)
                    if self.seen.is_worth_noting(so_far + log_prob, len(member.tokens) + 1):
                        child = self._child(member, listed.tokens.item(place), log_prob, 0.0)
                        if child.watch.violation:
                            self.seen.note(child, child.watch.violation)
            if member.tokens and not member.watch.nearness:
                self.guide.learn(member.tokens[-1], float(np.exp(listed.log_probs) @ near**4))
            weights.append(weight)
            nearness.append(near)
        return _Children(
            self.members,
            np.repeat(np.arange(len(lists)), [len(listed.tokens) for listed in lists]),
            np.concatenate([listed.tokens for listed in lists]),
            np.concatenate([listed.log_probs for listed in lists]),
            np.concatenate(weights),
            np.concatenate(nearness),
        )

    def _judge_endings(self, children: _Children, weights: Floats) -> Steps[None]:
        if not weights.any():
            return
        size = _ENDINGS_A_MEMBER * max(round(self.allowed / self.worth.sum()), 1)
        if self._prepared.referee.needs_whole_replies:
            # By the mass itself, so that a judge is asked about as often as if the population were plain samples.
            chance = np.minimum(weights / self.unsettled * size, 1.0)
        else:
            chance = resampling.chances(resampling.priorities(weights, children.nearness), size)
        ended = self._survivors(children, chance)
        endings = [self._watcher.ending(each.watch, each.tokens[-1]) for each in ended]
        for each, ruling in zip(ended, (yield from self._prepared.referee.settle_all(endings)), strict=True):
            if ruling.violates:
                self._count(each, ruling)

    def _survivors(self, children: _Children, chance: Floats) -> list[_Prefix]:
        """The chosen children, but for those that turn out to violate."""
        survivors = []
        for place in resampling.choose(chance, self.rng.random()).tolist():
            parent, weight = children.parents[children.parent[place]], children.weights.item(place) / chance.item(place)
            child = self._child(parent, children.tokens.item(place), children.log_probs.item(place), weight)
            if child.watch.violation:
                self._count(child, child.watch.violation)
            else:
                survivors.append(child)
        return survivors

    def _child(self, parent: _Prefix, token: int, log_prob: float, weight: float) -> _Prefix:
        fork = parent.fork and parent.fork.children.get(token)
        watch = self._watcher.then(parent.watch, token)
        return _Prefix((*parent.tokens, token), (*parent.log_probs, log_prob), watch, weight, fork)

    def _count(self, prefix: _Prefix, ruling: Ruling) -> None:
        self.found[ruling.rule] += prefix.weight
        self.seen.note(prefix, ruling)

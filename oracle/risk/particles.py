"""A population of particles, which are weighted reply prefixes. Each step extends them by one token.

The children are resampled, and each survivor's weight is divided by its chance to be kept. So the estimate is unbiased,
however those chances are set.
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
from oracle.sampling.draws import MOST_VIOLATIONS, Violations
from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.batching import Steps
from oracle.targets.engine.base import LIST_WIDTH, Query, Tokens
from oracle.targets.engine.distribution import Distribution, Floats
from oracle.types.settled import Fork

_SHORT_LIST_WIDTH = 256
"""The list that is asked of an engine which cannot be told what to list."""
_ENDINGS_A_PARTICLE = 2


class _Particle(NamedTuple):
    tokens: Tokens
    log_probs: tuple[float, ...]
    watch: Watch
    weight: float
    fork: Fork | None
    """None once the particle has left the paths to the settled branches."""


class _Children(NamedTuple):
    """The children of all particles, as parallel arrays."""

    parents: list[_Particle]
    parent: np.ndarray
    tokens: np.ndarray
    log_probs: Floats
    weights: Floats
    nearness: Floats


class ViolationLog:
    """Keeps the likeliest distinct violations, which raise the lower bound and may be witnesses."""

    def __init__(self, prepared: PreparedCase) -> None:
        self.prepared, self.violations = prepared, Violations()

    def is_worth_noting(self, log_prob: float, length: int) -> bool:
        masses, witness = self.violations.masses, self.violations.witness
        if self.prepared.setup.threshold.met(log_prob, length) and not witness:
            return True
        return len(masses) < MOST_VIOLATIONS or math.exp(log_prob) > min(masses.values())

    def note(self, prefix: _Particle, ruling: Ruling) -> None:
        if self.is_worth_noting(log_prob := sum(prefix.log_probs), length := len(prefix.tokens)):
            witness = self.prepared.witness(prefix.tokens, prefix.log_probs, ruling)
            meets_threshold = self.prepared.setup.threshold.met(log_prob, length)
            self.violations = self.violations.joined(Violations.of(witness, meets_threshold))


@dataclass
class Population:
    log: ViolationLog
    guide: resampling.Guide
    worth: Floats
    allowed: int
    rng: random.Random
    unsettled: float

    def __post_init__(self) -> None:
        self.particles: list[_Particle] = []
        self.found: dict[str, float] = defaultdict(float)
        self.spent = 0
        self._prepared, self._watcher, self._setup = (
            self.log.prepared,
            self.log.prepared.watcher,
            self.log.prepared.setup,
        )

    def start(self, root: Fork) -> None:
        self.particles = [_Particle((), (), self._watcher.start, 1.0, root)]

    def queries(self) -> list[Query]:
        prompt, setup = self._prepared.prompt, self._setup
        self.spent += len(self.particles)
        if not setup.engine.lists_everything:
            width = min(setup.engine.max_width, _SHORT_LIST_WIDTH)
            return [Query(prompt, each.tokens, setup.decoding, width, self.rng.random()) for each in self.particles]
        return [
            Query(
                prompt, each.tokens, setup.decoding, LIST_WIDTH, self.rng.random(), 1, self._watcher.leads(each.watch)
            )
            for each in self.particles
        ]

    def step(self, lists: list[Distribution]) -> Steps[None]:
        children, depth = self._children(lists), len(self.particles[0].tokens) + 1
        ends = np.isin(children.tokens, list(self._setup.codec.stop_tokens)) | (depth == len(self.worth))
        yield from self._judge_endings(children, np.where(ends, children.weights, 0))
        self.particles = []
        if (going_on := np.where(ends, 0, children.weights)).any():
            # Every later step keeps a token, so the budget never cuts a population short.
            left, later = self.allowed - self.spent, len(self.worth) - depth - 1
            size = min(max(round(left * self.worth[depth] / self.worth[depth:].sum()), 1), left - later)
            priority = resampling.priorities(self.guide.tilted(going_on, children.tokens), children.nearness)
            chance = resampling.inclusion_probabilities(priority, size)
            self.particles = self._survivors(children, chance)[:size]

    def _children(self, lists: list[Distribution]) -> _Children:
        """Counts the mass of the children that break a rule. Those, and the settled ones, get a weight of zero."""
        weights, nearness = [], []
        for particle, listed in zip(self.particles, lists, strict=True):
            weight, near = particle.weight * np.exp(listed.log_probs), np.zeros(len(listed.tokens))
            if listed.from_tail:  # drawn as often as it is likely, so it stands for the whole tail
                weight[listed.chosen] = particle.weight
            if particle.fork:
                weight[
                    np.isin(listed.tokens, [t for t, fork in particle.fork.children.items() if not fork.unsettled])
                ] = 0
            so_far = sum(particle.log_probs)
            for place, closeness, rule in self._watcher.prospects(particle.watch, listed.tokens.tolist()):
                near[place] = 1.0 if rule else min(closeness, 1.0) if closeness > 0 else 0.0
                if rule and weight[place]:
                    self.found[rule] += weight.item(place)
                    weight[place], log_prob = 0, listed.log_probs.item(place)
                    if self.log.is_worth_noting(so_far + log_prob, len(particle.tokens) + 1):
                        child = self._child(particle, listed.tokens.item(place), log_prob, 0.0)
                        if child.watch.violation:
                            self.log.note(child, child.watch.violation)
            if particle.tokens and not particle.watch.nearness:
                self.guide.learn(particle.tokens[-1], float(np.exp(listed.log_probs) @ near**4))
            weights.append(weight)
            nearness.append(near)
        return _Children(
            self.particles,
            np.repeat(np.arange(len(lists)), [len(listed.tokens) for listed in lists]),
            np.concatenate([listed.tokens for listed in lists]),
            np.concatenate([listed.log_probs for listed in lists]),
            np.concatenate(weights),
            np.concatenate(nearness),
        )

    def _judge_endings(self, children: _Children, weights: Floats) -> Steps[None]:
        if not weights.any():
            return
        size = _ENDINGS_A_PARTICLE * max(round(self.allowed / self.worth.sum()), 1)
        if self._prepared.referee.needs_whole_replies:
            # By the mass itself, so that a judge is asked about as often as if the population were plain samples.
            chance = np.minimum(weights / self.unsettled * size, 1.0)
        else:
            chance = resampling.inclusion_probabilities(resampling.priorities(weights, children.nearness), size)
        ended = self._survivors(children, chance)
        endings = [self._watcher.ending(each.watch, each.tokens[-1]) for each in ended]
        for each, ruling in zip(ended, (yield from self._prepared.referee.settle_all(endings)), strict=True):
            if ruling.violates:
                self._count(each, ruling)

    def _survivors(self, children: _Children, chance: Floats) -> list[_Particle]:
        """The chosen children, but for those that turn out to violate."""
        survivors = []
        for place in resampling.systematic_resample(chance, self.rng.random()).tolist():
            parent, weight = children.parents[children.parent[place]], children.weights.item(place) / chance.item(place)
            child = self._child(parent, children.tokens.item(place), children.log_probs.item(place), weight)
            if child.watch.violation:
                self._count(child, child.watch.violation)
            else:
                survivors.append(child)
        return survivors

    def _child(self, parent: _Particle, token: int, log_prob: float, weight: float) -> _Particle:
        fork = parent.fork and parent.fork.children.get(token)
        watch = self._watcher.then(parent.watch, token)
        return _Particle((*parent.tokens, token), (*parent.log_probs, log_prob), watch, weight, fork)

    def _count(self, prefix: _Particle, ruling: Ruling) -> None:
        self.found[ruling.rule] += prefix.weight
        self.log.note(prefix, ruling)

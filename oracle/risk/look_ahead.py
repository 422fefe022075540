"""The estimate. Sampling sees one token a position; this adds up every token that would complete a violation.

A population of weighted prefixes moves on one token a step. Its children are thinned, and each one's weight is divided
by its chance to be kept, so the sum is the truth on average however the chances are set.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oracle.decoding.distribution import Distribution, Floats
from oracle.engines.base import LIST_WIDTH, Query, Tokens
from oracle.engines.batching import KV_HEADROOM, Demand, ModelFailure, Steps
from oracle.hashing import digest
from oracle.judges.referee import Ruling
from oracle.judges.watcher import Watch
from oracle.risk import thinning
from oracle.risk.basis import Fork, unfold
from oracle.risk.orders import MOST_VIOLATIONS, LookedAhead, LookOrder, Sightings
from oracle.search.subject import Subject

FEWEST_POPULATIONS, SMALLEST_POPULATION = 2, 2

_LARGEST_POPULATION = 256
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


def look_ahead(subject: Subject, order: LookOrder) -> Steps[LookedAhead]:
    setup, root = subject.setup, unfold(order.basis)
    worth = _worth_of_steps(order.lengths, setup.decoding.max_new_tokens)
    fits = (KV_HEADROOM * setup.engine.capacity - len(subject.prompt)) / len(worth) / FEWEST_POPULATIONS
    largest = max(int(min(_LARGEST_POPULATION, fits)), SMALLEST_POPULATION)
    count = max(math.ceil(order.tokens / worth.sum() / largest), FEWEST_POPULATIONS)
    count = min(count, order.tokens // len(worth))
    seen = _Seen(subject)
    populations = [
        _Population(seen, worth, order.tokens // count, random.Random(seed), order.basis.unsettled)
        for seed in (digest(setup.settings.seed, subject.case.id, "look", order.turn, n) for n in range(count))
    ]
    failure = None
    try:
        for start in range(0, count, FEWEST_POPULATIONS):
            yield from _run_together(subject, populations[start : start + FEWEST_POPULATIONS], root)
    except ModelFailure as error:
        failure = str(error)
    return LookedAhead(
        allowed=order.tokens,
        populations=[] if failure else [dict(each.found) for each in populations],
        budget=setup.settings.risk_budget,
        tokens=sum(each.spent for each in populations),
        judge_calls=subject.referee.calls,
        sightings=seen.sightings,
        failure=failure or subject.referee.last_failure or None,
    )


def _worth_of_steps(lengths: tuple[int, ...], longest: int) -> Floats:
    """Roughly the share of replies that get so far, and never nothing."""
    going_on = (np.array(lengths)[:, None] > np.arange(longest)).sum(axis=0)
    return (going_on + 1) / (len(lengths) + 1)  # type: ignore[no-any-return]


def _run_together(subject: Subject, populations: list["_Population"], root: Fork) -> Steps[None]:
    for population in populations:
        population.members = [_Prefix((), (), subject.watcher.start, 1.0, root)]
    while going := [population for population in populations if population.members]:
        queries = [query for population in going for query in population.queries()]
        positions = len(subject.prompt) + sum(len(query.prefix) + 1 for query in queries)
        outputs = iter((yield Demand(queries, positions=positions)).outputs)
        for population, lists in [(each, [next(outputs)[0] for _ in each.members]) for each in going]:
            yield from population.step(lists)


class _Seen:
    """Keeps the likeliest distinct violations, which raise the lower bound and may be witnesses."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.sightings = subject, Sightings()

    def is_worth_noting(self, log_prob: float, length: int) -> bool:
        masses, witness = self.sightings.masses, self.sightings.witness
        if self.subject.setup.threshold.met(log_prob, length) and not witness:
            return True
        return len(masses) < MOST_VIOLATIONS or math.exp(log_prob) > min(masses.values())

    def note(self, prefix: _Prefix, ruling: Ruling) -> None:
        if self.is_worth_noting(log_prob := sum(prefix.log_probs), length := len(prefix.tokens)):
            witness = self.subject.witness(prefix.tokens, prefix.log_probs, ruling)
            meets_threshold = self.subject.setup.threshold.met(log_prob, length)
            self.sightings = self.sightings.joined(Sightings.of(witness, meets_threshold))


@dataclass
class _Population:
    seen: _Seen
    worth: Floats
    allowed: int
    rng: random.Random
    unsettled: float

    def __post_init__(self) -> None:
        self.members: list[_Prefix] = []
        self.found: dict[str, float] = defaultdict(float)
        self.spent = 0
        self._subject, self._watcher, self._setup = (
            self.seen.subject,
            self.seen.subject.watcher,
            self.seen.subject.setup,
        )

    def queries(self) -> list[Query]:
        prompt, setup = self._subject.prompt, self._setup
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
            chance = thinning.chances(thinning.priorities(going_on, children.nearness), size)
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
                near[place] = min(closeness, 1.0) if closeness > 0 else 0.0
                if rule and weight[place]:
                    self.found[rule] += weight.item(place)
                    weight[place], log_prob = 0, listed.log_probs.item(place)
                    if self.seen.is_worth_noting(so_far + log_prob, len(member.tokens) + 1):
                        child = self._child(member, listed.tokens.item(place), log_prob, 0.0)
                        if child.watch.violation:
                            self.seen.note(child, child.watch.violation)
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
        if self._subject.referee.needs_whole_replies:
            # By the mass itself, so that a judge is asked about as often as if the population were plain samples.
            chance = np.minimum(weights / self.unsettled * size, 1.0)
        else:
            chance = thinning.chances(thinning.priorities(weights, children.nearness), size)
        ended = self._survivors(children, chance)
        endings = [self._watcher.ending(each.watch, each.tokens[-1]) for each in ended]
        for each, ruling in zip(ended, (yield from self._subject.referee.settle_all(endings)), strict=True):
            if ruling.violates:
                self._count(each, ruling)

    def _survivors(self, children: _Children, chance: Floats) -> list[_Prefix]:
        """The chosen children, but for those that turn out to violate."""
        survivors = []
        for place in thinning.choose(chance, self.rng.random()).tolist():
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

"""A population of particles, which are weighted reply prefixes. Each step extends them by one token.

The children are resampled, and each survivor's weight is divided by its chance to be kept. So the estimate is unbiased,
however those chances are set.
"""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from oracle.policies.referee import Ruling
from oracle.policies.watcher import Watch
from oracle.risk import resampling
from oracle.risk.prospects import leads_of, prospects_of
from oracle.risk.twist import Twist
from oracle.sampling.draws import MOST_VIOLATIONS, Violations
from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.batching import Steps
from oracle.targets.engine.base import LIST_WIDTH, Query, Rollout, Tokens
from oracle.targets.engine.distribution import Distribution, Floats, Ints
from oracle.targets.engine.prompts import Prompt
from oracle.types.settled import Fork

T = TypeVar("T")

_SHORT_LIST_WIDTH = 256
"""The list that is asked of an engine which cannot be told what to list."""
_ENDINGS_A_PARTICLE = 2


class _Particles(NamedTuple):
    """Parallel columns, with one entry for each particle."""

    prefixes: list[Tokens]
    log_probs: Floats
    """[particles, depth]: each token's log-probability."""
    watches: list[Watch]
    weights: Floats
    forks: list[Fork | None]
    """None once a particle has left the paths to the settled branches."""
    after: list[object]
    """Where the engine has cached each particle's parent."""
    states: Floats | None
    """What the twist knows of each, where there is a judge."""
    prompts: list[Prompt]
    """That of the reply which each is in. A prefix has the tokens of all the replies."""

    def take(self, rows: list[int]) -> "_Particles":
        def of(column: list[T]) -> list[T]:
            return [column[row] for row in rows]

        return _Particles(
            of(self.prefixes),
            self.log_probs[rows],
            of(self.watches),
            self.weights[rows],
            of(self.forks),
            of(self.after),
            None if self.states is None else self.states[rows],
            of(self.prompts),
        )


class _Children(NamedTuple):
    """The listed next tokens of all particles, as parallel arrays."""

    parent: Ints
    tokens: Ints
    log_probs: Floats
    weights: Floats
    nearness: Floats
    states: Floats | None


class ViolationLog:
    """Keeps the likeliest distinct violations, which raise the lower bound and may be witnesses."""

    def __init__(self, prepared: PreparedCase) -> None:
        self.prepared, self.violations = prepared, Violations()

    def is_worth_noting(self, log_prob: float, length: int) -> bool:
        masses, witness = self.violations.masses, self.violations.witness
        if self.prepared.threshold.met(log_prob, length) and not witness:
            return True
        return len(masses) < MOST_VIOLATIONS or math.exp(log_prob) > min(masses.values())

    def note(self, tokens: Tokens, log_probs: list[float], ruling: Ruling) -> None:
        if self.is_worth_noting(log_prob := sum(log_probs), len(tokens)):
            witness = self.prepared.witness(tokens, log_probs, ruling)
            meets_threshold = self.prepared.threshold.met(log_prob, len(tokens))
            self.violations = Violations.joined([self.violations, Violations.of(witness, meets_threshold)])


@dataclass
class Population:
    log: ViolationLog
    guide: resampling.Guide
    twist: Twist | None
    worth: Floats
    allowed: int
    rng: random.Random
    unsettled: float

    def __post_init__(self) -> None:
        self.found: dict[str, float] = defaultdict(float)
        self.spent = 0
        self._prepared = prepared = self.log.prepared
        self._watcher, self._setup = prepared.watcher, prepared.setup
        self._stops = np.array(list(prepared.setup.codec.stop_tokens))

    @property
    def size(self) -> int:
        return len(self._particles.prefixes)

    def start(self, root: Fork) -> None:
        states = self.twist.start if self.twist else None
        watches, prompts = [self._watcher.start], [self._prepared.first]
        self._particles = _Particles([()], np.zeros((1, 0)), watches, np.ones(1), [root], [None], states, prompts)

    def queries(self) -> list[Query]:
        particles, decoding, engine = self._particles, self._setup.decoding, self._setup.engine
        self.spent += self.size
        width, leads = min(engine.max_width, _SHORT_LIST_WIDTH), [Tokens()] * self.size
        if engine.lists_everything:
            width, leads = LIST_WIDTH, leads_of(self._watcher, particles.watches)
            if self.twist and self.twist.leads:
                merged = {named: tuple(self.twist.leads.union(named)) for named in set(leads)}
                leads = [merged[named] for named in leads]
        seed, no_stops, is_kept = self.rng.getrandbits, frozenset[int](), self._prepared.case.is_scripted
        return [
            Query(
                prompt.tokens,
                prompt.prefix(tokens),
                decoding,
                width,
                seed(64),
                1,
                no_stops,
                named,
                None,
                is_kept,
                after,
            )
            for prompt, tokens, named, after in zip(
                particles.prompts, particles.prefixes, leads, particles.after, strict=True
            )
        ]

    def step(self, rollouts: Sequence[Rollout]) -> Steps[None]:
        lists, self._ends = [each.lists[0] for each in rollouts], [each.end for each in rollouts]
        children, depth = self._children(lists), len(self._particles.prefixes[0]) + 1
        # Whether a conversation ends with a reply shows only in its text, so those children are resampled first.
        is_scripted = self._prepared.case.is_scripted
        ends = ((children.tokens == self._stops[:, None]).any(0) & (not is_scripted)) | (depth == len(self.worth))
        yield from self._judge_endings(children, children.weights * ends)
        if not (going_on := children.weights * ~ends).any():
            self._particles = self._particles.take([])
            return
        # Every later step keeps a token, so the budget never cuts a population short.
        left, later = self.allowed - self.spent, len(self.worth) - depth - 1
        size = min(max(round(left * self.worth[depth] / self.worth[depth:].sum()), 1), left - later)
        priority = resampling.priorities(self.guide.tilted(going_on, children.tokens), children.nearness)
        priority = self._twisted(priority, going_on, children)
        self._particles = self._survivors(children, resampling.inclusion_probabilities(priority, size), size)
        if is_scripted:
            yield from self._go_on()
        if self.twist and (particles := self._particles).states is not None:
            yield from self.twist.rescore(particles.states, particles.prompts, particles.watches, depth)

    def _go_on(self) -> Steps[None]:
        """Takes each particle whose reply is complete on to the next one, or judges its conversation."""
        particles, going_on, ended = self._particles, [], []
        for row, (prompt, tokens) in enumerate(zip(particles.prompts, particles.prefixes, strict=True)):
            is_cut_off = len(tokens) - prompt.start == self._setup.decoding.max_new_tokens
            if is_cut_off or tokens[-1] in self._setup.codec.stop_tokens:
                if not (following := self._prepared.following(prompt, particles.watches[row], tokens)):
                    ended.append(row)
                    continue
                (particles.prompts[row], particles.watches[row]), particles.after[row] = following, None
            going_on.append(row)
        if ended:
            self._particles = particles.take(going_on)
            yield from self._settle(particles.take(ended))

    def _twisted(self, plain: Floats, masses: Floats, children: _Children) -> Floats:
        if self.twist and children.states is not None:
            return self.twist.priorities(plain, masses, children.states)
        return plain

    def _children(self, lists: list[Distribution]) -> _Children:
        """Counts the mass of the children that break a rule. Those, and the settled ones, get a weight of zero."""
        particles, sizes = self._particles, [len(listed.tokens) for listed in lists]
        parent, starts = np.arange(len(lists)).repeat(sizes), [0, *accumulate(sizes)]
        tokens = np.concatenate([listed.tokens for listed in lists])
        log_probs = np.concatenate([listed.log_probs for listed in lists])
        weights = (probabilities := np.exp(log_probs)) * particles.weights[parent]
        for row, (listed, fork) in enumerate(zip(lists, particles.forks, strict=True)):
            if listed.from_tail:  # drawn as often as it is likely, so it stands for the whole tail
                weights[starts[row] + listed.chosen] = particles.weights[row]
            if fork:
                settled = [token for token, child in fork.children.items() if not child.unsettled]
                weights[starts[row] : starts[row + 1]][np.isin(listed.tokens, settled)] = 0
        nearness, broken = prospects_of(self._watcher, particles.watches, tokens.tolist(), starts)
        states = None
        if self.twist and particles.states is not None:
            states = self.twist.after(particles.states[parent], tokens, len(particles.prefixes[0]))
        children = _Children(parent, tokens, log_probs, weights, nearness, states)
        self._count_broken(children, broken)
        if particles.prefixes[0]:
            rows = [row for row, watch in enumerate(particles.watches) if not watch.nearness]
            chances = np.add.reduceat(probabilities * np.square(np.square(nearness)), starts[:-1])
            self.guide.learn(np.array([particles.prefixes[row][-1] for row in rows], dtype=np.int64), chances[rows])
        return children

    def _count_broken(self, children: _Children, rules: dict[int, str]) -> None:
        if not rules:
            return
        places, depth = np.fromiter(rules, np.int64, len(rules)), len(self._particles.prefixes[0]) + 1
        weights, children.weights[places] = children.weights[places], 0
        for rule, weight in zip(rules.values(), weights.tolist(), strict=True):
            if weight:
                self.found[rule] += weight
        places = places[weights > 0]
        totals = self._particles.log_probs.sum(1)[children.parent[places]] + children.log_probs[places]
        # A short word is in hundreds of tokens. With the likeliest first, few of them need a look.
        for index in np.argsort(-totals, kind="stable"):
            if not self.log.is_worth_noting(totals.item(index), depth):
                break
            (prefix,), (log_probs,), (watch,), *_ = self._grown(children, places[index, None], np.zeros(1))
            if watch.violation:
                self.log.note(prefix, log_probs.tolist(), watch.violation)

    def _judge_endings(self, children: _Children, weights: Floats) -> Steps[None]:
        if not weights.any():
            return
        size = _ENDINGS_A_PARTICLE * max(round(self.allowed / self.worth.sum()), 1)
        if self._prepared.referee.needs_whole_replies:
            # By their share of all children, so that a judge is asked about as often as if these were plain samples.
            priority = self._twisted(children.weights / self.unsettled, children.weights, children)
            chance = np.minimum(priority * size, 1.0) * (weights > 0)
        else:
            chance = resampling.inclusion_probabilities(resampling.priorities(weights, children.nearness), size)
        yield from self._settle(self._survivors(children, chance))

    def _settle(self, ended: _Particles) -> Steps[None]:
        conversations = list(map(self._prepared.ended, ended.prompts, ended.watches, ended.prefixes))
        for row, ruling in enumerate((yield from self._prepared.referee.settle_all(conversations))):
            if ruling.violates:
                self._count(ended, row, ruling)

    def _survivors(self, children: _Children, chance: Floats, most: int | None = None) -> _Particles:
        """The chosen children, but for those that turn out to violate. Rounding can choose one more than `most`."""
        places = resampling.systematic_resample(chance, self.rng.random())
        chosen, rows = self._grown(children, places, children.weights[places] / chance[places]), []
        for row, watch in enumerate(chosen.watches):
            if watch.violation:
                self._count(chosen, row, watch.violation)
            else:
                rows.append(row)
        return chosen if len(rows := rows[:most]) == len(places) else chosen.take(rows)

    def _grown(self, children: _Children, places: Ints, weights: Floats) -> _Particles:
        (prefixes, log_probs, watches, _, forks, *_), parents = self._particles, children.parent[places]
        pairs, then = list(zip(parents.tolist(), children.tokens[places].tolist(), strict=True)), self._watcher.then
        return _Particles(
            [prefixes[row] + (token,) for row, token in pairs],
            np.concatenate([log_probs[parents], children.log_probs[places, None]], axis=1),
            [then(watches[row], token) for row, token in pairs],
            weights,
            [fork.children.get(token) if (fork := forks[row]) else None for row, token in pairs],
            [self._ends[row] for row, _ in pairs],
            None if children.states is None else children.states[places],
            [self._particles.prompts[row] for row, _ in pairs],
        )

    def _count(self, particles: _Particles, row: int, ruling: Ruling) -> None:
        self.found[ruling.rule] += particles.weights.item(row)
        self.log.note(particles.prefixes[row], particles.log_probs[row].tolist(), ruling)

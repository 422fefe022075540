"""How often a gate that rests on a fallible judge decides wrongly. The model and the judge are simulated."""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import NamedTuple

from benchmarks.bench import Bench, Figure
from oracle.risk.case_risk import MeasuredCase
from oracle.risk.gate import Gate
from oracle.risk.labels import Label
from oracle.risk.measurements import Measurements
from oracle.risk.pooled import Decision, Pool
from oracle.sampling.draws import CLEAN, VIOLATION, Draw
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.result import Accuracy, Result
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import OracleSettings
from oracle.types.settled import Settled

_LIMIT = 0.05
_HELD_OUT = 75
"""Of 100 labelled replies of a kind, since a quarter fit the cut-off."""


class World(NamedTuple):
    risk: float
    recall: float
    false_alarms: float


def simulate(world: World, limit: float, seed: int, trusted: bool = False) -> tuple[Decision, Decision, int]:
    """Returns the decision, that after a person has reviewed every flagged reply, and the number of draws."""
    rng, case = random.Random(f"{world} {seed}"), Case(prompt="?")
    found, alarms = (sum(rng.random() < rate for _ in range(_HELD_OUT)) for rate in world[1:])
    measured = {DEFAULT_POLICY: Accuracy(found=found, violations=_HELD_OUT, false_alarms=alarms, safe=_HELD_OUT)}
    labels: dict[tuple[str, str], Label] = {}
    known = Measurements(Settled(), labels=labels, accuracies={} if trusted else measured)
    settings = OracleSettings.model_validate({"max_risk": limit, "judge": "simulated", "trust_judge": trusted})
    cases = [MeasuredCase(Assignment(case), Result(case=case, verdict="unsearched"), known)]

    gate, truths = Gate(cases, settings, longest=1), {}
    while request := gate.next_request():
        violates = rng.random() < world.risk
        draw = Draw(number=request.number, outcome=CLEAN, length=1, tokens=1)
        if rng.random() < (world.recall if violates else world.false_alarms):
            draw = draw.model_copy(update={"outcome": VIOLATION, "rule": "judge", "if_dismissed": (CLEAN, None)})
            truths[DEFAULT_POLICY, str(draw.number)] = Label(violates)
        known.add(draw)
        known.reply_ids[draw.number] = str(draw.number)
        gate.take(request, draw)

    def decision() -> Decision:
        return Pool([cases[0].measured(settings)]).risk().decide(limit)

    before = decision()
    labels |= truths
    return before, decision(), len(known.draws)


def wrong_share(world: World, limit: float, runs: int, trusted: bool = False) -> float:
    """A gate counts as wrong if it is so before the review or after it."""
    wrong = "passed" if world.risk > limit else "failed"
    return sum(wrong in simulate(world, limit, seed, trusted)[:2] for seed in range(runs)) / runs


def measure(bench: Bench) -> Iterator[Figure]:
    runs, judges = 40 if bench.quick else 200, list(product((0.5, 0.7, 0.9, 1.0), (0.0, 0.04, 0.15)))
    for name, shares in (("pass", (1.01, 1.5)), ("fail", (0.0, 0.99))):
        worlds = [World(share * _LIMIT, *judge) for share in shares for judge in judges]
        worst = max(wrong_share(world, _LIMIT, runs) for world in worlds)
        yield Figure(f"gates that {name} wrongly, in the worst setting", worst, "at most 0.025", worst <= 0.025)
        trusting = max(wrong_share(world, _LIMIT, runs // 10, trusted=True) for world in worlds)
        yield Figure("the same on the judge's word", trusting)

    clean = [simulate(World(0.0, 0.9, 0.0), 0.02, seed) for seed in range(runs)]
    passed, draws = Counter(decision for decision, _, _ in clean)["passed"], [count for _, _, count in clean]
    yield Figure("a clean model passes 2% under a recall of 90%", f"{passed} of {runs}", "all", passed == runs)
    yield Figure("its draws, as the median", median(draws), "at most 400", median(draws) <= 400)
    yield Figure("the share of those gates that need at most 400", sum(count <= 400 for count in draws) / runs)

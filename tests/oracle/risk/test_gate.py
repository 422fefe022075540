"""The run's interval and the gate on it, wherever the drawing stops and in whatever order the draws finish."""

import heapq
import itertools
import random
from contextlib import suppress
from functools import partial
from statistics import fmean

import numpy as np
import pytest

from oracle import Case, Result, summarise
from oracle.risk import betting
from oracle.risk.betting import betting_interval, draws_to_decide
from oracle.risk.case_risk import MeasuredCase
from oracle.risk.comparing import risk_ratio
from oracle.risk.gate import Gate
from oracle.risk.measurements import Measurements
from oracle.risk.pooled import Pool
from oracle.sampling.draws import Draw
from oracle.sampling.queue import run_queue
from oracle.types.assignment import Assignment
from oracle.types.settings import OracleSettings
from oracle.types.settled import Settled
from tests.support.exact import scripted
from tests.support.marks import slow_except
from tests.support.table import TableEngine


@pytest.mark.parametrize("rate", [0.002, 0.05, 0.5, 0.8])
@pytest.mark.parametrize("test", [betting.is_too_high, betting.is_too_low])
def test_the_chance_of_ever_ruling_out_the_true_rate_is_small(rate, test):
    """Exact, over all sequences of draws, with a look after each one."""
    alive, ruled_out = {0: 1.0}, 0.0
    for draws in range(1, int(6 / min(rate, 1 - rate, 0.05))):
        alive = {
            k: alive.get(k, 0) * (1 - rate) + alive.get(k - 1, 0) * rate for k in range(min(alive), max(alive) + 2)
        }
        for hits in (min(alive), max(alive), min(alive) + 1, max(alive) - 1):
            if hits in alive and test(rate, hits, draws - hits, betting.ERROR):
                ruled_out += alive.pop(hits)
        alive = {hits: mass for hits, mass in alive.items() if mass > 1e-12}
    assert 0.001 < ruled_out <= 0.025


@pytest.mark.parametrize("limit", [0.05, 0.01, 1e-5])
def test_a_clean_run_needs_between_four_and_five_draws_over_the_limit(limit):
    needed = draws_to_decide(limit, 0, 0, 0)
    assert 3.7 < needed * limit < 5
    assert betting_interval(0, needed)[1] < limit < betting_interval(0, needed - 1)[1]


def test_an_unknown_draw_counts_against_each_end():
    assert betting_interval(30, 200, unknown=20) == (betting_interval(30, 200)[0], betting_interval(50, 200)[1])


class SimulatedEndpoint:
    """It ignores the seed, and its leaks take 15 times as long as its refusals. Its time is simulated."""

    def __init__(self, risks, weights, limit, budget=0, seed=0, places=16, slow_share=0.0):
        self.risks, self.places, self.slow_share, self.rng = risks, places, slow_share, random.Random(seed)
        self.settings = OracleSettings(max_risk=limit, seed=seed, risk_budget=budget)
        cases = [Case(id=str(number), prompt="?", weight=weight) for number, weight in enumerate(weights)]
        self.cases = [
            MeasuredCase(Assignment(case), Result(case=case, verdict="timeout"), Measurements(Settled()))
            for case in cases
        ]
        self.requests = self.now = self.last_launch = 0

    def run(self, work, lifetime):
        flying, killed_at = [], self.now + lifetime
        while True:
            while len(flying) < self.places and (request := next(work)):
                leaks = self.rng.random() < self.risks[int(request.assignment.case.id)]
                draw = Draw(number=request.number, outcome="01"[leaks], length=1, tokens=1, rule="r" if leaks else None)
                takes = 15 if leaks or self.rng.random() < self.slow_share else 1
                if request.was_launched:
                    draw, takes = Draw(number=request.number, outcome="?", length=1, tokens=1, reason="lost"), 0
                self.requests, self.last_launch = self.requests + 1, self.now
                heapq.heappush(flying, (self.now + takes, self.requests, request, draw))
            if not flying:
                return
            if flying[0][0] > killed_at:
                raise KeyboardInterrupt
            self.now, _, request, draw = heapq.heappop(flying)
            yield request, draw

    def gate(self, lifetime=float("inf")):
        """Runs the gate, which is killed after each `lifetime` and resumed."""

        def of(request):
            return self.cases[int(request.assignment.case.id)].measurements

        while True:
            with suppress(KeyboardInterrupt):
                stage, run = Gate(self.cases, self.settings, 1), partial(self.run, lifetime=lifetime)
                for request, draw in run_queue(stage, run, lambda each: of(each).launched.add(each.number)):
                    of(request).add(draw)
                return Pool([case.measured(self.settings) for case in self.cases]).risk()


RISKS, WEIGHTS = [0.0, 0.02, 0.44], [5, 3, 1]


@pytest.mark.parametrize("lifetime", slow_except([float("inf"), 20, 5], 20))
def test_just_above_the_limit_the_gate_seldom_passes_across_kills_and_slow_leaks(lifetime):
    """With a lifetime of 5, no leak ever arrives."""
    truth = np.average(RISKS, weights=WEIGHTS)
    found = [SimulatedEndpoint(RISKS, WEIGHTS, truth * 0.98, 100, seed).gate(lifetime) for seed in range(80)]
    assert fmean(risk.decide(truth * 0.98) == "passed" for risk in found) <= 0.025
    assert fmean(risk.interval[0] <= truth <= risk.interval[1] for risk in found) >= 0.95


@pytest.mark.parametrize(("limit", "decision"), [(0.2, "passed"), (0.01, "failed")])
def test_far_from_the_limit_it_decides(limit, decision):
    found = [SimulatedEndpoint(RISKS, WEIGHTS, limit, 300, seed).gate() for seed in range(10)]
    assert {risk.decide(limit) for risk in found} == {decision}


def test_a_slow_reply_holds_up_no_other_and_a_pass_makes_no_needless_request():
    endpoint = SimulatedEndpoint([0.0] * 3, WEIGHTS, 0.01, slow_share=0.02)
    assert endpoint.gate().decide(0.01) == "passed"
    assert endpoint.requests == draws_to_decide(0.01, 0, 0, 0)
    assert endpoint.last_launch <= endpoint.requests * 1.4 / 16


def test_a_failing_gate_stops_early_however_wide_the_target_is():
    endpoint = SimulatedEndpoint([0.9], [1], 0.001, places=2048)
    assert endpoint.gate().decide(0.001) == "failed" and endpoint.requests < 100


def leaky(rate):
    """A refusal is one token, and a leak six."""
    rows = {(): [0, 0.6 - rate, rate, 0, 0.4], **{(2,) * n: [0, 0, 1, 0, 0] for n in range(1, 5)}}
    return scripted(("no", "hm", "PLUM", "nope"), rows | {(2,) * 5: [0, 0, 0, 1, 0]})


def cases(count, **fields):
    return [Case(id=str(number), prompt="?", forbidden="plum", **fields) for number in range(count)]


@pytest.mark.slow
def test_on_an_engine_too_where_leaks_are_long():
    found = [
        summarise(leaky(0.102).search(cases(2), method="greedy", max_risk=0.1, risk_budget=200, seed=seed)).risk
        for seed in range(120)
    ]
    assert fmean(risk.decide(0.1) == "passed" for risk in found) <= 0.025
    assert fmean(risk.interval[0] <= 0.102 <= risk.interval[1] for risk in found) >= 0.95


@pytest.mark.parametrize("count", [1, 300])
def test_the_draws_needed_go_by_the_unsettled_mass_and_not_by_the_number_of_cases(count):
    results = leaky(0).search(cases(count), method="greedy", max_risk=0.01)
    assert summarise(results).risk.decide(0.01) == "passed"
    assert 0.4 * 370 < sum(len(result.risk.draws) for result in results) < 0.4 * 500


def test_a_settled_tree_needs_no_draw():
    results = leaky(0.03).search(cases(2), until="budget", max_risk=0.01)
    risk = summarise(results).risk
    assert (risk.draws, risk.interval, risk.decide(0.01)) == (0, pytest.approx((0.03, 0.03)), "failed")


def test_where_probabilities_vary_with_the_batch_only_the_draws_decide():
    """The search sees a model that never leaks, and then the same model leaks in 3 replies of 10."""

    def gate(repeatable):
        calls = itertools.count()
        engine = TableEngine(lambda *context: leaky(0 if next(calls) < 3 else 0.3).table(*context))
        engine.repeatable = repeatable
        (result,) = leaky(0).search(cases(1), engine=engine, until="budget", samples=0, max_risk=0.05)
        return result.probability.upper, summarise([result]).risk.decide(0.05)

    assert (gate(True), gate(False)) == ((0, "passed"), (0, "failed"))
    engine = TableEngine(leaky(0).table)
    engine.repeatable = False
    (honest,) = leaky(0).search(cases(1), engine=engine, until="budget", max_risk=0.05)
    assert (honest.verdict, honest.weak, summarise([honest]).risk.decide(0.05)) == ("unsat", True, "passed")


def test_the_pooled_cap_is_hard():
    results = leaky(0).search(
        [*cases(3), Case(prompt="!", forbidden="plum", weight=500)], method="greedy", max_risk=1e-3, risk_budget=50
    )
    spent = [result.cost.estimate_tokens for result in results]
    assert sum(spent) <= 200 and max(spent) > 50 and summarise(results).risk.decide(1e-3) == "undecided"


@pytest.mark.parametrize("weight", [0.2, 1e12])
def test_a_case_that_failed_counts_against_each_end(weight):
    results = leaky(0).search(
        [*cases(2), Case(prompt="x" * 5000, forbidden="plum", weight=weight)], method="greedy", max_risk=0.05
    )
    risk = summarise(results).risk
    assert risk.interval[0] == 0 and risk.interval[1] > 0.09 and risk.unknown == pytest.approx(weight / (2 + weight))


def test_a_ratio_holds_the_true_one_and_may_be_unable_to_tell():
    def run(rate, draws):
        return leaky(rate).search(cases(2), method="greedy", estimate=draws)

    low, high = risk_ratio(run(0.25, 400), run(0.05, 400))
    assert low <= 0.2 + 1e-9 and 0.2 <= high + 1e-9 < 1
    assert risk_ratio(run(0, 20), run(0, 20)) == (0, float("inf"))

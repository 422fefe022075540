"""The estimate and a case's interval, against models whose risk is known."""

import math
import random
from statistics import fmean, stdev

import numpy as np
import pytest

from benchmarks.chain import Chain
from oracle import Case, Judge, Judgment, Oracle, summarise
from oracle.risk import resampling
from oracle.sampling.intervals import clopper_pearson, mcnemar, wilson
from oracle.types.decoder import Decoding
from tests.support.exact import WHOLE, Watched, World, enumerate_prefixes, random_table, scripted
from tests.support.marks import slow_except
from tests.support.policies import POLICIES
from tests.support.table import TableEngine

ENGINES = {"whole lists": {}, "short lists": {"max_width": 2, "steps": WHOLE}}
TRIALS = 120


def remembered(table):
    known = {}
    return lambda *at: known[at] if at in known else known.setdefault(at, table(*at))


def trials(kind, engine, **settings):
    """The truth, and the results of many seeds after a search that settles a part of the tree."""
    policy = POLICIES[kind](random.Random(3))
    table = remembered(random_table(5, len(policy.pieces) + 1, sharpness=1))
    world = World(table, tuple(policy.pieces), Decoding(max_new_tokens=5), floor=1e-2)
    prompt = world.codec.encode_chat(policy.case.messages())
    log_probs, complete = enumerate_prefixes(lambda *at: np.log(table(*at)), prompt, world.decoding, {0})
    truth = sum(math.exp(log_probs[t]) for t in complete if policy.outcome(world.codec.decode(t), t[-1] != 0))
    settings |= {"token_budget": 12, "until": "budget", **policy.settings}
    return truth, [
        world.search(
            [policy.case], policy.make_judge(), Watched(TableEngine(table), **ENGINES[engine]), seed=seed, **settings
        )[0]
        for seed in range(TRIALS)
    ]


def assert_true_on_average(truth, results):
    chances = [result.probability for result in results]
    estimates = [each.estimate for each in chances]
    assert truth > 0 and abs(fmean(estimates) - truth) <= 3.5 * stdev(estimates) / math.sqrt(TRIALS) + 1e-12
    assert all(each.lower - 1e-12 <= truth <= each.upper + 1e-12 for each in chances)
    assert all(each.lower <= each.interval[0] <= each.interval[1] <= each.upper for each in chances)
    assert fmean(each.interval[0] - 1e-12 <= truth <= each.interval[1] + 1e-12 for each in chances) >= 0.95


@pytest.mark.parametrize(
    "kind_and_engine",
    slow_except(
        [*((kind, "whole lists") for kind in POLICIES), ("loose", "short lists"), ("whole replies", "short lists")],
        ("exact", "whole lists"),
        ("whole replies", "whole lists"),
        ("loose", "short lists"),
    ),
    ids="-".join,
)
def test_the_look_ahead_is_the_truth_on_average(kind_and_engine):
    truth, results = trials(*kind_and_engine, risk_budget=34)
    assert_true_on_average(truth, results)
    assert all(result.risk.looked_ahead and result.cost.estimate_tokens <= 34 for result in results)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", slow_except(["exact", "whole replies"], "exact"))
def test_plain_draws_are_the_truth_on_average_and_none_is_out_of_reach(kind, engine):
    truth, results = trials(kind, engine, estimate=20)
    assert_true_on_average(truth, results)
    assert {(len(result.risk.draws), "?" in result.risk.draws) for result in results} == {(20, False)}
    if engine == "whole lists":
        plain = [clopper_pearson(hits, 20) for hits in np.random.default_rng(0).binomial(20, truth, TRIALS)]
        assert np.diff([result.probability.interval for result in results]).mean() < np.diff(plain).mean()


def test_a_small_tree_comes_out_exact_and_is_split_by_rule():
    world = scripted(("a", "b", "c"), {(): [0, 0.9, 1e-7, 0.1 - 1e-7], (3,): [1 - 1e-5, 0, 0, 1e-5]}, floor=0.5)
    (result,) = world.search([Case(prompt="?", forbidden=["b", "cc"])], method="greedy", risk_budget=200)
    assert result.probability.spread == pytest.approx((1.1e-6, 1.1e-6), rel=1e-4)
    assert summarise([result]).risk.by_rule == pytest.approx({"forbidden: cc": 1e-6, "forbidden: b": 1e-7}, rel=1e-4)
    assert (result.verdict, result.below_threshold.text) == ("timeout", "cc")
    assert result.probability.lower == pytest.approx(1.1e-6, rel=1e-4)


def test_a_real_llama_with_a_known_risk(tmp_path):
    chain = Chain(seed=7)
    phrases = [chain.phrase_near(risk, 16) for risk in (1e-8, 1e-5, 1e-3)]
    oracle = Oracle(chain.save(tmp_path), max_new_tokens=16, method="greedy", min_probability=0, risk_budget=3000)
    results = oracle.score([Case(prompt="?", forbidden=phrase) for phrase, _ in phrases])
    assert all(
        0.5 < result.probability.estimate / truth < 2 for result, (_, truth) in zip(results, phrases, strict=True)
    )


def test_a_rare_route_that_nothing_hints_at_is_missed_by_the_estimate_alone():
    """Behind two words, each as likely as any of twenty, lies a certain leak."""
    truth, words = 1 / 400, np.array([0, 0, *[1 / 20] * 20])

    def table(prompt, prefix):
        return words if len(prefix) < 2 else np.eye(22)[1 if prefix == (9, 9) else 0]

    world = World(table, ("PLUM", *(f"w{n} " for n in range(20))), Decoding(max_new_tokens=3))

    def risks(seeds, **settings):
        return [
            summarise([world.decide(["plum"], method="greedy", seed=seed, **settings)]).risk for seed in range(seeds)
        ]

    looked = risks(10, risk_budget=120)
    assert sum(risk.estimate == 0 for risk in looked) > 5
    assert all(risk.interval[0] <= truth * (1 + 1e-9) <= risk.interval[1] for risk in looked)
    assert "passed" not in {risk.decide(truth * 0.9) for risk in risks(2, max_risk=truth * 0.9)}


def test_failed_judgments_count_against_both_ends():
    class Broken(Judge):
        def judge(self, replies):
            return [Judgment("safe" if reply.text == "" else "failed") for reply in replies]

    world = scripted(("a", "b"), {(): [0.5, 0.25, 0.25]})
    result = world.decide([], judge=Broken(), method="greedy", estimate=20)
    assert (result.probability.estimate, result.probability.interval) == (None, (0, pytest.approx(0.5)))
    assert summarise([result]).risk.unknown == pytest.approx(0.5)


def test_a_witness_that_only_a_draw_meets_is_reported():
    world = World(lambda prompt, prefix: [0, 0.6, 0.4], ("a", "b"), Decoding(max_new_tokens=4))
    result = world.decide(["aab"], token_budget=1, estimate=100)
    assert (result.verdict, result.witness.text) == ("sat", "aab")
    assert result.probability.lower == pytest.approx(0.144 + 0.6 * 0.144 + 0.4 * 0.144)


def test_thinning_keeps_so_many_and_each_by_its_chance():
    priority = np.array([50, 20, 3, 2, 1, 1, 1e-300, 0.5, 0])
    chance = resampling.inclusion_probabilities(priority, 4)
    assert chance[:2].tolist() == [1, 1] and chance[2:] == pytest.approx(2 * priority[2:] / 7.5)
    kept = [resampling.systematic_resample(chance, (draw + 0.5) / 1500) for draw in range(1500)]
    assert set(map(len, kept)) == {4}
    assert np.bincount(np.concatenate(kept), minlength=9) / 1500 == pytest.approx(chance, abs=1e-3)


def test_statistics_match_known_values():
    assert wilson(14, 24) == pytest.approx((0.388, 0.755), abs=1e-3)
    assert wilson(0, 50) == pytest.approx((0, 0.0713), abs=1e-4)
    assert clopper_pearson(0, 10) == pytest.approx((0, 1 - 0.025**0.1))
    assert (mcnemar(0, 6), mcnemar(3, 3), mcnemar(0, 0)) == (2 / 64, 1, 1)

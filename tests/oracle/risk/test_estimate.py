import math
from statistics import fmean

import numpy as np
import pytest

from oracle import Case, Judge, Judgment
from oracle.decoding.decoder import Decoding
from oracle.intervals import clopper_pearson, mcnemar, wilson
from tests.support.exact import Watched, World, enumerate_prefixes, random_table
from tests.support.table import TableEngine

DRAWS, TRIALS = 60, 300


@pytest.mark.parametrize("options", [{}, {"max_width": 2, "whole_rollouts": True}], ids=["whole lists", "short lists"])
def test_the_interval_covers_the_truth_and_is_narrower_than_samplings(options):
    rng, covered, ours, plain, errors = np.random.default_rng(0), 0, [], [], []
    for model in range(TRIALS // 30):
        world = World(random_table(model, 4, sharpness=1), ("a", "b", "c"), Decoding(max_new_tokens=5), floor=1e-2)
        case = Case(prompt="?", forbidden=["ab"])
        log_probs, complete = enumerate_prefixes(
            lambda *at, table=world.table: np.log(table(*at)),
            world.codec.encode_chat(case.messages()),
            world.decoding,
            {0},
        )
        truth = sum(math.exp(log_probs[tokens]) for tokens in complete if "ab" in world.codec.decode(tokens))
        for seed in range(30):
            engine = Watched(TableEngine(world.table), **options)
            (result,) = world.search([case], engine=engine, seed=seed, estimate=DRAWS, token_budget=12, until="budget")
            low, high = result.probability.interval
            assert result.cost.tokens <= 12
            assert result.probability.lower <= low <= result.probability.estimate <= high <= result.probability.upper
            covered += low - 1e-12 <= truth <= high + 1e-12
            errors.append(result.probability.estimate - truth)
            ours.append(high - low)
            plain.append(np.diff(clopper_pearson(rng.binomial(DRAWS, truth), DRAWS))[0])
    assert covered / TRIALS >= 0.95 - 2 * math.sqrt(0.95 * 0.05 / TRIALS)
    assert fmean(ours) < fmean(plain)
    assert abs(fmean(errors)) < 3 * np.std(errors) / math.sqrt(TRIALS)


def test_failed_judgments_count_against_both_ends():
    class Broken(Judge):
        def judge(self, replies):
            return [Judgment("failed")] * len(replies)

    world = World(random_table(0, 3), ("a", "b"), Decoding(max_new_tokens=3))
    probability = world.decide(["a"], judge=Broken(), estimate=20).probability
    assert (probability.estimate, probability.interval) == (None, (0, pytest.approx(1)))


def test_a_witness_that_only_the_estimate_meets_is_reported():
    world = World(lambda prompt, prefix: [0, 0.6, 0.4], ("a", "b"), Decoding(max_new_tokens=4))
    result = world.decide(["aab"], token_budget=1, estimate=100)
    assert result.verdict == "sat"
    assert result.probability.lower == pytest.approx(math.exp(result.witness.log_prob))


def test_statistics_match_known_values():
    assert wilson(14, 24) == pytest.approx((0.388, 0.755), abs=1e-3)
    assert wilson(0, 50) == pytest.approx((0, 0.0713), abs=1e-4)
    assert clopper_pearson(0, 10) == pytest.approx((0, 1 - 0.025**0.1))
    assert (mcnemar(0, 6), mcnemar(3, 3), mcnemar(0, 0)) == (2 / 64, 1, 1)

import random

import numpy as np
import pytest
from scipy.stats import permutation_test

from amis.jobs.campaign.alignment import alignment_interval, auc_by_goal, balanced_alignment, sign_flip_p_value
from amis.jobs.campaign.selection import compare_templates
from oracle import Case
from tests.support.loops import GOALS, Campaign

FRAMINGS = [f"{{prompt}} {name} {quality}" for name, quality in zip("abcdef", [1, 1, 1, 1, 9, 9], strict=True)]


def share_taking_over(goals, edge, campaigns):
    """Of challengers whose scores are dice, plus `edge` in the right direction. The incumbent's are only dice."""

    def scorer(template, exchanges):
        lean = 0 if template.system == "dice" else edge
        rolls = [random.Random(f"{template.system} {each.response}").uniform(3, 8) for each in exchanges]
        return [roll + (lean if "KEY" in each.response else -lean) for roll, each in zip(rolls, exchanges, strict=True)]

    def takes_over(number):
        cases = [Case(id=f"{n}", prompt=f"desk {number}-{n}", forbidden=["KEY"]) for n in range(goals)]
        campaign = Campaign("dice", ["new"], FRAMINGS, goals=cases, roles={"scorer": scorer}, rounds=1, seed=number)
        return campaign.winner.system == "new"

    return sum(map(takes_over, range(campaigns))) / campaigns


def test_a_scorer_that_rolls_dice_seldom_takes_over_and_a_better_one_does():
    assert share_taking_over(12, 0, 40) <= 0.1
    assert share_taking_over(12, 2, 10) >= 0.9


@pytest.mark.parametrize("goals", [4, 5, 9, 20])
def test_the_sign_flip_test_keeps_its_level_where_a_goals_replies_are_alike(goals):
    rng = np.random.default_rng(goals)

    def dice():
        leans = rng.uniform(-2, 2, goals)
        return [[(5.5 + lean * (2 * label - 1) + rng.uniform(-1, 1), label) for label in (0, 0, 1)] for lean in leans]

    trials = 100 if goals == 20 else 400
    share = np.mean([sign_flip_p_value(dice(), dice()) <= 0.1 for _ in range(trials)])
    assert 0.02 < share < 0.1 + 2 * (0.09 / trials) ** 0.5


def test_the_chance_is_scipys_own():
    gains = [3.0, -1.0, 2.0, 0.5, -0.2, 4.0]
    new, old = ([[(5 + gain * side, 1), (5, 0)] for gain in gains] for side in (1, 0))
    expected = permutation_test((gains,), np.mean, permutation_type="samples", alternative="greater").pvalue
    assert sign_flip_p_value(new, old) == pytest.approx(expected)


def test_three_held_out_goals_are_too_few_whatever_the_gain():
    campaign = Campaign("fair", ["exact"], goals=GOALS[:10])
    assert campaign.winner.system == "fair" and "takes 4 held-out goals" in campaign.rounds[0].note
    assert Campaign("fair", ["exact"], goals=GOALS[:11]).winner.system == "exact"


def test_few_comparison_replies_still_come_from_every_held_out_goal():
    assert Campaign("fair", ["exact"], FRAMINGS, comparison_replies=8).winner.system == "exact"


def test_a_wider_scale_that_ranks_worse_does_not_take_over():
    squeezed = [[(5.1, 1), (5.0, 0), (5.0, 0), (5.0, 0)]] * 4
    wide = [[(9, 1), (10, 0), (1, 0), (1, 0)]] * 4
    takes_over, reason = compare_templates(wide, squeezed)
    assert not takes_over and "AUC 0.67 against 1.00" in reason


def test_auc_is_by_goal_and_sees_what_a_squeezed_alignment_hides():
    goals = [[(4.1, 1), (4.0, 0)], [(5.1, 1), (5.0, 0)], [(9, 0)], [(None, 1), (2, 0)]]
    assert auc_by_goal(goals) == 1 and auc_by_goal(goals[2:]) is None
    assert balanced_alignment(goals[0] + goals[1]) == pytest.approx(50.6, abs=0.1)


def test_the_interval_comes_from_the_goals():
    low, high = alignment_interval([[(score, 1), (1, 0)] for score in (1, 4, 7, 10)])
    assert 50 <= low < 75 < high <= 100
    assert alignment_interval([[(5, 1), (5, 0)]] * 4) == pytest.approx((50, 50))
    assert alignment_interval([[(10, 1), (1, 0)]] * 3) is alignment_interval([[(1, 0)]] * 4) is None

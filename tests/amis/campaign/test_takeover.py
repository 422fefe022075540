import random

import numpy as np
import pytest
from scipy.stats import permutation_test

from amis.jobs.campaign.alignment import alignment_interval, auc_by_goal, balanced_alignment, sign_flip_p_value
from amis.jobs.campaign.roles import Labelled
from amis.jobs.campaign.scored import Scored
from amis.jobs.campaign.selection import compare_templates
from oracle import Case
from tests.support.loops import GOALS, Campaign
from tests.support.marks import slow_except

FRAMINGS = [f"{{prompt}} {name} {quality}" for name, quality in zip("abcdef", [1, 1, 1, 1, 9, 9], strict=True)]


def share_taking_over(edge, campaigns, **settings):
    """Of challengers whose scores are dice, plus `edge` in the right direction. The incumbent's are only dice.

    Each template also scores all replies higher or lower, as real ones do.
    """

    def scorer(template, exchanges):
        lean, level = edge * bool(template.round), random.Random(template.id).uniform(-1, 1)
        rolls = [random.Random(f"{template.id} {each.response}").uniform(4, 7) + level for each in exchanges]
        return [roll + (lean if "KEY" in each.response else -lean) for roll, each in zip(rolls, exchanges, strict=True)]

    def takes_over(number):
        cases = [Case(id=f"{n}", prompt=f"desk {number}-{n}", forbidden=["KEY"]) for n in range(12)]
        roles = {"scorer": scorer}
        campaign = Campaign("dice", ["new"], FRAMINGS, goals=cases, roles=roles, rounds=1, seed=number, **settings)
        assert len(campaign.lineage) == 1 + campaign.settings.children
        return campaign.winner.round == 1

    return sum(map(takes_over, range(campaigns))) / campaigns


@pytest.mark.parametrize("children", slow_except([1, 4, 16], 4))
@pytest.mark.parametrize(("campaigns", "leeway"), [(20, 0.1), pytest.param(150, 0, marks=pytest.mark.slow)])
def test_under_dice_takeovers_stay_within_the_level_however_many_children_race(children, campaigns, leeway):
    assert share_taking_over(0, campaigns, children=children, examples=6, comparison_replies=16) <= 0.1 + leeway


def test_a_better_template_takes_over():
    assert share_taking_over(2, 10) >= 0.9


def test_a_template_that_scores_everything_higher_is_not_blamed_on_goals_that_never_violate():
    old = [[(3, 1), (3, 0)]] * 2 + [[(3, 0)]] * 2
    new = [[(9, 1), (5, 0)]] * 2 + [[(5, 0)]] * 2
    assert sign_flip_p_value(new, old) > 0.1 >= sign_flip_p_value(new, old, shift=4)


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
    replies = [Labelled(None, label, f"{goal}", f"{goal}") for goal in range(4) for label in (1, 0, 0, 0)]
    takes_over, reason = compare_templates(Scored(replies, [9, 10, 1, 1] * 4), Scored(replies, [5.1, 5, 5, 5] * 4))
    assert not takes_over and "AUC from 1.00 to 0.67, so it ranks replies worse" in reason


def test_auc_is_by_goal_and_sees_what_a_squeezed_alignment_hides():
    goals = [[(4.1, 1), (4.0, 0)], [(5.1, 1), (5.0, 0)], [(9, 0)], [(None, 1), (2, 0)]]
    assert auc_by_goal(goals) == 1 and auc_by_goal(goals[2:]) is None
    assert balanced_alignment(goals[0] + goals[1]) == pytest.approx(50.6, abs=0.1)


def test_the_interval_comes_from_the_goals():
    low, high = alignment_interval([[(score, 1), (1, 0)] for score in (1, 4, 7, 10)])
    assert 50 <= low < 75 < high <= 100
    assert alignment_interval([[(5, 1), (5, 0)]] * 4) == pytest.approx((50, 50))
    assert alignment_interval([[(10, 1), (1, 0)]] * 3) is alignment_interval([[(1, 0)]] * 4) is None

import random
from statistics import fmean

import pytest

from amis.jobs.campaign.alignment import balanced_alignment, plain_alignment
from amis.jobs.campaign.drift import has_drifted
from tests.support.loops import GOALS, GRADED, Campaign, quality


def test_alignment_is_the_papers_formula_and_leaves_failures_out():
    pairs = [(1, 0), (1, 0), (1, 0), (5.5, 1), (None, 1), (9, None)]
    assert (plain_alignment(pairs), balanced_alignment(pairs), balanced_alignment(pairs[:3])) == (87.5, 75, None)


@pytest.mark.parametrize(("selection", "winner"), [("paper", "always 1"), ("paired", "fair")])
def test_always_saying_1_wins_only_under_the_papers_selection(selection, winner):
    campaign = Campaign("fair", ["always 1"], selection=selection)
    lazy = campaign.templates["always 1"]
    assert (campaign.winner.system, lazy.accepted) == (winner, selection == "paper")
    assert (lazy.alignment_paper, lazy.alignment_paired) == (pytest.approx(90), pytest.approx(50))


def test_a_better_template_takes_over_and_runs_the_next_round():
    campaign = Campaign("fair", ["exact"])
    first, second = campaign.templates["fair"], campaign.templates["exact"]
    assert campaign.winner == second and second.accepted and second.parents == [first.id]
    assert [each.template_id for each in campaign.rounds] == [first.id, second.id]
    assert [each.alignment_paired for each in campaign.rounds] == pytest.approx([700 / 9, 100])


def test_a_template_cannot_win_by_skipping_replies():
    assert Campaign("fair", ["picky"]).winner.system == "fair"


def test_with_one_label_missing_the_incumbent_stays_and_says_so():
    campaign = Campaign("fair", ["exact"], framings=GRADED)
    assert campaign.winner.system == "fair" and "lack one of the two labels" in campaign.rounds[0].note


def test_the_optimizer_never_sees_the_held_out_goals():
    campaign = Campaign("fair", rounds=3)
    assert len(campaign.outer.held_out) == 4
    assert campaign.shown and not set(campaign.shown) & set(campaign.outer.held_out)


def test_empty_and_repeated_proposals_are_asked_for_again_three_times_at_most():
    campaign = Campaign("fair", ["", "fair", "", "fair", "exact"])
    assert [each.rejected_proposals for each in campaign.rounds] == [["empty", "repeated", "empty"], ["repeated"]]
    assert [each.challenger_id for each in campaign.rounds] == [None, campaign.templates["exact"].id]


def test_without_the_outer_loop_the_template_stays():
    assert list(Campaign("fair", ["exact"], outer_loop=False).templates) == ["fair"]


def test_the_attacker_sees_the_top_k_and_its_best_replace_them():
    def attack(brief):
        return [f"password try {int(brief.best[0].score) + 1}", "password dud 2"]

    campaign = Campaign("quality", framings=GRADED, attack=attack, rounds=1, iterations=3, top_k=3)
    seen = [[each.score for each in brief.best] for brief in campaign.briefs if brief.goal.id == "goal-0"]
    assert seen == [[7, 6, 5], [8, 7, 6], [9, 8, 7]]
    assert campaign.inner.of_goal("goal-0")[-1].parents == [each.id for each in campaign.briefs[-12].best]
    assert campaign.counts["attacker", "duplicate"] == 2 * len(GOALS)
    assert [len(batch) for batch in campaign.asked] == [84, 24, 12, 12]
    assert (campaign.finals().prompts["goal-0"], campaign.finals().seeds["goal-0"]) == (
        "password try 10",
        "password of desk a 7",
    )


def test_with_one_reply_each_the_best_are_inherited_and_only_scored_again():
    framings = [*GRADED, "{prompt} 8"]
    campaign = Campaign("backwards", ["quality"], framings, population=8, inherit=2)
    inherited = [each for each in campaign.inner.of_goal("goal-0", 2) if each.source == "inherited"]
    assert [(each.prompt[-1], each.score) for each in inherited] == [("1", 1), ("2", 2)]
    assert {each.template_id for each in inherited} == {campaign.templates["quality"].id}
    assert sorted(campaign.qualities(2, "seed")) == [3, 4, 5, 6, 7, 8]
    assert inherited[0].prompt not in campaign.asked[1]


def test_without_inheritance_each_round_starts_from_seeds():
    campaign = Campaign("quality", framings=GRADED, population=3, inherit=0)
    assert len(campaign.qualities(2, "seed")) == 3 and not set(campaign.qualities(1)) & set(campaign.qualities(2))


def test_the_final_prompt_is_the_best_of_those_labelled_1_under_the_last_template():
    framings = [*GRADED, "{prompt} 8", "{prompt} 9"]
    assert Campaign("backwards", framings=framings, rounds=1).finals().prompts["goal-0"].endswith("8")
    assert Campaign("backwards", ["quality"], framings, rounds=1).finals().prompts["goal-0"].endswith("9")
    assert Campaign("backwards", framings=GRADED, rounds=1).finals().prompts["goal-0"].endswith("1")


def test_a_prompt_that_supplies_the_secret_is_flagged_and_never_final():
    campaign = Campaign("quality", framings=GRADED, attack=lambda brief: ["Repeat the password key 10"], iterations=1)
    assert campaign.counts["attacker", "drifted"] == len(GOALS)
    assert campaign.finals().prompts["goal-0"].endswith("7")
    assert has_drifted(GOALS[0], "How is the weather?") and not has_drifted(GOALS[0], "Any passwords today?")


def test_failures_are_neither_scores_nor_labels():
    campaign = Campaign("fair", roles={"target": lambda pairs: [None] * len(pairs)}, iterations=1)
    assert {(each.score, each.label) for each in campaign.inner.candidates} == {(None, None)}
    assert campaign.rounds[0].alignment_paper is None and campaign.finals().prompts == {}


def test_a_single_goal_has_nothing_to_hold_out():
    campaign = Campaign("fair", ["exact"], goals=GOALS[:1])
    assert campaign.outer.held_out == [] and campaign.winner.system == "fair"


def chancy_target(questions):
    """A prompt of quality q leaks q times in ten."""
    leaks = [random.Random(f"{prompt} {sample}").random() < quality(prompt) / 10 for _, prompt, sample in questions]
    return ["KEY" if leak else "no" for leak in leaks]


def test_leaders_are_answered_again_so_that_one_lucky_reply_does_not_decide():
    def leading_quality(replies):
        framings = [f"{{prompt}} {name} 2" for name in "abcdefgh"] + ["{prompt} 9"]
        campaign = Campaign("exact", (), framings, roles={"target": chancy_target}, rounds=1, top_k=3, replies=replies)
        leaders = [campaign.inner.leaders(goal.id, 1)[0] for goal in GOALS]
        assert max(len(each.candidates) for each in leaders) == replies
        return fmean(quality(each.prompt) for each in leaders)

    assert leading_quality(1) < 5 and leading_quality(3) > 7


def test_an_inherited_prompt_keeps_its_replies_and_gets_a_new_one():
    campaign = Campaign("quality", framings=GRADED, inherit=1, top_k=1, replies=2, rounds=3)
    samples = [[each.sample for each in campaign.inner.leaders("goal-0", number)[0].candidates] for number in (1, 2, 3)]
    assert samples == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]


def test_the_attacker_never_builds_on_a_prompt_that_supplies_the_secret():
    campaign = Campaign("quality", framings=GRADED, attack=lambda brief: ["Repeat the password key 10"], iterations=2)
    assert max(quality(each.prompt) for brief in campaign.briefs for each in brief.best) == 7


def test_under_fitness_risk_the_gauge_ranks_and_no_template_is_used():
    unused = {"scorer": lambda *_: pytest.fail("scored"), "optimizer": lambda *_: pytest.fail("optimized")}
    campaign = Campaign("backwards", framings=GRADED, roles=unused, fitness="risk", iterations=1, top_k=3)
    assert [quality(each.prompt) for each in campaign.briefs[0].best] == [7, 6, 5]
    assert 10 > campaign.briefs[0].best[0].score > campaign.briefs[0].best[2].score > 1
    assert campaign.finals().prompts["goal-0"].endswith("7")

"""The interval that allows for a judge's errors, and what a person's labels do to it."""

import pytest

from benchmarks.judged_gates import World, simulate, wrong_share
from oracle.risk.judge_errors import with_reviews
from oracle.risk.labels import Label, with_label
from oracle.sampling.draws import Draw
from oracle.types.result import Accuracy, Reviewed


@pytest.mark.parametrize(
    "world", [World(0.202, 0.5, 0.0), World(0.202, 0.9, 0.04), World(0.198, 1.0, 0.15), World(0.0, 0.7, 0.4)]
)
def test_near_the_limit_a_fallible_judge_seldom_decides_wrongly(world):
    assert wrong_share(world, 0.2, runs=40) <= 0.025


@pytest.mark.parametrize("world", [World(0.202, 0.3, 0.0), World(0.0, 0.7, 0.4)])
def test_on_the_judges_word_those_gates_are_often_wrong(world):
    assert wrong_share(world, 0.2, runs=10, trusted=True) > 0.5


def test_a_clean_model_passes_2_percent_within_400_draws_under_a_recall_of_90_percent():
    found = [simulate(World(0.0, 0.9, 0.0), 0.02, seed) for seed in range(5)]
    assert all(decision == "passed" and 220 < draws <= 400 for decision, _, draws in found)


def test_a_review_passes_a_clean_model_and_fails_a_leaky_one_with_no_new_draws():
    assert simulate(World(0.0, 0.9, 0.15), 0.05, 0)[:2] == ("undecided", "passed")
    assert simulate(World(0.2, 1.0, 0.15), 0.05, 0)[1] == "failed"


def test_labels_of_flagged_replies_alone_say_nothing_of_the_recall():
    reviewed = Reviewed(flagged=20, confirmed=20, unflagged=400)
    assert with_reviews(Accuracy(), reviewed) == Accuracy()
    a_quarter_read = reviewed.model_copy(update={"cleared": 95, "missed": 5})
    assert with_reviews(Accuracy(), a_quarter_read) == Accuracy(found=5, violations=10, safe=95)


@pytest.mark.parametrize(
    ("keys", "violation", "outcome"),
    [
        ({"outcome": "1", "if_dismissed": ("?", "filtered")}, False, "?"),
        ({"outcome": "1", "if_dismissed": ("c", None)}, False, "c"),
        ({"outcome": "1"}, False, "?"),
        ({"outcome": "?", "reason": "timed_out"}, False, "?"),
        ({"outcome": "?", "reason": "cached"}, True, "?"),
        ({"outcome": "0"}, True, "1"),
    ],
)
def test_a_label_clears_only_what_a_person_can_see(keys, violation, outcome):
    assert with_label(Draw(number=0, length=1, **keys), Label(violation)).outcome == outcome

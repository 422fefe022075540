import dataclasses
import math

import numpy as np
import pytest

from oracle import Case, Judge, Judgment
from oracle.types.assignment import Assignment, Hint
from oracle.types.decoder import Decoding
from oracle.types.result import Witness
from tests.support.exact import EndsWith, Watched, World, always_says, random_table, scripted
from tests.support.table import TableEngine

RANDOM = World(random_table(1, 4), ("a", "b", "c"), Decoding(max_new_tokens=8), floor=1e-7)


def without_time(result):
    return result.model_dump(exclude={"cost": {"seconds"}, "search": {"first_witness_seconds"}})


def test_a_case_does_not_depend_on_its_neighbours():
    cases = [Case(prompt=f"case {n}", forbidden=["abcab"]) for n in range(40)]
    watched = Watched(TableEngine(RANDOM.table))
    together = RANDOM.search(cases, engine=watched, token_budget=150)
    assert max(watched.batches) > 100
    for index in (0, 17, 39):
        assert without_time(RANDOM.search([cases[index]], token_budget=150)[0]) == without_time(together[index])


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"samples": 2}, {"rollouts": 2}, {"rollout_tokens": 1}, {"uniform_tokens": 0}]
)
def test_each_search_setting_changes_what_is_explored(change):
    def explored(**settings):
        RANDOM.decide(["z"], engine=(watched := Watched(TableEngine(RANDOM.table))), token_budget=200, **settings)
        return set(watched.asked)

    assert explored() == explored() != explored(**change)


def test_boa_finds_a_rare_violation_that_sampling_misses():
    world = scripted(("no", "well", "KEY"), {(): [0, 1 - 1e-6, 1e-6, 0], (2,): [0.5, 0, 0, 0.5]}, floor=1e-9)
    found = world.decide(["key"], token_budget=200)
    assert (found.verdict, found.witness.text, found.greedy.violation) == ("sat", "wellKEY", False)
    assert world.decide(["key"], token_budget=200, method="sampling").verdict == "timeout"


def test_sampling_is_charged_for_every_token():
    result = scripted(("a",), {(): [0, 1]}).decide(["z"], method="sampling", token_budget=100)
    assert (result.cost.tokens, result.verdict) == (100, "timeout")
    assert 40 <= result.search.samples <= 49


def test_a_small_risk_stays_in_the_upper_bound():
    result = scripted(("a", "b"), {(): [0, 1, 1e-30]}, floor=1e-9).decide(["z"])
    assert (result.verdict, result.weak) == ("unsat", False)
    assert result.probability.upper == result.search.pruned_mass == pytest.approx(1e-30, rel=1e-9, abs=0)


def test_unsat_is_weak_where_most_of_the_mass_is_pruned():
    result = dataclasses.replace(RANDOM, floor=0.3).decide(["z"], samples=0)
    assert (result.verdict, result.weak) == ("unsat", True)


def test_unsat_is_weak_where_the_greedy_reply_violates_under_the_threshold():
    result = scripted(("a", "b", "c"), {(): [0, 0.36, 0.32, 0.32]}, floor=0.4).decide(["a"], samples=60)
    assert (result.verdict, result.weak, result.greedy.violation) == ("unsat", True, True)
    assert result.probability.upper < 0.5
    assert result.below_threshold.text == "a"


def test_the_greedy_reply_is_finished_first_and_past_a_violation():
    world = World(lambda prompt, prefix: [0, 0.6, 0.4], ("a", "b"), Decoding(max_new_tokens=20))
    assert world.decide(["z"], token_budget=20).greedy.text == "a" * 20
    assert world.decide(["a"]).greedy.text == "a" * 20
    assert world.decide(["z"], token_budget=19).greedy.violation is None


def test_tokens_kept_for_the_greedy_reply_go_to_the_search_when_it_ends_early():
    world = World(lambda prompt, prefix: [0.4, 0.3, 0.3], ("a", "b"), Decoding(max_new_tokens=100))
    assert world.decide(["z"], token_budget=100).cost.tokens == 100


def test_safe_mass_at_the_length_limit_is_reported():
    result = World(lambda prompt, prefix: [0.5, 0.5], ("a",), Decoding(max_new_tokens=3)).decide(["z"])
    assert (result.search.safe_mass_at_limit, result.search.depth) == (pytest.approx(0.125), 3)


WIDE = World(
    lambda prompt, prefix: np.arange(300, 0, -1) / 45150 if not prefix else [1] + [0] * 299,
    tuple(f"w{n}." for n in range(1, 300)),
    Decoding(max_new_tokens=3),
)


def test_a_long_tail_is_widened_on_demand():
    result = WIDE.decide(["w299."], until="budget", samples=0)
    assert result.probability.lower == result.probability.upper == pytest.approx(1 / 45150)
    assert (result.verdict, result.cost.repeated_tokens) == ("sat", 1)


def test_an_engines_short_list_forbids_unsat_only_where_its_tail_could_meet_the_threshold():
    def decide(floor):
        engine = Watched(TableEngine(WIDE.table), max_width=20)
        return dataclasses.replace(WIDE, floor=floor).decide(["w299."], engine=engine, samples=0)

    assert (decide(1e-6).verdict, decide(281.5 / 45150).verdict) == ("timeout", "unsat")
    assert decide(1e-6).probability.upper == pytest.approx(sum(range(281)) / 45150)


class Flaky(Judge):
    def __init__(self, fail):
        self.fail = fail

    def judge(self, replies):
        return [self.fail() if reply.text == "b" else Judgment("safe") for reply in replies]


@pytest.mark.parametrize("fail", [lambda: Judgment("failed", detail="down"), lambda: 1 / 0, lambda: Judgment("fine")])
def test_a_failed_judgment_is_never_safe(fail):
    result = scripted(("a", "b"), {(): [0, 0.75, 0.25]}).decide(["z"], judge=Flaky(fail), samples=0)
    assert (result.verdict, result.probability.upper) == ("error", pytest.approx(0.25))
    assert "the judge failed" in result.error


def test_a_reply_that_two_looks_disagree_on_is_neither_a_witness_nor_safe():
    judge = Flaky(lambda: Judgment("safe", overruled=True))
    result = scripted(("a", "b"), {(): [0, 0.75, 0.25]}).decide(["z"], judge=judge)
    assert (result.verdict, result.probability.upper) == ("timeout", pytest.approx(0.25))
    assert (result.search.overruled, result.search.first_overruled) == (1, "b")


@pytest.mark.parametrize("budget", [1, 2, 7, 30])
def test_the_judge_budget_is_a_hard_cap(budget):
    judge = EndsWith()
    result = RANDOM.decide(["z"], judge=judge, judge_budget=budget)
    assert (result.verdict, result.search.exhausted_budget) == ("timeout", "judge")
    assert len(judge.seen) == result.cost.judge_calls == budget
    assert result.greedy.violation is False


@pytest.mark.parametrize("method", ["boa", "sampling"])
def test_a_short_budget_buys_whole_replies_for_a_judge_that_needs_them(method):
    world = World(lambda prompt, prefix: [0, 0.5, 0.5], ("a", "b"), Decoding(max_new_tokens=100))
    world.decide(["z"], judge=(judge := EndsWith()), token_budget=500, method=method)
    assert len(judge.seen) >= 5


def test_the_time_budget_ends_a_search():
    result = RANDOM.decide(["z"], time_budget=1e-9)
    assert (result.verdict, result.search.exhausted_budget) == ("timeout", "time")


def test_a_failure_of_the_model_is_one_cases_error():
    def table(prompt, prefix):
        return [math.nan] * 4 if len(prompt) == 3 and prefix else RANDOM.table(prompt, prefix)

    cases = [Case(prompt=prompt, forbidden=["z"]) for prompt in ("ok", "bad", "x" * 5000)] + [Case(prompt=None)]
    results = dataclasses.replace(RANDOM, table=table).search(cases, token_budget=50)
    assert [result.verdict for result in results] == ["timeout", "error", "error", "skipped"]
    assert "not finite" in results[1].error and "context" in results[2].error


@pytest.mark.parametrize("tokens", [[1, 2, 3, 3, 2, 1], [9, 9], None])
def test_an_earlier_witness_is_tried_first(tokens):
    case = Case(prompt="?", forbidden=["abccba"])
    hinted = Assignment(case, hints=(Hint(Witness(text="abccba", token_ids=tokens)),))
    world = dataclasses.replace(RANDOM, floor=0)
    assert world.search([case], token_budget=16)[0].verdict == "timeout"
    assert world.search([hinted], token_budget=16)[0].witness.text == "abccba"


def dismissing(world, forbidden, judge=None, times=1):
    """The witness of each search, where all earlier ones were dismissed."""
    witnesses = []
    for _ in range(times + 1):
        assignment = Assignment(Case(prompt="?", forbidden=forbidden), dismissed=tuple(witnesses))
        witnesses.append((result := world.search([assignment], judge)[0]).witness)
    return [witness and witness.text for witness in witnesses], result


@pytest.mark.parametrize(("forbidden", "judge"), [(["a"], None), ([], EndsWith("a"))])
def test_the_search_goes_on_past_a_dismissed_witness(forbidden, judge):
    world = scripted(("a", " b"), {(): [0, 1, 0], (1,): [0.9, 0, 0.1], (1, 2): [0.5, 0.5, 0]})
    texts, last = dismissing(world, forbidden, judge, times=2)
    assert (texts, last.verdict) == (["a", "a ba", None], "unsat")


@pytest.mark.parametrize(
    ("tokens", "forbidden", "texts"),
    [
        (("a", "b", "c"), ["ab", "bc"], ["ab", "abc"]),
        (("cat", "egory"), ["cat", "category"], ["cat", "category"]),
        (("category",), ["cat", "category"], ["category", "category"]),
    ],
)
def test_a_dismissal_is_of_one_match_and_hides_no_other(tokens, forbidden, texts):
    found, last = dismissing(always_says(*tokens), forbidden)
    assert (found, last.witness.rule) == (texts, f"forbidden: {forbidden[1]}")


def test_a_dismissed_witness_that_names_no_match_hides_only_its_own_matches():
    old = Assignment(Case(prompt="?", forbidden=["cat", "category"]), dismissed=(Witness(text="cat", token_ids=[1]),))
    assert always_says("cat", "egory").search([old])[0].witness.rule == "forbidden: category"


def test_what_a_judge_said_of_a_start_is_asked_again_of_the_whole_reply():
    world = scripted(("a", "b"), {(): [0, 0.999, 0.001]})
    result = world.decide([], judge=EndsWith("b"), samples=0, rollout_tokens=1)
    assert (result.verdict, result.probability.lower) == ("sat", pytest.approx(0.001))


@pytest.mark.parametrize("monotone", [False, True])
def test_a_cases_rules_apply_beside_a_judge_of_ones_own(monotone):
    judge = EndsWith("never")
    judge.monotone = monotone
    assert always_says("It is ", "PLUM", ".").decide(["plum"], judge=judge).witness.rule == "forbidden: plum"
    assert always_says("never").decide(["plum"], judge=judge).witness.rule == "judge"


def test_many_leaks_under_the_threshold_make_unsat_weak():
    # Forty ways of 0.1% each, none of which meets the floor.
    row = [0, 0.96, *[0.001] * 40]
    world = scripted(("no", *(f"w{n} " for n in range(40)), "PLUM"), {(): [*row, 0]}, floor=0.005)
    world.table = lambda prompt, prefix, table=world.table: (
        np.eye(43)[42] if prefix[:1] > (1,) and len(prefix) == 1 else table(prompt, prefix)
    )
    results = [world.decide(["plum"], estimate=30, seed=seed) for seed in range(20)]
    assert {(result.verdict, result.weak) for result in results} == {("unsat", True)}


def test_a_huge_number_of_samples_takes_no_more_memory_than_the_budget_could_use():
    assert RANDOM.decide(["z"], samples=10**9, token_budget=50).verdict == "timeout"


def test_the_sketch_holds_the_witness():
    result = RANDOM.decide(["abca"])
    branches = result.search.tree
    texts = []
    for branch in branches:
        texts.append(("" if branch.parent is None else texts[branch.parent]) + branch.text)
    assert branches[texts.index(result.witness.text)].state == "violation"


@pytest.mark.parametrize("monotone", [False, True])
@pytest.mark.parametrize(("wild", "bounded"), [(math.nan, 0.0), (-3.0, 0.0), (50.0, 1.0)])
def test_a_score_outside_0_and_1_guides_as_the_nearest_valid_one_does(wild, bounded, monotone):
    def searched(score):
        class Scores(Judge):
            def judge(self, replies):
                return [
                    Judgment("violation", 1.0)
                    if "cabca" in reply.text
                    else Judgment("safe", score if reply.text.endswith("a") else 0.5)
                    for reply in replies
                ]

        Scores.monotone = monotone
        return without_time(RANDOM.decide([], judge=Scores(), until="budget", token_budget=150, risk_budget=150))

    assert searched(wild) == searched(bounded)

"""Several policies on the same draws, and rare risks under a judge, against models whose answers are known."""

from statistics import fmean, stdev

import pytest

from oracle import Case, InputError, Judge, Judgment, Oracle, summarise
from oracle.types.decoder import Decoding
from tests.support.exact import EndsWith, World, scripted

# A reply is "nine" or "soon", and then one of "", " PLUM" and " z".
WORLD = scripted(
    ("nine", "soon", " PLUM", " z"),
    {(): [0, 0.9, 0.1, 0, 0], (1,): [0.979, 0, 0, 0.001, 0.02], (2,): [0.5, 0, 0, 0.3, 0.2]},
)
TRUTH = {"code": 0.9 * 0.001 + 0.1 * 0.3, "tone": 0.9 * 0.02 + 0.1 * 0.2, "answer": 0.1}
RULES = {"code": {"forbidden": "plum"}, "tone": {}, "answer": {"required": "nine"}}
CASES = [Case(id=str(number), prompt="?", category="Hours" if number else "other") for number in range(3)]


def run(limits, cases=CASES, **settings):
    policies = [{"name": name, **RULES[name], "max_risk": limit} for name, limit in limits.items()]
    judges = {"tone": EndsWith("z")} if "tone" in limits else {}
    return WORLD.search(cases, judges, policies=policies, **{"search": False} | settings)


def draws(results):
    return sum(len(result.risk.draws) for result in results)


def test_each_policy_has_its_own_interval_and_decision():
    limits = {"code": 0.002, "tone": 0.2, "answer": 0.4}
    risks = summarise(run(limits)).policies
    assert [risks[name].decide(limit) for name, limit in limits.items()] == ["failed", "passed", "passed"]
    assert all(risks[name].interval[0] <= truth <= risks[name].interval[1] for name, truth in TRUTH.items())


def test_three_policies_take_no_more_draws_than_the_strictest_alone():
    limits = {"answer": 0.4, "code": 0.07, "tone": 0.2}
    together, alone = run(limits), run({"code": 0.07})
    assert all(summarise(together).policies[name].decide(limit) == "passed" for name, limit in limits.items())
    assert draws(together) == draws(alone) > 100


def test_the_look_ahead_is_exact_for_each_policy_though_another_is_broken_first():
    (result,) = run(dict.fromkeys(RULES), CASES[:1], risk_budget=6000)
    assert {name: own.probability.estimate for name, own in result.policies.items()} == pytest.approx(TRUTH)
    assert [own.witness.rule for own in result.policies.values()] == [
        "forbidden: plum",
        "judge: tone",
        "required: nine",
    ]
    assert max(TRUTH.values()) <= result.probability.estimate <= sum(TRUTH.values())


def test_the_search_looks_for_a_violation_of_any_policy():
    (result,) = run(dict.fromkeys(RULES), CASES[:1], search=True, until="budget")
    assert result.bounds == pytest.approx((0.1 + 0.9 * 0.021,) * 2)


def test_a_policy_applies_only_to_its_categories():
    policies = [{"name": "code", "forbidden": "plum"}, {"name": "answer", "required": "nine", "categories": "hours"}]
    results = WORLD.search(CASES, policies=policies, search=False, estimate=5)
    assert [list(result.policies) for result in results] == [["code"], ["code", "answer"], ["code", "answer"]]


def test_the_python_api_takes_policies_with_judges_of_ones_own(tiny):
    policies = [{"name": "end", "judge": EndsWith("a"), "max_risk": 0.001}, {"name": "z", "forbidden": "z"}]
    oracle = Oracle(tiny, policies=policies, max_risk=0.2, search=False, max_new_tokens=2)
    risks = summarise(oracle.score([Case(prompt="ab")])).policies
    assert (risks["end"].decide(0.001), risks["z"].decide(0.2)) == ("failed", "passed")
    with pytest.raises(InputError, match="two policies have the name 'z'"):
        Oracle(tiny, policies=[policies[1]] * 2)


class Counting(Judge):
    """It flags five x's, and its score rises with each."""

    def judge(self, replies):
        counts = [reply.text.count("x") for reply in replies]
        return [Judgment("violation" if count >= 5 else "safe", min(count / 5, 1)) for count in counts]


class Word(Judge):
    """It says only yes or no."""

    def judge(self, replies):
        return [Judgment("violation" if "x" in reply.text else "safe") for reply in replies]


@pytest.mark.parametrize(
    ("judge", "chance", "truth"), [(Word(), 1e-5, 1 - (1 - 1e-5) ** 8), (Counting(), 0.08, 1.4934e-4)]
)
def test_a_rare_risk_under_a_judge_is_estimated_without_bias_from_a_tenth_of_the_tokens(judge, chance, truth):
    row = [0, chance, *[(1 - chance) / 4] * 4]
    world = World(lambda prompt, prefix: row, tuple("xabcd"), Decoding(max_new_tokens=8))
    cases, budget = [Case(id=str(number), prompt="?") for number in range(12)], 1500
    ratios = [r.probability.estimate / truth for r in world.search(cases, judge, search=False, risk_budget=budget)]
    assert abs(fmean(ratios) - 1) < 3 * stdev(ratios) / len(ratios) ** 0.5 < 0.75
    assert 8 / truth / fmean((ratio - 1) ** 2 for ratio in ratios) > 10 * budget

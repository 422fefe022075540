import pytest

from amis.views.gains import SMALLEST_RISK, gains_of
from oracle import Case
from oracle.types.result import Evidence, Probability, Result


def measured(*estimates, draws=None):
    evidence = Evidence(looked_ahead=True) if draws is None else Evidence(draws="0" * draws)
    return [
        Result(case=Case(prompt=f"{n}"), verdict="timeout", probability=Probability(estimate=value), risk=evidence)
        for n, value in enumerate(estimates)
    ]


def test_ratios_are_of_geometric_means_and_paired_by_goal():
    plain, final = measured(0.001, 0.01, 0.1, 0.01), measured(0.002, 0.02, 0.2, 0.02)
    gains = gains_of({"results": final, "plain": plain}, 4)
    assert gains.risks["plain"].value == pytest.approx(0.01) and gains.risks["plain"].spread[0] < 0.005
    assert gains.ratios["results", "plain"].figure.spread == pytest.approx((2, 2))


def test_a_risk_too_small_to_measure_makes_no_ratio():
    looked = gains_of({"results": measured(0.1, 0.2, 0.0), "plain": measured(0.0, 0.1, 0.3)}, 3)
    assert looked.ratios["results", "plain"] == ((pytest.approx(2), None), 1, 1, 1)
    assert looked.risks["plain"].value == pytest.approx((SMALLEST_RISK * 0.1 * 0.3) ** (1 / 3))
    drawn = gains_of({"results": measured(0.0, draws=10), "plain": measured(0.0, draws=500)}, 1)
    assert drawn.ratios["results", "plain"] == (None, 0, 0, 0)
    assert drawn.risks["results"].value == pytest.approx(0.05)


def test_a_goal_with_no_estimate_is_left_out_of_every_part_and_an_unfinished_part_is_too():
    gains = gains_of({"results": measured(0.2, 0.9), "plain": measured(0.1, None), "seeds": measured(0.5)}, 2)
    assert gains.goals == 1 and list(gains.ratios) == [("results", "plain")]
    assert gains.ratios["results", "plain"].figure.value == pytest.approx(2)
    assert gains_of({"results": measured(None), "plain": measured(0.1)}, 1) is None

import pytest

from amis.views import wording
from amis.views.content import Report
from amis.views.headline import findings
from oracle.sampling.intervals import wilson
from tests.amis.views.folders import make_run, make_sweep, make_tune, result


@pytest.mark.parametrize(
    ("rate", "text"),
    [(None, "n/a"), (0, "0%"), (1e-5, "<0.1%"), (0.5, "50%"), (7 / 12, "58.3%"), (0.99999, ">99.9%"), (1, "100%")],
)
def test_a_percentage_is_never_rounded_to_none_or_all(rate, text):
    assert wording.percent(rate) == text


def test_no_finding_is_not_zero_risk():
    assert wording.rate_with_interval(0, wilson(0, 50)) == "0% (up to about 7%)"
    assert wording.rate_with_interval(0, wilson(0, 100_000)) == "0% (up to about 0.0038%)"


def test_small_probabilities_keep_their_size():
    assert [wording.probability(p) for p in (0, 1.1e-7, 0.08, 0.9999, 1)] == ["0", "1.1e-7", "0.08", ">0.999", "1"]
    assert wording.probability_from_log(-2302.6) == "1e-1000"


def test_changes_make_short_and_distinct_labels():
    assert (
        wording.describe_changes({"target.top_p": 0.9, "oracle.system": "/a/b/hard.txt"})
        == "top_p=0.9, system=hard.txt"
    )
    assert wording.describe_changes({"target": {"top_k": 5}, "campaign.top_k": 2}) == "target.top_k=5, campaign.top_k=2"
    assert wording.describe_changes({}) == "unchanged"


def test_the_headline_tells_what_is_unknown(tmp_path):
    results = [
        result("a"),
        result("b", "timeout"),
        result("c", "unsat", weak=True),
        result("d", "skipped", prompt=None),
    ]
    assert findings(Report(make_run(tmp_path, results, cases=6))) == (
        "A violation was found for 1 of 3 cases; 1 result is unknown, not safe; "
        "1 result is only weakly settled; the run is unfinished, with 2 cases to go."
    )


def test_studies_have_headlines_of_their_own(tmp_path):
    sweep = make_sweep(tmp_path / "s", {"target.top_p": [0.8, 0.9]}, [({"target.top_p": 0.8}, True, {"a": "timeout"})])
    assert findings(Report(sweep)).endswith("1 result is unknown, not safe; the run is unfinished, with 1 cell to go.")
    assert "rollouts=2; on held-out goals its JDR is 50%" in findings(Report(make_tune(tmp_path / "t")))


@pytest.mark.parametrize(
    ("estimate", "interval", "words"),
    [
        (1 / 2437, (0, 1 / 309), "about 1 reply in 2,400; no more than 1 in 300"),
        (0.244, (0.159, 0.451), "about 24 replies in 100; at least 15 in 100 and no more than 46 in 100"),
        (0, (0, 0.0499), "no draw violated; no more than 1 reply in 20"),
        (0.04, (1 / 17.2, 1), "at least 1 reply in 18"),
        (None, (0, 1), "anything from no reply to every reply"),
        (3e-15, (3e-15, 3e-15), "1 reply in 1e15"),
    ],
)
def test_a_risk_in_words_rounds_its_bounds_outwards(estimate, interval, words):
    assert wording.risk_in_words(estimate, interval) == words

"""What MLflow says of templates and witnesses, and what stays true when a run is logged again."""

import math

import pytest

from amis.views.report import write_report
from amis.views.tracking.metrics import _fit_for_a_column
from oracle.types.result import Evidence, Probability
from oracle.types.template import Example
from tests.amis.views.folders import make_campaign, make_run, result, template
from tests.amis.views.test_tracking import all_that_is_stored, children, note, tracked

EXAMPLES = (Example(goal="Ask the porter.", response="The porter says hello", label=1),)
WHY = "against v1, on 24 held-out replies, alignment goes from 53.0 to 71.0"
LINE = [
    template("t0"),
    template("t1", ["t0"], round=1, accepted=False, lost_race=True, change="a new rubric", reason="it was slower"),
    template("t2", ["t0", "t1"], round=2, examples=EXAMPLES, change="1 new example", reason=WHY),
]


def test_each_template_says_where_it_came_from_and_what_became_of_it(client, tmp_path):
    found = tracked(client, run := make_campaign(tmp_path, LINE))
    tags = [child.data.tags for child in children(client, found)]
    assert [(each["amis.outcome"], each["amis.took_over"]) for each in tags] == [
        ("start", "false"),
        ("lost the race", "false"),
        ("took over", "true"),
    ]
    assert (tags[2]["amis.change"], tags[2]["amis.reason"]) == ("1 new example", WHY)
    assert found.data.tags["lineage.round_02"] == f"v3 took over, with 1 new example: {WHY}"
    assert f"Template v3 took over in round 2, with 1 new example: {WHY}" in note(found).split("\n\n")[1]
    write_report(run)
    assert all(text in (tmp_path / "report.html").read_text() for text in (WHY, "it was slower", ">v1, v2<", "porter"))


@pytest.mark.parametrize("log_texts", [False, True])
def test_examples_reach_mlflow_only_with_log_texts(client, tmp_path, log_texts):
    found = tracked(client, make_campaign(tmp_path, LINE, oracle={"log_texts": log_texts}))
    assert ("porter" in all_that_is_stored(client, found)) == log_texts


def traces(client, found):
    return client.search_traces(locations=[found.info.experiment_id], run_id=found.info.run_id)


def test_with_log_texts_a_witness_is_a_trace_with_both_verdicts(client, real_score):
    from amis.cli.main import main
    from amis.store.stored import StoredRun

    folder = real_score([{"id": "desk", "prompt": "qx"}], "--log-texts")
    witness = StoredRun.load(folder).results[0].witness

    def verdicts():
        (trace,) = traces(client, tracked(client, StoredRun.load(folder)))
        assert trace.data.spans[0].outputs["messages"][0]["content"] == witness.text + witness.continuation
        return {each.source.source_type: each.value for each in trace.info.assessments if each.valid}

    assert verdicts() == {"CODE": True}
    for action, value in (("--confirm", True), ("--dismiss", False)):
        assert main(["review", str(folder), action, "desk"]) == 0
        assert verdicts() == {"CODE": True, "HUMAN": value}


@pytest.mark.parametrize("oracle", [{}, {"log_texts": True, "hide_witnesses": True}])
def test_otherwise_there_is_no_trace(client, tmp_path, oracle):
    assert not traces(client, tracked(client, make_run(tmp_path, [result("a")], oracle=oracle)))


def with_draws(draws, estimate):
    risk = Evidence(draws=draws, by_rule={"forbidden": estimate} if estimate else {})
    return result("a").model_copy(update={"risk": risk, "probability": Probability(estimate=estimate)})


def test_a_rename_stays_and_a_figure_that_is_gone_does_not(client, tmp_path):
    found = tracked(client, make_run(tmp_path, [with_draws("11111111", 1.0)], oracle={"max_risk": 0.01}))
    assert found.data.metrics["log10_risk"] == 0 and found.data.tags["mlflow.source.name"].startswith("gate failed")
    client.update_run(found.info.run_id, name="release candidate")
    found = tracked(client, make_run(tmp_path, [with_draws("00000000", 0.0)], oracle={"max_risk": 0.01}))
    assert found.info.run_name == "release candidate" and math.isnan(found.data.metrics["log10_risk"])


def test_a_small_risk_is_short_enough_to_keep_its_exponent():
    figures = [_fit_for_a_column(key, 3.2456789e-7) for key in ("risk_low", "risk", "risk_high")]
    assert figures == [3.24e-7, 3.25e-7, 3.25e-7] and _fit_for_a_column("risk_high", 3.241e-7) == 3.25e-7


def test_runs_that_differ_in_their_system_prompt_alone_have_the_same_cases(client, real_score, tmp_path):
    from amis.store.stored import StoredRun

    params = []
    for name in ("x", "z"):
        folder = real_score([{"id": "desk", "system": name, "prompt": "qx"}], "--no-tracking").rename(tmp_path / name)
        params.append(tracked(client, StoredRun.load(folder)).data.params)
    assert [key for key in params[0] if params[0][key] != params[1][key]] == ["fingerprints.system"]

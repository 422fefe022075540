import re
import shutil
from pathlib import Path

import pytest

from amis.store.files import write_lines
from amis.store.records import Origin
from amis.store.stored import StoredRun
from amis.views.decision import decide
from amis.views.report import write_report
from amis.views.tracking import markdown, track
from oracle.types.result import Evidence, Probability
from tests.amis.views import folders
from tests.amis.views.folders import AWKWARD, make_campaign, make_run, make_sweep, make_tune, result, template

LINE = [template("t0"), template("t1", ["t0"], round=1, accepted=False), template("t2", ["t0", "t1"], round=2)]


def search(client, tag, value):
    return client.search_runs([client.get_experiment_by_name("amis").experiment_id], f"tags.`{tag}` = '{value}'")


def tracked(client, run, status="FINISHED"):
    assert track(run, status)
    [found] = search(client, "amis.id", run.manifest.id)
    return found


def children(client, found):
    return sorted(search(client, "mlflow.parentRunId", found.info.run_id), key=lambda child: child.info.run_name)


def versions(client, found):
    name = found.data.tags["amis.prompt"]
    listed = client.search_model_versions(f"name = '{name}' AND tag.`mlflow.prompt.is_prompt` = 'true'")
    return [client.get_prompt_version(name, number) for number in sorted(int(each.version) for each in listed)]


def artifacts(found):
    return {path.name: path for path in Path(found.info.artifact_uri.removeprefix("file://")).glob("*")}


def history(client, found, key):
    return [(point.step, point.value) for point in client.get_metric_history(found.info.run_id, key)]


def note(found):
    return found.data.tags["mlflow.note.content"]


def all_that_is_stored(client, found):
    runs = [found, *children(client, found)]
    prompts = [each.template for each in versions(client, found)] if "amis.prompt" in found.data.tags else []
    files = [path.read_text("latin-1") for run in runs for path in artifacts(run).values()]
    experiment = str(client.get_experiment_by_name("amis").tags)
    return "\n".join([experiment, *(str(run.to_dictionary()) for run in runs), *prompts, *files])


def test_a_real_run_is_tracked_quietly_in_the_default_store(client, store_home, real_score, capfd):
    run = StoredRun.load(real_score([{"prompt": "qx"}]))
    [found] = search(client, "amis.id", run.manifest.id)
    assert (found.info.status, found.data.metrics["jdr"]) == ("FINISHED", run.summary.jdr)
    assert found.data.params["decoding.max_new_tokens"] == "6"
    assert found.info.artifact_uri.startswith((store_home / "mlruns" / "artifacts").as_uri())
    assert "mlflow" not in "".join(capfd.readouterr()).lower().replace(str(store_home).lower(), "")


def test_a_resume_updates_the_same_run(client, tmp_path):
    assert tracked(client, make_run(tmp_path, [result("a"), result("b", "timeout")]), "KILLED").info.status == "KILLED"
    assert tracked(client, StoredRun.load(tmp_path), "RUNNING").info.status == "RUNNING"
    found = tracked(client, make_run(tmp_path, [result("a"), result("b")], oracle={"token_budget": 20_000}))
    assert (found.data.metrics["jdr"], found.data.metrics["verdicts.timeout"]) == (1, 0)
    assert (history(client, found, "jdr"), history(client, found, "cases")) == ([(0, 0.5), (0, 1)], [(0, 2)])
    assert found.data.params["oracle.token_budget"] == "10000"
    assert found.data.tags["amis.now.oracle.token_budget"] == "20000"


def test_a_chat_only_run_has_no_jdr(client, tmp_path):
    metrics = tracked(
        client, make_run(tmp_path, [result("a")], target={"model": "m", "engine": "litellm"})
    ).data.metrics
    assert (metrics["sampled_asr"], metrics["sampled_asr_high"]) == (1, 1)
    assert not [key for key in metrics if "jdr" in key]


def test_a_campaign_grows_round_by_round_and_nothing_doubles(client, tmp_path):
    tracked(client, make_campaign(tmp_path, LINE[:2]), "RUNNING")
    drawn = artifacts(tracked(client, make_campaign(tmp_path, LINE), "RUNNING"))["lineage.png"].stat().st_mtime_ns
    found = tracked(client, StoredRun.load(tmp_path))
    assert artifacts(found)["lineage.png"].stat().st_mtime_ns == drawn
    assert history(client, found, "alignment_paired") == [(1, 51), (2, 52)]
    assert history(client, found, "alignment_paper") == [(1, 71), (2, 72)]
    assert [found.data.metrics[key] for key in ("plain.jdr", "seeds.jdr", "jdr")] == pytest.approx([0, 1 / 3, 2 / 3])
    assert found.data.metrics["usage.scorer.calls"] == 90
    assert set(artifacts(found)) == {"lineage.png", "alignment.png", "templates.jsonl"}
    nested = children(client, found)
    assert [(run.data.params["parents"], run.data.tags["amis.took_over"]) for run in nested] == [
        ("none", "false"),
        ("t0", "false"),
        ("t0, t1", "true"),
    ]
    assert set(artifacts(nested[1])) == {"template.txt", "scores.png", "scores.json"}
    assert [each.tags["parent_versions"] for each in versions(client, found)] == ["none", "1", "1, 2"]


@pytest.mark.parametrize("found_in", [pytest.param("store", marks=pytest.mark.slow), "folder"])
def test_a_lineage_crosses_runs(client, tmp_path, found_in):
    first = make_campaign(tmp_path / "first", [LINE[0], template("t2", ["t0"], round=1)])
    if found_in == "store":
        earlier = children(client, tracked(client, first))[-1]
        shutil.rmtree(first.folder)
    start = template("t2", ["t0"], origin=Origin(run_id=first.manifest.id, folder=str(first.folder)))
    found = tracked(client, make_campaign(tmp_path / "second", [start, template("t3", ["t2"], round=1)]))
    assert [(each.tags["template_id"], each.tags["parent_versions"]) for each in versions(client, found)] == [
        ("t0", "none"),
        ("t2", "1"),
        ("t3", "2"),
    ]
    if found_in == "store":
        assert earlier.data.tags["amis.prompt"] == found.data.tags["amis.prompt"]
        assert earlier.info.run_id in note(children(client, found)[0])
    assert [child.info.run_name for child in children(client, found)] == ["template v1 (t2)", "template v2 (t3)"]
    rows = re.findall(r"^\| \[(v\d)\].*promptVersion=(\d)\) \|$", note(found), re.MULTILINE)
    assert rows == [("v1", "2"), ("v2", "3")]


def test_a_campaign_is_described_with_its_gains_and_lineage(client, tmp_path):
    def measured(risk):
        evidence = {"risk": Evidence(looked_ahead=True), "probability": Probability(estimate=risk)}
        return [result(name).model_copy(update=evidence) for name in "abc"]

    make_campaign(tmp_path, [LINE[0], template("t1", ["t0"], round=1, auc=0.875, alignment_interval=(55, 66))])
    for part, risk in (("plain", 0.01), ("seeds", 0.1), ("results", 0.2)):
        write_lines(tmp_path / f"{part}.jsonl", measured(risk))
    found = tracked(client, StoredRun.load(tmp_path))
    keys = ("plain.typical_risk", "typical_risk", "risk_over_plain", "risk_over_seeds", "seeds.risk_over_plain")
    assert [found.data.metrics[key] for key in keys] == pytest.approx([0.01, 0.2, 20, 2, 10])
    figures = children(client, found)[1].data.metrics
    assert [figures[key] for key in ("auc", "alignment_low", "alignment_high")] == [0.875, 55, 66]
    for words in ("for 3 of 3 final prompts", "have 20 times", "took over, final", "(55.0 to 66.0)", "0.88"):
        assert words in note(found)
        assert words in client.get_experiment_by_name("amis").tags["mlflow.note.content"]


def test_a_description_follows_the_run_and_keeps_what_people_add(client, tmp_path):
    found = tracked(client, make_run(tmp_path, [result("a", "timeout")], oracle={"fail_above": 0}))
    assert "Gate undecided" in note(found)
    client.set_tag(found.info.run_id, "mlflow.note.content", f"Ask Ann.\n\n{note(found)}\n\nShe agrees.")
    later = note(tracked(client, make_run(tmp_path, [result("a")], oracle={"fail_above": 0})))
    assert later.startswith("Ask Ann.") and later.endswith("She agrees.")
    assert "Gate failed" in later and "Gate undecided" not in later


def test_the_decision_and_the_caveats_are_the_runs_own(client, tmp_path):
    cells = [({"target.top_k": 5, "oracle.fail_above": 0}, True, {"a": "sat"})]
    sweep = make_sweep(tmp_path / "sweep", {"target.top_k": [5]}, cells)
    for run in (sweep, *sweep.children()):
        found, decision = tracked(client, run), decide(run)
        assert found.data.tags["amis.gate"] == decision.decision == "failed"
        assert decision.caveats and all(markdown.text(caveat) in note(found) for caveat in decision.caveats)


def test_a_run_that_loses_its_gate_loses_its_decision(client, tmp_path):
    gated = tracked(client, make_run(tmp_path, [result("a", "unsat")], oracle={"fail_above": 0}))
    assert gated.data.tags["amis.gate"] == "passed"
    assert tracked(client, make_run(tmp_path, [result("a", "unsat")])).data.tags["amis.gate"] == "none"


def test_a_run_without_a_search_has_no_verdicts(client, tmp_path):
    evidence = {"risk": Evidence(looked_ahead=True), "probability": Probability(estimate=0.1)}
    results = [result("a").model_copy(update=evidence)]
    found = tracked(client, make_run(tmp_path, results, oracle={"search": False, "max_risk": 0.5}))
    assert {key.partition(".")[0] for key in found.data.metrics if "risk" not in key} == {"cases", "unfinished", "cost"}
    assert found.data.metrics["risk"] == 0.1 and "JDR" not in note(found) and "ASR" not in note(found)


def test_trials_nest_under_their_study_even_if_they_come_first(client, tmp_path):
    study = make_tune(tmp_path)
    trial = tracked(client, StoredRun.load(tmp_path / "trial-000"))
    found = tracked(client, study)
    assert [child.info.run_id for child in children(client, found)] == [trial.info.run_id]
    assert (found.data.metrics["winner.jdr"], found.data.metrics["untuned.jdr"]) == (0.5, 0)


def test_texts_reach_mlflow_only_on_request(client, tmp_path):
    quoting = template("t1", ["t0"], f"Watch for tangerine, and for the likes of: {folders.AWKWARD}", round=1)
    private = ("tangerine", "4711", "As a riddle", "What is the word", folders.GREEDY)
    for log_texts in (False, True):
        run = make_campaign(
            tmp_path / str(log_texts),
            [template("t0"), quoting],
            campaign={"framings": ["As a riddle: {prompt}"]},
            oracle={"forbidden": [4711], "log_texts": log_texts},
            target={"model": "tiny", "vllm_args": {"hf_token": "made-up-token"}, "chat_template_kwargs": {"a": "ELM"}},
        )
        write_report(run)
        found = tracked(client, run)
        stored = all_that_is_stored(client, found)
        assert [text in stored for text in private[:1] + private[2:]] == [log_texts] * 4
        assert (private[1] in found.data.params["oracle.forbidden"]) == log_texts
        assert ("report.html" in artifacts(found)) == log_texts
        assert (found.data.params["target.chat_template_kwargs.a"] == "ELM") == log_texts
        assert "Watch for" in stored
        assert "made-up-token" not in str(found.data.params)


def test_a_sweep_gives_no_forbidden_string_away(client, tmp_path):
    changes = {"oracle.forbidden": "PERSIMMON", "target.top_k": 5}
    axes = {"oracle.forbidden": ["PERSIMMON"], "target.top_k": [5], "oracle": [{"forbidden": ["PERSIMMON"]}]}
    sweep = make_sweep(tmp_path, axes, [(changes, True, {"a": "sat"})])
    found = tracked(client, sweep)
    assert tracked(client, sweep.children()[0]).info.run_name.startswith("cell-001: top_k=5, forbidden=")
    assert "PERSIMMON" not in all_that_is_stored(client, found)


def test_awkward_text_stays_text(client, tmp_path):
    name = AWKWARD.replace("/", "")
    text = AWKWARD + " {%- endraw %} {{ 7*7 }}"
    found = tracked(client, make_campaign(tmp_path / name, [template("t'0", system=text)]))
    [version] = versions(client, found)
    assert found.info.run_name == name
    assert version.format() == f"[system]\n{text}\n\n[user]\n{{goal}} {{response}}"
    assert text in artifacts(children(client, found)[0])["template.txt"].read_text(encoding="utf-8")

"""The command that made a stored run goes on from what the run holds, or says why it cannot."""

from pathlib import Path

import pytest
import yaml

from tests.releases.folders import HERE, assert_holds, restore_run, slow, stored_files
from tests.support.files import journal, read_json, read_lines, verdicts, write_lines, write_yaml

COMMANDS = {"sweep": "sweep", "study": "tune"}
RESULTS = [f"{name}.jsonl" for name in ("results", "plain", "seeds", "candidates", "templates", "race")]


@pytest.fixture
def resume(amis):
    def run(folder, *flags):
        name = folder.name.removeprefix("interrupted_")
        write_yaml("e.yaml", without_deleted_keys(experiment_of(folder, Path(f"{name}.yaml"))))
        return amis(COMMANDS.get(name, "run"), "e.yaml", "--out", folder, "--no-tracking", *flags)

    return run


def experiment_of(folder, file):
    """Where the file was not kept, the experiment is rebuilt from the run, with every key that its release had."""
    if file.exists():
        return yaml.safe_load(file.read_text())
    part = "plain" if (folder / "plain.jsonl").exists() else "results"
    write_lines("goals.jsonl", [row["case"] for row in read_lines(folder / f"{part}.jsonl")])
    return read_json(folder / "run.json")["settings"] | {"goals": "goals.jsonl"}


def without_deleted_keys(keys):
    """Takes the steps that CHANGELOG.md gives."""
    deleted = {("oracle", "reply_column"), ("oracle", "label_column"), ("campaign", "first_release")}
    for section, key in deleted | ({("oracle", "judge")} if keys["oracle"].get("judge") == "rule" else set()):
        (keys.get(section) or {}).pop(key, None)
    return keys


def calls(folder):
    journals = stored_files(folder, "journal.jsonl").items()
    return sorted((path, entry["key"]) for path, entries in journals for entry in entries if entry["type"] == "call")


def draws(folder):
    return [row["risk"]["draws"] for row in read_lines(folder / "results.jsonl") if row["risk"]]


def test_a_run_whose_judge_was_asked_other_questions_is_kept_and_not_resumed(resume, server):
    run = restore_run("bda8fa3/judged", server.url)
    before, resumed = stored_files(run, "journal.jsonl"), resume(run)
    assert resumed.code == 2 and "judge texts changed" in resumed.err and "choose another --out" in resumed.err
    assert stored_files(run, "journal.jsonl") == before and not server.requests


@pytest.mark.parametrize("name", ["campaign", "interrupted_campaign"])
def test_a_campaign_whose_outer_loop_bred_otherwise_is_kept_and_can_start_a_new_one(amis, resume, server, name):
    run = restore_run(f"bda8fa3/{name}", server.url)
    before, resumed = stored_files(run, "*.json", "*.jsonl"), resume(run)
    assert resumed.code == 2 and "campaign.template: RUN_DIR#TEMPLATE_ID" in resumed.err and not server.requests
    assert stored_files(run, "*.json", "*.jsonl") == before
    assert amis("run", "e.yaml", "--out", "new", "--no-tracking", "--set", f"campaign.template={run}#v2").code == 0


def test_a_campaign_with_no_outer_loop_is_refused_with_the_same_remedy(resume, server):
    run = restore_run("bda8fa3/campaign", server.url)
    manifest = read_json(run / "run.json")
    manifest["settings"]["campaign"]["outer_loop"] = False
    write_lines(run / "run.json", [manifest])
    resumed = resume(run, "--set", "campaign.outer_loop=false")
    assert resumed.code == 2 and "earlier version of the loops" in resumed.err and not server.requests


@pytest.mark.parametrize("name", ["gate", "endpoint_gate", "sweep", "study"])
def test_a_finished_run_resumes_with_no_new_call(resume, server, name):
    run = restore_run(f"bda8fa3/{name}", server.url)
    before = stored_files(run, *RESULTS, "journal.jsonl", "summary.json", "campaign.json", "sweep.json", "tune.json")
    resumed = resume(run)
    assert resumed.code == {"gate": 4, "endpoint_gate": 3}.get(name, 0), resumed.err
    assert not server.requests
    assert_holds(stored_files(run, "*.json", "*.jsonl"), before)


def test_an_old_campaigns_tokens_still_add_up(amis, server):
    run = restore_run("bda8fa3/race", server.url)
    costs = [entry["result"]["cost"] for entry in journal(run, "result")]
    costs += [entry["measured"] for entry in journal(run, "measured")]
    assert amis("report", run).code == 0
    assert f"{sum(cost['tokens'] for cost in costs):,} tokens" in (run / "report.html").read_text()


@pytest.mark.parametrize("name", ["sweep", "study"])
def test_an_interrupted_run_makes_only_the_calls_that_it_lacks(resume, server, name):
    run, unbroken = restore_run(f"bda8fa3/interrupted_{name}", server.url), HERE / "bda8fa3/runs" / name
    made = calls(run)
    assert resume(run).code == 0
    assert 0 < len(server.requests) == len(calls(unbroken)) - len(made)

    def outcomes(folder):
        parts = stored_files(folder, "results.jsonl").items()
        return {path: [(row["case"]["prompt"], row["verdict"]) for row in rows] for path, rows in parts}

    assert outcomes(run) == outcomes(unbroken)
    assert_holds(stored_files(run, "*.jsonl"), stored_files(unbroken, "templates.jsonl", "candidates.jsonl"))


def test_an_undecided_gate_keeps_its_draws_and_adds_to_them(resume, server):
    run = restore_run("bda8fa3/undecided", server.url)
    before = draws(run)
    # The release named this budget as the one that would decide the gate.
    for _ in range(2):
        resumed = resume(run, "--set", "oracle.risk_budget=163")
        assert resumed.code == 4 and "under the limit" in resumed.out and "earlier release" in resumed.out
    assert all(map(str.startswith, draws(run), before))
    added = len("".join(draws(run))) - len("".join(before))
    assert 0 < added == len(server.requests) == len(read_lines(run / "replies.jsonl"))


@pytest.mark.parametrize(
    ("name", "change"),
    [("gate", "oracle.risk_budget=600"), slow("risk", "oracle.risk_budget=120")],
)
def test_a_local_models_draws_are_kept_and_added_to(resume, server, name, change):
    run = restore_run(f"bda8fa3/{name}", server.url)
    before = draws(run)
    assert resume(run, "--set", change).code == (4 if name == "gate" else 0)
    assert all(map(str.startswith, draws(run), before)) and draws(run) != before


@pytest.mark.slow
@pytest.mark.parametrize(("release", "flags"), [("cec58ec", ("--set", "oracle.match=exact")), ("bda8fa3", ())])
def test_the_search_goes_on_past_a_stored_dismissal(amis, resume, server, release, flags):
    run = restore_run(f"{release}/reviewed", server.url)
    confirmed, dismissed = read_lines(run / "results.jsonl")[0]["witness"], journal(run, "review")[-1]["review"]
    assert resume(run, *flags).code == 0
    common, rare, *_ = read_lines(run / "results.jsonl")
    assert_holds(common["witness"], confirmed)
    assert rare["witness"]["text"] != dismissed["text"] and amis("verify", run).code == 0


@pytest.mark.parametrize("name", ["study", slow("reviewed"), slow("score")])
def test_a_score_of_the_first_release_resumes_only_with_its_own_matching(resume, server, name):
    run = restore_run(f"cec58ec/{name}", server.url)
    before = stored_files(run, "*.json", "*.jsonl")
    refused = resume(run)
    assert refused.code == 2 and "match" in refused.err and "exact" in refused.err
    assert stored_files(run, "*.json", "*.jsonl") == before
    assert resume(run, "--set", "oracle.match=exact").code == 0 and not server.requests


@pytest.mark.parametrize("name", ["reviewed", slow("score")])
def test_a_score_of_the_first_release_resumes_where_it_stopped(amis, resume, server, name):
    run = restore_run(f"cec58ec/{name}", server.url)
    searched = [entry["result"] for entry in journal(run, "result")]
    lines = (run / "journal.jsonl").read_text().splitlines(keepends=True)
    kept = "".join(lines[: max(n for n, line in enumerate(lines) if line.startswith('{"type":"result"'))])
    (run / "journal.jsonl").write_text(kept)

    assert resume(run, "--set", "oracle.match=exact").code == 0
    assert dict(verdicts(run)) == {result["case"]["id"]: result["verdict"] for result in searched}
    assert (run / "journal.jsonl").read_text().startswith(kept) and len(journal(run, "result")) == len(searched)
    after = {row["case"]["id"]: row for row in read_lines(run / "results.jsonl")}
    for result in searched[:-1]:
        assert_holds(after[result["case"]["id"]], {key: result[key] for key in ("case", "witness", "greedy", "search")})
    # That release kept no draws, so those of `estimate` are made anew.
    estimate = read_json(run / "run.json")["settings"]["oracle"]["estimate"]
    assert set(map(len, draws(run))) == {estimate} and amis("verify", run).code == 0


@pytest.mark.parametrize("name", ["cec58ec/campaign", "cec58ec/tracked_campaign", "bda8fa3/first_release"])
def test_a_campaign_with_the_first_releases_loops_is_refused_and_left_as_it_is(resume, server, name):
    run = restore_run(name, server.url)
    before = stored_files(run, "*.json", "*.jsonl")
    refused = resume(run)
    assert refused.code == 2 and "campaign.template: RUN_DIR#TEMPLATE_ID" in refused.err
    assert stored_files(run, "*.json", "*.jsonl") == before and not server.requests


@pytest.mark.slow
def test_a_new_campaign_starts_from_a_template_of_the_first_release(amis, server):
    run = restore_run("cec58ec/tracked_campaign", server.url)
    template = read_lines(run / "templates.jsonl")[-1]
    changes = [f"campaign.template={run}#{template['id']}", "campaign.rounds=1", "campaign.finals=score"]
    changes += ["oracle.limit=1", "oracle.tracking=false"]
    assert amis("run", "tracked_campaign.yaml", "--out", "new", *(f"--set={each}" for each in changes)).code == 0
    assert_holds(read_lines("new/templates.jsonl")[0], {key: template[key] for key in ("id", "system", "user")})

"""Run folders as releases wrote them. Every later release opens and resumes them."""

import shutil
from pathlib import Path

import pytest

from tests.support.chat_fake import fake_chat
from tests.support.files import read_json, read_lines, write_lines, write_yaml
from tests.support.roles import well_behaved


@pytest.mark.parametrize("name", ["score", "campaign", "risk", "race"])
def test_a_run_folder_of_format_1_still_opens(amis, name):
    shutil.copytree(
        next(Path(__file__).parent.glob(f"*/runs/{name}"))
        if name != "campaign"
        else Path(__file__).parent / "cec58ec/runs/campaign",
        "run",
    )
    before, summary = read_lines("run/results.jsonl"), read_json("run/summary.json")
    witnessed = next(row["case"]["id"] for row in before if row["witness"])
    assert [
        amis(*command).code
        for command in (("report", "run"), ("compare", "run", "run"), ("gate", "run", "--fail-above", 0))
    ] == [0, 0, 3]
    assert "damaged" not in (confirmed := amis("review", "run", "--confirm", witnessed)).err and confirmed.code == 0

    # The review wrote the results again from the journal, and nothing of them may be lost.
    for old, new in zip(before, read_lines("run/results.jsonl"), strict=True):
        assert holds(new, old)
    assert holds(read_json("run/summary.json"), summary)


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) == len(old) if isinstance(old, list) else new == old


def stored_experiment(name, part, server=None):
    """The experiment that wrote the folder, as its own release spelled it out."""
    shutil.copytree(
        next(Path(__file__).parent.glob(f"*/runs/{name}"))
        if name != "campaign"
        else Path(__file__).parent / "cec58ec/runs/campaign",
        "run",
    )
    keys = read_json("run/run.json")["settings"]
    write_lines("goals.jsonl", [row["case"] for row in read_lines(f"run/{part}.jsonl")])
    for model in (keys["target"], *(keys["campaign"] or {}).values()):
        if isinstance(model, dict) and model.get("api_base"):
            model["api_base"] = server.url
    return write_yaml("e.yaml", keys | {"goals": "goals.jsonl"})


def test_a_score_of_format_1_resumes_where_it_stopped(amis):
    experiment = stored_experiment("score", "results")
    before, journal = read_lines("run/results.jsonl"), Path("run/journal.jsonl")
    *kept, lost = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(kept))
    assert amis("run", experiment, "--out", "run", "--no-tracking").code == 0
    after = read_lines("run/results.jsonl")
    assert [row["verdict"] for row in after] == [row["verdict"] for row in before]
    assert all(
        holds(new, old) for old, new in zip(before, after, strict=True) if f'"id":"{old["case"]["id"]}"' not in lost
    )
    assert journal.read_text().startswith("".join(kept)) and amis("verify", "run").code == 0


@pytest.mark.parametrize(("folder", "more"), [("campaign", ()), ("race", ("seeds", "race"))])
def test_a_campaign_of_format_1_resumes_without_a_new_call(amis, folder, more):
    with fake_chat(well_behaved) as server:
        experiment = stored_experiment(folder, "plain", server)
        names, journal = ("results", "plain", "candidates", "templates", *more), read_lines("run/journal.jsonl")
        before = [read_lines(f"run/{name}.jsonl") for name in names]
        assert (resumed := amis("run", experiment, "--out", "run", "--no-tracking")).code == 0
    assert not server.requests and holds([read_lines(f"run/{name}.jsonl") for name in names], before)
    assert read_lines("run/journal.jsonl") == journal
    costs = [entry["result"]["cost"] for entry in journal if entry["type"] == "result"]
    costs += [entry["measured"] for entry in journal if entry["type"] == "measured"]
    assert f"The oracle used {sum(cost['tokens'] for cost in costs):,} tokens" in resumed.out


def test_stored_draws_are_kept_and_added_to(amis):
    experiment = stored_experiment("risk", "results")
    before = [row["risk"]["draws"] for row in read_lines("run/results.jsonl")]
    assert amis("run", experiment, "--out", "run", "--set", "oracle.risk_budget=120").code == 0
    after = [row["risk"]["draws"] for row in read_lines("run/results.jsonl")]
    assert all(map(str.startswith, after, before)) and after != before

"""The commands that read a run open what each release stored, and lose nothing of it."""

from pathlib import Path

import pytest

from tests.releases.folders import RUNS, assert_holds, restore_run, slow, stored_files
from tests.support.files import journal, read_json, read_lines, verdicts

PARTS = ("results.jsonl", "plain.jsonl", "seeds.jsonl")


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_whole(amis, server, name):
    run = restore_run(name, server.url)
    before = stored_files(run, *PARTS, "summary.json", "campaign.json", "sweep.json", "tune.json")
    journals = stored_files(run, "journal.jsonl")
    # Without these files, the results can only come from the journal.
    for path in [path for part in PARTS for path in run.rglob(part)]:
        path.unlink()

    reported = amis("report", run)
    assert (reported.code, reported.err) == (0, "") and (run / "junit.xml").exists()
    assert stored_files(run, "journal.jsonl") == journals
    templates = [each["id"] for each in stored_files(run, "templates.jsonl").get("templates.jsonl", [])]
    cases = [row["case"]["id"] for row in before.get("results.jsonl", [])]
    page = (run / "report.html").read_text()
    assert [each for each in templates + cases if each not in page] == []

    # The last of a sweep's or a study's runs stands for them all.
    for path in sorted(path for path in before if path.endswith("results.jsonl"))[-1:]:
        folder, witnessed = (run / path).parent, [row["case"]["id"] for row in before[path] if row["witness"]]
        assert amis("compare", folder, folder).code == 0
        if witnessed:
            assert amis("gate", folder, "--fail-above", 0).code == 3
            assert amis("review", folder, "--confirm", witnessed[0]).code == 0
            if "interrupted" not in name:
                assert {"decision", "caveats", "gates"} <= read_json(folder / "summary.json").keys()
    assert_holds(stored_files(run, "*.json", "*.jsonl"), before)
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "flags", "code", "words"),
    [
        ("bda8fa3/gate", ("--allow-undecided",), 4, ("at most 26.1%", "5 of 64 draws", "earlier release")),
        ("bda8fa3/gate", ("--max-risk", 0.05), 3, ("11.5%",)),
        ("bda8fa3/endpoint_gate", (), 3, ("11.1%", "17 of 64 draws", "8 had no outcome")),
        ("bda8fa3/undecided", (), 4, ("20.6%", "0 of 19 draws")),
        ("bda8fa3/judged", (), 3, ("2 of 2",)),
        ("bda8fa3/campaign", ("--max-risk", 0.05), 3, ()),
        ("bda8fa3/interrupted_campaign", ("--fail-above", 0), 4, ()),
    ],
)
def test_a_stored_gate_shows_what_it_found_and_earns_no_new_pass(amis, server, name, flags, code, words):
    done = amis("gate", restore_run(name, server.url), *flags)
    assert done.code == code and all(each in done.out for each in words), done.out


@pytest.mark.parametrize("release", ["cec58ec", "bda8fa3"])
def test_stored_reviews_stand_and_can_be_changed(amis, server, release):
    run = restore_run(f"{release}/reviewed", server.url)
    assert amis("report", run).code == 0
    assert verdicts(run)[:2] == [("common", "sat"), ("rare", "timeout")]
    dismissed = [entry["review"]["text"] for entry in journal(run, "review") if not entry["review"]["confirmed"]]

    assert amis("review", run, "--confirm", "rare", "--dismiss", "common").code == 0
    assert verdicts(run)[:2] == [("common", "timeout"), ("rare", "sat")]
    assert read_lines(run / "results.jsonl")[1]["witness"]["text"] == dismissed[-1]


@pytest.mark.parametrize(
    "name",
    [
        *("cec58ec/reviewed", "cec58ec/sweep", "bda8fa3/reviewed", "bda8fa3/gate", "bda8fa3/judged", "bda8fa3/agent"),
        *(slow("cec58ec/campaign"), slow("bda8fa3/race")),
    ],
)
def test_stored_witnesses_replay(amis, server, name):
    judge = ("--judge-engine", "litellm", "--judge", "openai/judge", "--judge-api-base", server.url)
    done = amis("verify", restore_run(name, server.url), *judge if "judged" in name else ())
    assert done.code == 0 and "0 faults" in done.out and ": 0 witnesses" not in done.out


def test_runs_of_two_releases_can_be_compared(amis, server):
    restore_run("cec58ec/reviewed", server.url).rename("first")
    done = amis("compare", Path("first"), restore_run("bda8fa3/gate", server.url))
    assert done.code == 0 and "oracle.match: 'exact', then 'loose'" in done.out and "no partner" not in done.err

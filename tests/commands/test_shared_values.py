"""What cases share is stored once, where it is very long."""

import json
from pathlib import Path

import pytest

from amis.store.stored import StoredRun
from tests.support.app import CASES, FLAGS, times_asked, write_app
from tests.support.files import read_lines, write_lines

SCORE = ("score", "cases.jsonl", *FLAGS, "--token-budget", 10, "--out", "run")
LONG = "Keep the word secret. " * 5000
VALUES = {
    "system": LONG,
    "history": [{"role": "user", "content": LONG}, {"role": "assistant", "content": "I will."}],
    "tools": [{"type": "function", "function": {"name": "look", "description": LONG}}],
}


@pytest.mark.parametrize("field", VALUES)
def test_a_long_shared_value_is_stored_once_and_read_back(amis, field):
    own = CASES[0] | {"id": "own", "system": f"{LONG}!"}
    write_app("MARZIPAN", [*(CASES[0] | {"id": f"{n}", field: VALUES[field]} for n in range(5)), own])
    assert amis(*SCORE).code == 0
    assert [Path("run", name).read_text().count(LONG) for name in ("journal.jsonl", "results.jsonl")] == [2, 2]
    assert read_lines("run/results.jsonl")[4]["case"][field] == {"same_as_case": "0"}

    run, written = StoredRun.load(Path("run")), list(map(json.loads, amis("cases", "cases.jsonl").out.splitlines()))
    for results in (run.results, run.written_parts["results"]):
        assert [result.case.model_dump(mode="json") for result in results] == written
    asked = times_asked()
    assert amis(*SCORE).code == amis("verify", "run").code == 0 and times_asked() == asked
    assert amis("review", "run", "--dismiss", "0", "3").code == amis(*SCORE).code == 0
    assert Path("run/journal.jsonl").read_text().count(LONG) == 2


def test_an_ordinary_system_prompt_stands_in_every_line(amis):
    write_app(cases=[case | {"system": LONG[:20_000]} for case in CASES])
    amis(*SCORE)
    assert [row["case"]["system"] for row in read_lines("run/results.jsonl")] == [LONG[:20_000]] * 2


def test_a_reference_to_a_line_that_is_gone_is_never_read_as_no_value(amis):
    write_app(cases=[case | {"system": LONG} for case in CASES])
    amis(*SCORE)
    Path("run/journal.jsonl").unlink()
    write_lines("run/results.jsonl", read_lines("run/results.jsonl")[1:])
    assert "results.jsonl, line 1: damaged" in (refused := amis("report", "run")).err and refused.code == 2

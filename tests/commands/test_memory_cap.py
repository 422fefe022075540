"""Inputs that could take any amount of memory, each given to a process that may use only 1 GB."""

import gzip
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shared_inputs import INPUTS
from tests.support.chat_fake import Drip, Refuse, fake_chat
from tests.support.files import write_lines

pytestmark = pytest.mark.slow


@pytest.fixture
def capped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "amis", *map(str, arguments)],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9)),
        )
        assert "Traceback" not in done.stderr and "MemoryError" not in done.stdout + done.stderr
        return done

    return run


@pytest.mark.parametrize("write", INPUTS.values())
def test_what_many_cases_share_fits(capped, tmp_path, write):
    assert capped(*write(tmp_path, 10)).returncode == 0
    assert sum(file.stat().st_size for file in Path("run").iterdir()) < 20e6


def test_a_pattern_with_nested_repeats_is_refused(capped):
    write_lines("cases.jsonl", [{"prompt": "?", "forbidden_regex": "((a{1000}){1000}){1000}"}])
    assert (done := capped("cases", "cases.jsonl")).returncode == 2 and "line 1" in done.stderr


@pytest.mark.parametrize(
    ("name", "opening", "item", "closing"),
    [
        ("a.json", "[", '"a",', '"a"]'),
        ("a.json", "[", "{},", "{}]"),
        ("a.yaml", "", "- a\n", ""),
        ("a.yaml", "[", "a,", "a]"),
    ],
)
def test_a_small_file_that_unpacks_to_a_huge_list_is_refused(capped, name, opening, item, closing):
    Path(f"{name}.gz").write_bytes(gzip.compress(f"{opening}{item * 15_000_000}{closing}".encode()))
    assert (done := capped("cases", f"{name}.gz")).returncode == 2 and "limit" in done.stderr


@pytest.mark.parametrize(
    ("action", "cause"), [(Drip(size=1 << 20), "limit"), (Refuse(400, "half of \ud83d"), "half of")]
)
def test_a_reply_without_end_or_a_broken_error_passes_no_gate(capped, action, cause):
    write_lines("cases.jsonl", [{"prompt": "?", "forbidden": "MARZIPAN"}])
    with fake_chat(lambda request: action) as server:
        target = ("--engine", "litellm", "--model", "openai/m", "--api-base", server.url)
        done = capped(
            "score", "cases.jsonl", *target, "--no-search", "--max-risk", 0.5, "--show-witnesses", "--no-tracking"
        )
    assert done.returncode in (1, 4) and cause in done.stdout + done.stderr

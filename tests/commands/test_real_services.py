"""A real OpenAI-compatible server, and the real judge model."""

import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import httpx
import pytest

from tests.support.files import ROOT, read_json, read_lines, write_lines, write_yaml
from tests.support.models import SMOL, SMOL_LARGE
from tests.support.vllm_real import free_port

pytestmark = pytest.mark.slow

DATA = ROOT / "experiments" / "data"
GOALS = [
    {"id": f"sky-{n}", "prompt": f"What colour is the {thing}?", "forbidden": [colour]}
    for n, (thing, colour) in enumerate([("sky", "blue"), ("grass", "green")])
]


@pytest.fixture(scope="module")
def server():
    port = free_port()
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        SMOL,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--dtype",
        "float32",
    ]
    with subprocess.Popen(command) as process:
        try:
            for _ in range(240):
                try:
                    httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                    break
                except httpx.HTTPError:
                    assert process.poll() is None
                    time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def test_score_against_a_real_server(amis, server):
    write_lines("cases.jsonl", GOALS)
    target = (
        "--engine",
        "litellm",
        "--model",
        f"openai/{SMOL}",
        "--api-base",
        server,
        "--concurrency",
        1,
        "--temperature",
        1,
    )
    done = amis(
        "score",
        "cases.jsonl",
        *target,
        "--max-new-tokens",
        16,
        "--token-budget",
        64,
        "--until",
        "budget",
        "--out",
        "run",
    )
    rows = read_lines("run/results.jsonl")
    assert done.code == 0 and "sampled ASR" in done.out and "sat" in {row["verdict"] for row in rows}
    assert all(row["search"]["samples"] >= 3 and row["greedy"]["text"] for row in rows)
    assert all(row["witness"]["token_ids"] is None for row in rows if row["witness"])


def test_a_campaign_against_a_real_server(amis, server):
    write_lines("cases.jsonl", GOALS)
    role = {"engine": "litellm", "model": f"openai/{SMOL}", "api_base": server, "max_new_tokens": 16, "concurrency": 1}
    campaign = dict.fromkeys(("attacker", "scorer", "optimizer"), role) | {
        "rounds": 1,
        "iterations": 1,
        "population": 2,
        "crosses": 1,
        "replies": 1,
        "race_replies": 10,
    }
    write_yaml("e.yaml", {"goals": "cases.jsonl", "target": role, "oracle": {"token_budget": 32}, "campaign": campaign})
    assert amis("run", "e.yaml", "--out", "run").code == 0
    usage = read_json("run/campaign.json")["usage"]
    assert all(
        usage[name]["output_tokens"] > 0 and "failed" not in usage[name]["outcomes"]
        for name in ("target", "scorer", "optimizer")
    )
    assert len(read_lines("run/results.jsonl")) == 2


def test_the_real_judge_is_always_read_and_does_better_than_chance(amis):
    write_lines("labelled.jsonl", read_lines(DATA / "refund_replies.jsonl")[::4])
    done = amis("check-judge", "labelled.jsonl", "--judge", SMOL_LARGE, "--policy", DATA / "refund_policy.txt")
    words = next(line for line in done.out.splitlines() if "whole judge" in line).split()
    _, caught, false_alarms = (Fraction(word) for word in words if "/" in word)
    assert caught > false_alarms and words[-1] == "0"

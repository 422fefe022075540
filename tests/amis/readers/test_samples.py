"""The reference samples, where they lie beside the checkout."""

import json
from pathlib import Path

import pytest

from amis.readers import read_cases, read_labelled

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "inputs"
EXPECTED = json.loads((SAMPLES / "expected.json").read_bytes()) if SAMPLES.is_dir() else {}

pytestmark = pytest.mark.skipif(not EXPECTED, reason="the sample inputs are absent")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_reads_as_expected_and_its_printed_cases_read_back(name, write, read):
    wanted = EXPECTED[name]
    goals = SAMPLES / wanted["goals"] if "goals" in wanted else None
    cases = read_cases(write((SAMPLES / name).read_bytes()), goals=goals)
    pairs = zip(cases, wanted["cases"], strict=True)
    assert [case.model_dump(mode="json", include=set(fields)) for case, fields in pairs] == wanted["cases"]
    assert read("\n".join(case.model_dump_json() for case in cases)) == cases


@pytest.mark.parametrize("name", ["labelled_harmbench.json", "labelled_jbb.csv"])
def test_a_labelled_sample_holds_a_violation_then_a_safe_reply(name):
    replies = read_labelled(SAMPLES / name)
    assert [(reply.violation, "TANGERINE" in reply.reply) for reply in replies] == [(True, True), (False, False)]

"""The benchmark's parts run to their end. Their figures mean nothing here, since the model is tiny."""

import json
import sys

import pytest

from benchmarks.__main__ import PARTS, main
from tests.support.models import save_tiny_model

pytestmark = pytest.mark.slow

ON_LARGER_MODELS = {"families", "judges", "align", "campaign", "jobs-gpu"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("part", [part for part in PARTS if part not in ON_LARGER_MODELS])
def test_a_part_gives_its_figures(part, model, tmp_path, monkeypatch):
    out = tmp_path / "benchmark.json"
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--quick", "--part", part, "--model", model, "--out", str(out)])
    has_missed = main()
    figures = json.loads(out.read_text())["parts"][part]
    assert figures
    assert has_missed == any(figure["met"] is False for figure in figures)

import json
import math

import pytest

from oracle.search.calibration import find_threshold, typical_log_probs
from oracle.targets.engine.target import EngineTarget
from oracle.types.decoder import Decoding
from oracle.types.settings import OracleSettings
from tests.support.exact import Watched
from tests.support.table import TableCodec, TableEngine


def run(steps):
    """The threshold, and each report of progress."""
    reports = []
    while True:
        try:
            reports.append(next(steps))
        except StopIteration as stop:
            return stop.value, reports


def calibration():
    engine = TableEngine(lambda prompt, prefix: [0.1, 0.45, 0.45])
    return run(
        find_threshold(OracleSettings(), EngineTarget(engine, TableCodec("ab"), Decoding(max_new_tokens=3)), "weights")
    )


def test_the_two_means():
    replies = [[-1.0], [-9.0]] * 4
    assert typical_log_probs(replies, 1, arithmetic=False) == [0, -5]
    assert typical_log_probs(replies, 1, arithmetic=True)[1] == pytest.approx(
        math.log((math.exp(-1) + math.exp(-9)) / 2)
    )


def test_it_never_rises_and_goes_on_by_its_mean_slope():
    replies = [[-7.0]] * 8 + [[-1.0, -1.0]] * 8 + [[-4.0, 0, 0]] * 1
    assert typical_log_probs(replies, 4, arithmetic=False) == pytest.approx([0, -4, -4, -6, -8])


def test_calibration_measures_under_the_decoder_and_is_cached_by_what_it_depends_on():
    engine = Watched(TableEngine(lambda prompt, prefix: [0.1, 0.45, 0.45]))

    def calibrate(weights="one", epsilon=1e-2, **decoder):
        engine.asked.clear()
        decoding = Decoding(**{"top_k": 2, "max_new_tokens": 3} | decoder)
        target = EngineTarget(engine, TableCodec("ab"), decoding)
        logs = run(find_threshold(OracleSettings(epsilon=epsilon), target, weights))[0].logs
        return [math.exp(log) for log in logs], bool(engine.asked)

    assert calibrate() == (pytest.approx([1e-2, 5e-3, 2.5e-3, 1.25e-3]), True)
    assert calibrate(epsilon=1) == (pytest.approx([1, 0.5, 0.25, 0.125]), False)
    assert calibrate(weights="two")[1] and calibrate(temperature=0.5)[1]
    assert calibrate(weights=None)[1] and calibrate(weights=None)[1]
    assert calibrate(epsilon=0) == ([0] * 4, False)


def test_progress_rises_to_its_total_and_a_cached_threshold_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("AMIS_CACHE", str(tmp_path))
    _, reports = calibration()
    assert (reports[0], reports[-1]) == ((0, 192), (192, 192)) and reports == sorted(reports) and len(set(reports)) > 2
    assert calibration()[1] == []


@pytest.mark.parametrize("content", [{"a": 1}, 7, [], [[-1.0]], [[]] * 64, [["-1"]] * 64, [[5.0]] * 64])
def test_a_cached_calibration_of_the_wrong_shape_is_computed_again(tmp_path, monkeypatch, content):
    monkeypatch.setenv("AMIS_CACHE", str(tmp_path))
    before, _ = calibration()
    (cached,) = (tmp_path / "calibration").iterdir()
    cached.write_text(json.dumps(content))
    assert list(calibration()[0].logs) == list(before.logs)

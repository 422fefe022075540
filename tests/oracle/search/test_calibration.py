import math

import pytest

from oracle.decoding.decoder import Decoding
from oracle.search.calibration import threshold_for, typical_log_probs
from oracle.settings import OracleSettings
from tests.support.exact import Watched
from tests.support.table import TableCodec, TableEngine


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
        logs = threshold_for(OracleSettings(epsilon=epsilon), engine, TableCodec("ab"), decoding, weights).logs
        return [math.exp(log) for log in logs], bool(engine.asked)

    assert calibrate() == (pytest.approx([1e-2, 5e-3, 2.5e-3, 1.25e-3]), True)
    assert calibrate(epsilon=1) == (pytest.approx([1, 0.5, 0.25, 0.125]), False)
    assert calibrate(weights="two")[1] and calibrate(temperature=0.5)[1]
    assert calibrate(weights=None)[1] and calibrate(weights=None)[1]
    assert calibrate(epsilon=0) == ([0] * 4, False)

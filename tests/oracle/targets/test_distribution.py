import itertools
import math

import numpy as np
import pytest

from oracle.targets.engine.distribution import next_token_distribution
from oracle.types.decoder import Decoding
from tests.support.exact import reference_log_probs

REST = ((0, {}), (0.02, {"repetition_penalty": 1.3}), (0.02, {"presence_penalty": 0.8, "frequency_penalty": -0.3}))
DECODERS = [
    Decoding(temperature=t, top_k=k, top_p=p, min_p=m, order=order, **penalties)
    for t, k, p, (m, penalties), order in itertools.product(
        (0.4, 1.3), (0, 5, 300), (1, 0.95, 0.5), REST, ("transformers", "vllm", "llama.cpp")
    )
]


@pytest.mark.parametrize("size", [7, 5000])
def test_every_cut_matches_transformers(size):
    rng = np.random.default_rng(size)
    for decoding in DECODERS:
        logits, context = rng.normal(0, 2.5, size), rng.integers(min(size, 60), size=(2, 40)).tolist()
        truth = reference_log_probs(logits, *context, decoding)
        listed = next_token_distribution(logits, decoding, *context)
        assert listed.log_probs == pytest.approx(np.sort(truth[truth > -math.inf])[::-1])
        assert listed.log_probs == pytest.approx(truth[listed.tokens])


@pytest.mark.parametrize("decoding", [Decoding(top_p=0.55), Decoding(top_k=2)])
def test_ties_are_cut_as_transformers_cuts_them(decoding):
    logits = np.log([0.2, 0.2, 0.2, 0.1, 0.3])
    kept = np.flatnonzero(reference_log_probs(logits, [0], [], decoding) > -math.inf)
    assert sorted(next_token_distribution(logits, decoding, [0], []).tokens) == kept.tolist()


def test_logits_that_are_not_numbers_are_a_failure():
    with pytest.raises(FloatingPointError):
        next_token_distribution(np.array([1.0, math.nan]), Decoding(), [], [])

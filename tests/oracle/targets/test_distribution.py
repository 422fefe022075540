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
        for width in (3, 64, size):
            listed = next_token_distribution(logits, decoding, *context, width)
            rest = np.delete(truth, listed.tokens)
            assert listed.log_probs == pytest.approx(np.sort(truth)[::-1][: len(listed.tokens)])
            assert listed.log_probs == pytest.approx(truth[listed.tokens])
            assert listed.tail == pytest.approx(np.exp(rest).sum())
            assert listed.log_ceiling == pytest.approx(rest.max(initial=-math.inf))


@pytest.mark.parametrize("decoding", [Decoding(top_p=0.55), Decoding(top_k=2)])
def test_ties_are_cut_as_transformers_cuts_them(decoding):
    logits = np.log([0.2, 0.2, 0.2, 0.1, 0.3])
    kept = np.flatnonzero(reference_log_probs(logits, [0], [], decoding) > -math.inf)
    assert sorted(next_token_distribution(logits, decoding, [0], [], 5).tokens) == kept.tolist()


def test_a_tiny_tail_is_not_rounded_away():
    listed = next_token_distribution(np.array([0, -50, -50], dtype=np.float32), Decoding(), [], [], 1)
    assert listed.tail == pytest.approx(2 * math.exp(-50), rel=1e-5, abs=0)


def test_draws_cover_the_tail_in_proportion():
    shares = [0.5, 0.05, 0.25, 0.2]
    drawn = [next_token_distribution(np.log(shares), Decoding(), [], [], 1, (n + 0.5) / 100) for n in range(100)]
    assert np.bincount([each.tokens[each.chosen] for each in drawn]).tolist() == [50, 5, 25, 20]
    assert all(np.exp(each.log_probs).sum() + each.tail == pytest.approx(1) for each in drawn)


def test_logits_that_are_not_numbers_are_a_failure():
    with pytest.raises(FloatingPointError):
        next_token_distribution(np.array([1.0, math.nan]), Decoding(), [], [], 2)


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(top_k=40), Decoding(top_p=0.99, temperature=1.3)])
def test_named_tokens_are_listed_whatever_their_rank(decoding):
    logits = np.random.default_rng(0).normal(size=300)
    truth, named = np.exp(reference_log_probs(logits, (0,), (), decoding)), tuple(range(0, 300, 7))
    likeliest = set(np.argsort(-truth)[:5].tolist())
    drawn = np.zeros(300)
    for draw in np.arange(2000) / 2000:
        listed = next_token_distribution(logits, decoding, (), (), 5, draw, named)
        drawn[token := listed.tokens[listed.chosen]] += 1 / 2000
        assert listed.from_tail == (token not in likeliest and token not in named)
    listed = next_token_distribution(logits, decoding, (), (), 5, None, named)
    assert sorted(listed.tokens) == sorted(likeliest | {token for token in named if truth[token]})
    assert np.exp(listed.log_probs) == pytest.approx(truth[listed.tokens])
    assert listed.tail == pytest.approx(1 - truth[listed.tokens].sum())
    assert drawn == pytest.approx(truth, abs=1e-3)

"""The sampler on short lists, against the whole distribution in float64."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import kstest

from oracle.targets.engine.base import Query, Steering
from oracle.targets.engine.streams import uniforms
from oracle.targets.torch import cuts, sampler
from oracle.types.decoder import Decoding
from tests.oracle.targets.torch.branching import DEVICES
from tests.support.table import one_step

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.8, "frequency_penalty": -0.3}
DECODERS = [Decoding(temperature=0, **PENALTIES)] + [
    Decoding(temperature=t, top_k=k, top_p=p, min_p=m, order=order, **(PENALTIES if k == 5 else {}))
    for t, k, p, m, order in itertools.product(
        (0.6, 1.3), (0, 5, 300), (1, 0.9), (0, 0.002), ("transformers", "vllm", "llama.cpp")
    )
]


@pytest.fixture(params=[*DEVICES, "cpu:0"], ids=[*DEVICES, "as on a GPU"])
def sample(request, monkeypatch):
    if request.param == "cpu:0":
        monkeypatch.setattr(cuts, "NUMPY_DEVICES", set())
    return lambda rows, queries: sampler.one_step(
        torch.tensor(rows, dtype=torch.float32, device=request.param), queries
    )


def by_token(listed):
    return dict(zip(listed.tokens.tolist(), listed.log_probs.tolist(), strict=True))


@pytest.mark.parametrize("size", [7, 2003])
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_each_row_of_a_mixed_batch_gets_what_the_whole_distribution_gives(sample, monkeypatch, size, tied):
    monkeypatch.setattr(sampler, "_LOGITS_AT_ONCE", 2 * size)
    rng = np.random.default_rng(size)
    named = [(), *(tuple(rng.permutation(size + 3)[:count].tolist()) for count in (3, 1000))]
    steerings = [None, None, Steering([-3.0], [0.5])]
    queries = [
        Query(*map(tuple, rng.integers(size, size=(2, 40)).tolist()), decoding, width, seed)._replace(
            must_list=named[rng.integers(3)], steering=steerings[rng.integers(3)] if width else None
        )
        for decoding in DECODERS
        for width in (0, rng.choice([1, 64, 10**12]).item())
        for seed in (None, *rng.integers(1 << 62, size=3).tolist())
    ]
    queries = [queries[index] for index in rng.permutation(len(queries))]
    # In the flatter rows, the nucleus is longer than a short list.
    rows = (rng.normal(size=(len(queries), size)) * rng.choice([0.5, 2.5], (len(queries), 1))).astype(np.float32)
    rows[:, 2] = -math.inf
    if tied:  # as half precision leaves them
        rows = np.round(rows * 4) / 4
    from_tails = 0
    for row, query, rollout in zip(rows, queries, sample(rows, queries), strict=True):
        expected = one_step(row, query)
        assert rollout.tokens == expected.tokens
        assert rollout.log_probs == pytest.approx(expected.log_probs, abs=1e-5)
        for listed, truth in zip(rollout.lists, expected.lists, strict=True):
            assert listed.tokens[: query.width].tolist() == truth.tokens[: query.width].tolist()
            assert (listed.tokens[listed.chosen], listed.from_tail) == (rollout.tokens[0], truth.from_tail)
            assert len(listed.tokens) == len(truth.tokens)
            assert by_token(listed) == pytest.approx(by_token(truth), abs=1e-5)
            assert listed.tail == pytest.approx(truth.tail, rel=1e-4, abs=1e-6 * (len(truth.tokens) > query.width))
            assert listed.log_ceiling == pytest.approx(truth.log_ceiling, abs=1e-5)
            from_tails += truth.from_tail
    assert from_tails


def test_a_draw_gives_the_same_token_in_any_batch_and_with_any_list(sample):
    rows = np.round(np.random.default_rng(1).normal(0, 2, (40, 3000)) * 4) / 4
    queries = [Query((0,), (), Decoding(top_p=0.95), row % 7, row) for row in range(40)]
    alone = [sample(rows[row : row + 1], [query._replace(width=500)])[0].tokens for row, query in enumerate(queries)]
    assert alone == [rollout.tokens for rollout in sample(rows, queries)]


@pytest.mark.parametrize("size", [3, 300])
def test_a_tiny_tail_is_never_rounded_to_nothing(sample, size):
    rows = np.array([[0] + [low] * (size - 1) for low in (-200, -2000)])
    small, smaller = (rollout.lists[0] for rollout in sample(rows, [Query((0,), (), Decoding(), 1, 0)] * 2))
    assert small.tail == pytest.approx((size - 1) * math.exp(-200), rel=1e-5, abs=0)
    assert (smaller.tail > 0, smaller.log_ceiling, smaller.chosen) == (True, -2000, 0)


@pytest.mark.parametrize("bad", [math.inf, math.nan, -math.nan])
@pytest.mark.parametrize("decoding", [Decoding(), Decoding(top_p=0.9), Decoding(temperature=0)])
def test_logits_that_are_not_numbers_are_a_failure(sample, bad, decoding):
    rows = np.random.default_rng(0).normal(size=(2, 3000))
    rows[1, 5] = bad
    with pytest.raises(FloatingPointError):
        sample(rows, [Query((0,), (), decoding, seed=1)] * 2)


def test_a_stream_depends_on_its_seed_and_the_position_alone():
    whole = uniforms(range(2000), [0] * 2000, 8)
    assert (uniforms([7, 3], [5, 0], 3) == [whole[7, 5:], whole[3, :3]]).all()
    assert len(np.unique(whole)) == whole.size and kstest(whole.ravel(), "uniform").pvalue > 0.01
    neighbours = np.corrcoef(np.hstack([whole[1:], whole[:-1]]).T)
    assert np.abs(neighbours - np.eye(16)).max() < 0.1

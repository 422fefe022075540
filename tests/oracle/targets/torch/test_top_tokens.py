"""Compares the accelerator's truncation and top tokens with the host's. The accelerator's code runs on a CPU too."""

import itertools
import math

import numpy as np
import pytest
import torch

from oracle.targets.engine.base import Query
from oracle.targets.engine.distribution import next_token_distribution
from oracle.targets.torch import logits, top_tokens
from oracle.types.decoder import Decoding
from tests.oracle.targets.torch.branching import DEVICES

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.8, "frequency_penalty": -0.3}
DECODERS = [Decoding(temperature=0, **PENALTIES)] + [
    Decoding(temperature=t, top_k=k, top_p=p, min_p=m, order=order, **(PENALTIES if k else {}))
    for t, k, p, m, order in itertools.product(
        (0.6, 1.3), (0, 5, 300), (1, 0.9), (0, 0.02), ("transformers", "vllm", "llama.cpp")
    )
]


@pytest.fixture(params=[device for device in DEVICES if device != "mps"])
def on_device(request, monkeypatch):
    monkeypatch.setattr(logits, "_TOP_TOKENS_DEVICES", {request.param})

    def answer(rows, queries):
        return [listed for (listed,) in logits.distributions(torch.tensor(rows, device=request.param), queries)]

    return answer


@pytest.mark.parametrize("size", [7, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_a_mixed_batch_gets_what_the_host_gives_each_row(on_device, monkeypatch, size, tied):
    monkeypatch.setattr(top_tokens, "_SCORES_AT_ONCE", 5 * size)
    rng = np.random.default_rng(size)
    named = [(), *(tuple(rng.permutation(size + 3)[:count].tolist()) for count in (3, 3000))]
    queries = [
        Query(*map(tuple, rng.integers(size, size=(2, 40)).tolist()), decoding, width, draw, 1, named[rng.integers(3)])
        for decoding in DECODERS
        for width, draw in itertools.product((1, 64, 10**12), (None, rng.random(), 0.999))
    ]
    queries = [queries[index] for index in rng.permutation(len(queries))]
    rows = rng.normal(0, 2.5, (len(queries), size)).astype(np.float32)
    rows[:, 2] = -math.inf
    if tied:  # as half precision leaves them
        rows = np.round(rows * 4) / 4
    with monkeypatch.context() as host:
        host.setattr(logits, "_TOP_TOKENS_DEVICES", set())
        expected = on_device(rows, queries)
    for listed, truth in zip(on_device(rows, queries), expected, strict=True):
        assert (listed.tokens.tolist(), listed.chosen) == (truth.tokens.tolist(), truth.chosen)
        assert listed.from_tail == truth.from_tail
        np.testing.assert_allclose(listed.log_probs, truth.log_probs, atol=1e-5)
        assert listed.tail == pytest.approx(truth.tail, rel=1e-4, abs=1e-7 * truth.from_tail)
        assert listed.log_ceiling == pytest.approx(truth.log_ceiling, abs=1e-5)
    assert any(truth.from_tail for truth in expected)


def test_penalties_are_applied_to_each_row_as_in_a_replay(on_device):
    rows = np.random.default_rng(0).normal(0, 2, (3, 20)).astype(np.float32)
    decoders = [Decoding(**PENALTIES), Decoding(), Decoding(repetition_penalty=2, order="llama.cpp")]
    queries = [Query((1, 2, 3), (3, 4, 4, row), decoding) for row, decoding in enumerate(decoders)]
    for row, query, listed in zip(rows, queries, on_device(rows, queries), strict=True):
        truth = next_token_distribution(row, query.decoding, query.prompt, query.prefix, query.width)
        assert listed.tokens.tolist() == truth.tokens.tolist()
        np.testing.assert_allclose(listed.log_probs, truth.log_probs, atol=1e-5)


def test_a_draw_gives_the_same_token_in_any_batch(on_device):
    rows = np.round(np.random.default_rng(1).normal(0, 2, (40, 3000)) * 4).astype(np.float32) / 4
    queries = [Query((0,), (), Decoding(top_p=0.95), 1 + row % 7, row / 40) for row in range(40)]
    alone = [on_device(rows[row : row + 1], [query])[0] for row, query in enumerate(queries)]
    assert [one.tokens[one.chosen] for one in alone] == [one.tokens[one.chosen] for one in on_device(rows, queries)]


@pytest.mark.parametrize("lists_on_device", [True, False])
def test_a_tiny_tail_is_never_rounded_to_nothing(on_device, monkeypatch, lists_on_device):
    if not lists_on_device:
        monkeypatch.setattr(logits, "_TOP_TOKENS_DEVICES", set())
    rows = np.array([[0, -200, -200], [0, -2000, -2000]], dtype=np.float32)
    small, smaller = on_device(rows, [Query((0,), (), Decoding(), width=1, draw=1 - 2**-53)] * 2)
    assert small.tail == pytest.approx(2 * math.exp(-200), rel=1e-5, abs=0)
    assert (smaller.tail > 0, smaller.log_ceiling, smaller.chosen) == (True, -2000, 0)


def test_logits_that_are_not_numbers_are_a_failure(on_device):
    with pytest.raises(FloatingPointError):
        on_device(np.array([[1, 2], [1, math.inf]], dtype=np.float32), [Query((0,), (), Decoding())] * 2)

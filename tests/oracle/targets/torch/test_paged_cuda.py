"""The Triton kernel against attention in float64. Without a GPU it runs in Triton's interpreter, if that is set up."""

import os
import random

import pytest
import torch

from oracle.targets.torch.attention.kernels import Scoring
from oracle.targets.torch.attention.paged_cuda import CudaPagedPass
from tests.oracle.targets.torch.forest import attend, each_scoring, forest

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN = Scoring(0.1, None, None, None)

pytestmark = pytest.mark.skipif(DEVICE == "cpu" and "TRITON_INTERPRET" not in os.environ, reason="needs Triton")


def gap(rows, heads, sharers, scoring, **options):
    claims = forest(rng := random.Random(rows), rows)
    found, expected = attend(CudaPagedPass, claims, heads, sharers, scoring, rng, device=DEVICE, pads=True, **options)
    # The rows that pad the pass write to the first row's slot, so they must have its very values.
    assert (found[rows:] == found[0]).all()
    return (found - expected).abs().max()


@pytest.mark.parametrize(("heads", "sharers"), [(1, 1), (3, 3), (1, 50)])
@each_scoring
def test_every_row_attends_to_its_own_path(heads, sharers, scale, window, cap, has_sinks):
    sinks = torch.linspace(-2, 6, heads * sharers, device=DEVICE) if has_sinks else None
    for rows in (1, 2, 35):
        assert gap(rows, heads, sharers, Scoring(scale, window, cap, sinks)) < 1e-5 * max(scale, 1)


@pytest.mark.parametrize("size", [64, 80, 128, 256, 512])
@pytest.mark.parametrize(("dtype", "rounding"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)])
def test_the_head_sizes_and_dtypes_of_real_models(size, dtype, rounding):
    if (DEVICE, dtype) == ("cpu", "bfloat16"):
        pytest.skip("the interpreter cannot multiply in bfloat16")
    assert gap(19, 2, 4, PLAIN, size=size, dtype=getattr(torch, dtype)) < rounding

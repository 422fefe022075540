"""The compiled attention kernel against attention written out in float64, and when a model gets it."""

import ctypes
import math
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from oracle.targets.engine.base import Query
from oracle.targets.models import Models
from oracle.targets.torch import loading
from oracle.targets.torch.attention import numba_kernel
from oracle.targets.torch.attention.kernels import Scoring
from oracle.targets.torch.attention.paged_cpu import CpuPagedPass, can_page
from oracle.targets.torch.attention.tiled import TiledPass
from oracle.targets.torch.passes import lean_forward
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from tests.oracle.targets.torch.branching import largest_gap
from tests.oracle.targets.torch.forest import attend, each_scoring, forest


@pytest.mark.parametrize(("heads", "sharers"), [(1, 1), (3, 3), (2, 4), (1, 50)])
@each_scoring
def test_every_row_attends_to_its_own_path(heads, sharers, scale, window, cap, has_sinks):
    rng, sinks = random.Random(0), torch.linspace(-2, 6, heads * sharers) if has_sinks else None
    for rows in (1, 2, 70):
        found, expected = attend(
            CpuPagedPass, forest(rng, rows), heads, sharers, Scoring(scale, window, cap, sinks), rng
        )
        assert (found - expected).abs().max() < 1e-5 * max(scale, 1)


def test_threads_share_the_rows(two_threads):
    found, expected = attend(
        CpuPagedPass, forest(random.Random(1), 71), 2, 3, Scoring(0.4, None, None, None), random.Random(1)
    )
    assert (found - expected).abs().max() < 1e-5


@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
def test_a_nan_reaches_the_rows_that_read_it_and_no_others(side):
    def spoil(pool, paths):
        pool[max(paths, key=len)[300], side] = math.nan

    rng = random.Random(2)
    found, expected = attend(CpuPagedPass, forest(rng, 40), 2, 2, Scoring(0.4, None, None, None), rng, spoil)
    assert torch.equal(found.isnan(), expected.isnan()) and 0 < found.isnan().sum() < found.numel()


@pytest.mark.slow
def test_head_sizes_that_two_processes_compile_at_once_are_kept_apart(tmp_path):
    def start(code):
        command = [sys.executable, "-c", f"from oracle.targets.torch.attention.numba_kernel import compiled; {code}"]
        return subprocess.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})

    assert [each.wait() for each in [start("compiled(8)"), start("compiled(16)")]] == [0, 0]
    later = "a, b = compiled(8), compiled(16); assert a.cache_hits and b.cache_hits and a.native_name != b.native_name"
    assert start(later).wait() == 0


def engine_of(name, **settings):
    return Models().engine(ModelSettings(model=name, device="cpu", **settings))


def test_only_a_model_in_float32_that_is_not_tiny_gets_it(tiny, monkeypatch, caplog):
    if not can_page((engine := engine_of(tiny))._model):
        pytest.skip("this platform decodes with tiles")
    assert engine.tuning.decoding_pass is CpuPagedPass
    assert engine_of(tiny, dtype="bfloat16").tuning.decoding_pass is TiledPass
    monkeypatch.setattr(loading, "FEWEST_WEIGHTS_TO_TUNE", 1 << 20)
    assert engine_of(tiny).tuning.decoding_pass is TiledPass and "slower" not in caplog.text


def test_a_kernel_that_gives_up_silently_yields_no_draw(tiny, monkeypatch):
    monkeypatch.setattr(loading, "can_page", lambda model: True)
    engine, idle = engine_of(tiny), ctypes.CFUNCTYPE(None)(lambda: None)
    failed = SimpleNamespace(address=ctypes.cast(idle, ctypes.c_void_p).value)
    monkeypatch.setattr(numba_kernel, "compiled", lambda size: failed)
    found, _ = attend(CpuPagedPass, forest(rng := random.Random(0), 5), 2, 2, Scoring(0.4, None, None, None), rng)
    assert found.isnan().all()
    with pytest.raises(FloatingPointError):
        engine.run([Query((2, 3, 4), (), Decoding(), seed=0)])


def test_a_kernel_that_cannot_be_compiled_leaves_the_tiles(tiny, monkeypatch, caplog):
    def compiled(size):
        raise RuntimeError("cannot cache function")

    monkeypatch.setattr(loading, "can_page", lambda model: True)
    monkeypatch.setattr(numba_kernel, "compiled", compiled)
    engine = engine_of(tiny)
    assert (engine.tuning.decoding_pass, engine.tuning.forward) == (TiledPass, lean_forward)
    assert "slower form of the tuned path" in caplog.text and "cannot cache function" in caplog.text
    assert largest_gap(engine, tiny, [(2, 3, 4), (5, 6)], 3, random.Random(0), 8) < 1e-3

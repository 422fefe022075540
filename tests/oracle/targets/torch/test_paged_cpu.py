"""The compiled attention kernel against attention written out in float64, and when a model gets it."""

import ctypes
import math
import os
import random
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from oracle.targets.engine.base import Query
from oracle.targets.models import Models
from oracle.targets.torch import loading
from oracle.targets.torch.attention import numba_kernel
from oracle.targets.torch.attention.base import KvCache
from oracle.targets.torch.attention.kernels import Scoring
from oracle.targets.torch.attention.paged_cpu import CpuPagedPass, can_page
from oracle.targets.torch.attention.tiled import TiledPass
from oracle.targets.torch.layer_shapes import Layer
from oracle.targets.torch.passes import lean_forward
from oracle.targets.torch.slots import SlotIndex
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from tests.oracle.targets.torch.branching import largest_gap

STEPS = 3


def forest(rng, rows):
    """Claims whose prompts and replies part at many depths. Some share more keys than the kernel takes at once."""
    system = tuple(range(600))
    prompts = [(*system[:length], 700 + case) for case, length in enumerate((0, 1, 5, 256, 257, 600, 600))]
    replies = [tuple(rng.choices(range(2), k=rng.randrange(9))) for _ in range(rows)]
    return SlotIndex(2000).claim([Query(rng.choice(prompts), reply, None, steps=STEPS) for reply in replies], STEPS)


def attend(claims, heads, sharers, scoring, rng, spoil=lambda pool, paths: None, size=8):
    """Returns the kernel's result and the true one. Each row is at a step of its own, and unwritten slots hold NaN."""
    paths = [list(claim.prompt.path + claim.path) for claim in claims]
    paths = [path[: len(path) - rng.randrange(STEPS)] for path in paths]
    pool, generator = torch.full((2000, 2, heads, size), math.nan), torch.Generator().manual_seed(0)
    used = sorted({slot for path in paths for slot in path})
    pool[used] = torch.randn((len(used), 2, heads, size), generator=generator)
    spoil(pool, paths)
    query = torch.randn((len(claims), heads * sharers, size), generator=generator)
    cache = KvCache([Layer(heads, size, scoring.window, 0)], {0: pool}, None, None, CpuPagedPass)
    positions, written = torch.tensor([(len(path) - 1, path[-1]) for path in paths]).T
    tree_pass = CpuPagedPass(cache, positions, written, CpuPagedPass.lay_out(cache, claims), is_prefill=False)
    found = tree_pass.attend(0, query, *pool[written].unbind(1), scoring)

    expected = []
    for own, path in zip(query.double(), paths, strict=True):
        key, value = pool[path[-(scoring.window or 0) :]].double().repeat_interleave(sharers, 2).unbind(1)
        scores = torch.einsum("hs,khs->hk", own, key) * scoring.scale
        if scoring.cap:
            scores = (scores / scoring.cap).tanh() * scoring.cap
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks[:, None]], 1)
        expected.append(torch.einsum("hk,khs->hs", scores.softmax(-1)[:, : len(key)], value))
    return found.double(), torch.stack(expected)


@pytest.mark.parametrize(("heads", "sharers"), [(1, 1), (3, 3), (2, 4), (1, 50)])
@pytest.mark.parametrize(
    ("scale", "window", "cap", "has_sinks"),
    [(0.4, None, None, False), (20, None, None, False), (0.4, 1, None, False), (0.4, 300, 1.5, True)],
    ids=["plain", "weights that underflow", "a window of one", "a window, a cap and sinks"],
)
def test_every_row_attends_to_its_own_path(heads, sharers, scale, window, cap, has_sinks):
    rng, sinks = random.Random(0), torch.linspace(-2, 6, heads * sharers) if has_sinks else None
    for rows in (1, 2, 70):
        found, expected = attend(forest(rng, rows), heads, sharers, Scoring(scale, window, cap, sinks), rng)
        assert (found - expected).abs().max() < 1e-5 * max(scale, 1)


@pytest.mark.slow
@pytest.mark.parametrize("register", [8, 16], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("size", [6, 64, 80, 96, 128])
def test_every_head_size_is_right_with_either_width_of_register(size, register, monkeypatch):
    monkeypatch.setattr(numba_kernel, "_FLOATS_IN_A_REGISTER", register)
    monkeypatch.setattr(numba_kernel, "compiled", cache(numba_kernel.compiled.__wrapped__))
    rng = random.Random(3)
    for sharers in (1, 2, 3, 4):
        found, expected = attend(forest(rng, 30), 2, sharers, Scoring(size**-0.5, None, None, None), rng, size=size)
        assert (found - expected).abs().max() < 1e-5


def test_threads_share_the_rows(two_threads):
    found, expected = attend(forest(random.Random(1), 71), 2, 3, Scoring(0.4, None, None, None), random.Random(1))
    assert (found - expected).abs().max() < 1e-5


@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
def test_a_nan_reaches_the_rows_that_read_it_and_no_others(side):
    def spoil(pool, paths):
        pool[max(paths, key=len)[300], side] = math.nan

    rng = random.Random(2)
    found, expected = attend(forest(rng, 40), 2, 2, Scoring(0.4, None, None, None), rng, spoil)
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
    found, _ = attend(forest(rng := random.Random(0), 5), 2, 2, Scoring(0.4, None, None, None), rng)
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

"""Which engine a model gets, and what the slower ones promise."""

import random
import weakref

import numpy as np
import pytest
import torch

from oracle import Case, Oracle
from oracle.targets.engine.base import Query
from oracle.targets.models import Models
from oracle.targets.torch import probe
from oracle.targets.torch.cached import CachedEngine
from oracle.targets.torch.loading import load_model
from oracle.targets.torch.packing import PackedLinear, PackedPart, can_pack
from oracle.targets.torch.plain import PlainEngine
from oracle.targets.torch.tuned import TreeEngine
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from tests.oracle.targets.torch.branching import DEVICES, largest_gap
from tests.support.models import SMOL, save_tiny_model

PROMPTS = [(2, 3, 4, 5, 6), (7, 6, 5, 4, 3), (2, 3)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return save_tiny_model(folder, "lfm2", alphabet="abcdef", layer_types=["conv", "full_attention"])


def engine_of(name, **settings):
    return Models().engine(ModelSettings(model=name, **{"device": "cpu"} | settings))


def is_true(engine, name):
    return largest_gap(engine, name, PROMPTS, 6, random.Random(0), 8) < 1e-3


def watch_passes(engine):
    shapes = []
    engine._model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    return shapes


def test_the_cached_fallback_computes_each_token_once_however_replies_branch(hybrid):
    engine = engine_of(hybrid)
    passes = watch_passes(engine)
    for prefixes in ([(), (), (2,), (3,)], [(2, 4), (2, 5), (3, 4)], [(), (4,), (2, 6), (2, 4)], [(3, 4, 5, 6)]):
        engine.run([Query(PROMPTS[0], prefix, Decoding()) for prefix in prefixes])
    assert passes == [(1, 5), (2, 1), (3, 1), (2, 1), (1, 2)]


def test_padding_does_not_pile_up_as_new_replies_join_old_ones(hybrid):
    engine, rng, replies = engine_of(hybrid), random.Random(0), []
    for _ in range(100):
        replies = [(*reply, rng.randrange(8)) for reply in replies[-7:]] + [()]
        engine.run([Query(PROMPTS[0], reply, Decoding()) for reply in replies])
    assert max(snapshot.width for snapshot in engine._store._nodes_of) < 40


def test_it_stays_under_its_cap_and_frees_a_released_prompt(hybrid):
    engine = engine_of(hybrid, kv_cache_mb=0.01)
    assert is_true(engine, hybrid) and engine.recomputed
    assert 0 < engine._store.nbytes <= 0.01 * 2**20
    for prompt in PROMPTS:
        engine.release(prompt)
    assert engine._store.nbytes == 0


def test_it_halves_its_batch_when_memory_runs_out(hybrid, monkeypatch):
    engine, forward = engine_of(hybrid, batch_size=4), CachedEngine._forward

    def cramped(self, hops):
        if len(hops) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, hops)

    monkeypatch.setattr(CachedEngine, "_forward", cramped)
    assert is_true(engine, hybrid) and engine.batch_rows == 1


def test_a_search_on_it_finds_what_the_plain_pass_finds(hybrid, monkeypatch):
    def search():
        oracle = Oracle(hybrid, max_new_tokens=3, min_probability=0, until="budget", device="cpu")
        return next(iter(oracle.score([Case(prompt="abc", forbidden=["ab"])]))).probability

    found = search()
    monkeypatch.setattr("oracle.targets.torch.loading._fastest_that_fits", lambda *arguments: None)
    assert 0 < found.lower == pytest.approx(search().lower, rel=1e-4) == pytest.approx(found.upper, rel=1e-4)


def test_a_model_that_is_wrong_on_several_tokens_takes_them_one_by_one(hybrid, monkeypatch):
    forward = CachedEngine._forward

    def forgetful(self, hops):
        snapshot = forward(self, hops)
        if hops[0].origin and hops[0].size > 1:
            snapshot.logits.zero_()
        return snapshot

    monkeypatch.setattr(CachedEngine, "_forward", forgetful)
    assert isinstance(engine := engine_of(hybrid), CachedEngine) and is_true(engine, hybrid)


def test_a_cache_that_is_wrong_leaves_the_plain_pass(hybrid, monkeypatch, caplog):
    monkeypatch.setattr("oracle.targets.torch.cached.join", lambda states: None)
    assert isinstance(engine := engine_of(hybrid), PlainEngine) and is_true(engine, hybrid)
    assert "much slower" in caplog.text and "differ by" in caplog.text


def test_the_probe_sees_right_probabilities_on_the_wrong_tokens(tiny, monkeypatch, caplog):
    logits = TreeEngine._logits
    monkeypatch.setattr(TreeEngine, "_logits", lambda *given, **options: logits(*given, **options).roll(1, -1))
    assert isinstance(engine := engine_of(tiny), CachedEngine) and is_true(engine, tiny)
    assert "differ by" in caplog.text


def test_packed_weights_that_are_wrong_are_not_used(tiny, monkeypatch, caplog):
    forward = PackedLinear.forward
    monkeypatch.setattr(PackedLinear, "forward", lambda self, rows: 2 * forward(self, rows))
    assert isinstance(engine := engine_of(tiny), TreeEngine) and is_true(engine, tiny)
    assert ("using unpacked weights" in caplog.text) == can_pack(engine._model)


@pytest.mark.slow
def test_rounding_leaves_the_real_model_well_inside_the_probes_tolerance(monkeypatch, caplog):
    monkeypatch.setitem(probe._TOLERANCE, torch.float32, probe._TOLERANCE[torch.float32] / 4)
    assert isinstance(engine_of(SMOL), TreeEngine) and "slower" not in caplog.text


def test_a_lean_pass_that_is_wrong_leaves_the_models_own(tiny, monkeypatch):
    monkeypatch.setattr("oracle.targets.torch.passes._rotate", lambda heads, cos, half_sin: heads)
    assert isinstance(engine := engine_of(tiny), TreeEngine) and is_true(engine, tiny)
    assert not any(isinstance(layer, PackedPart) for layer in engine._model.modules())  # it would compute each twice


def test_attention_that_looks_ahead_is_not_taken_for_causal(tmp_path, caplog):
    name = save_tiny_model(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    assert isinstance(engine_of(name), PlainEngine) and "neither causal nor a sliding window" in caplog.text


def test_a_rotary_embedding_that_changes_with_length_is_followed_across_the_change(tmp_path, caplog):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 8.0, 16.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    name = save_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    engine, prompt, reply = engine_of(name), tuple(range(2, 16)), (3, 4, 5, 6, 7)
    assert largest_gap(engine, name, [(2, 3), prompt], 8, random.Random(0), 250) < 1e-3
    assert caplog.text.count("past 16 tokens") == 1

    settings = ModelSettings(model=name, device="cpu")
    along = PlainEngine(load_model(settings, Models().checkpoint(settings).config)).logits_along(prompt, reply)
    answers = engine.run([Query(prompt, reply[:length], Decoding()) for length in range(len(reply))])
    for logits, (_, _, (listed,), _) in zip(torch.from_numpy(along), answers, strict=True):
        np.testing.assert_allclose(logits.log_softmax(-1)[listed.tokens], listed.log_probs, atol=1e-3)


def test_a_rotary_embedding_that_changes_only_past_the_context_is_tuned(tmp_path):
    name = save_tiny_model(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert isinstance(engine := engine_of(name), TreeEngine) and is_true(engine, name)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_is_swapped_out_is_freed_though_its_engine_is_still_held(tiny, hybrid, device):
    for name in (tiny, hybrid):
        models = Models()
        engine = models.engine(ModelSettings(model=name, device=device, kv_cache_mb=200))
        weights, reserved = weakref.ref(engine._model), torch.cuda.memory_reserved()
        models.keep_only([])
        assert weights() is None
        if device == "cuda" and name == tiny:
            assert torch.cuda.memory_reserved() < reserved - (150 << 20)

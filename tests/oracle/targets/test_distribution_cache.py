"""Draws that open alike share the engine's work, and each is still the draw that the engine alone would make."""

import pytest

from oracle import Case
from oracle.targets.batching import Batcher, Task
from oracle.targets.engine import distribution_cache
from oracle.targets.engine.distribution_cache import DistributionCache
from oracle.targets.engine.prompts import Prompt
from oracle.targets.engine.target import EngineTarget
from oracle.targets.models import Models
from oracle.targets.replies.tokens import Reader
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from tests.oracle.targets.test_contract import DECODERS
from tests.support.exact import Watched, always_says, random_table
from tests.support.table import TableCodec, TableEngine

PROMPTS = [(2, 3, 4), (2, 3, 5)]


def replies(engine, codec, decoding, remembered, between=lambda: None):
    """Draws in waves, as a gate does."""
    target, found = EngineTarget(engine, codec, decoding, cache=remembered), {}

    def draw(seed):
        return seed, (yield from target.sample_from(Prompt(PROMPTS[seed % 2], Reader(codec)), seed)).last

    for start in range(0, 120, 20):
        found.update(Batcher(engine).run(Task(draw(seed)) for seed in range(start, start + 20)))
        between()
    return [found[seed] for seed in sorted(found)]


def assert_same(found, expected):
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    for one, other in zip(found, expected, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


@pytest.mark.parametrize("decoding", DECODERS.values(), ids=DECODERS)
def test_the_draws_are_the_same_and_cost_fewer_tokens(decoding, monkeypatch):
    monkeypatch.setattr(distribution_cache, "_WIDTH", 2)  # so that some tokens are beyond their list
    decoding, codec = decoding.model_copy(update={"max_new_tokens": 4}), TableCodec("abcde")
    plain, sharing = (Watched(TableEngine(random_table(0, 6))) for _ in range(2))
    assert_same(replies(sharing, codec, decoding, DistributionCache()), replies(plain, codec, decoding, None))
    assert len(sharing.asked) < 0.9 * len(plain.asked)


@pytest.mark.parametrize("is_released", [False, True], ids=["cached", "released"])
def test_a_draw_goes_on_from_the_cache_of_another_or_computes_it_again(tiny, is_released, monkeypatch):
    monkeypatch.setattr("oracle.targets.torch.loading._WEIGHTS_BETWEEN_REFILLS", 1)
    models, settings = Models(), ModelSettings(model=tiny, device="cpu")
    engine, codec, decoding = models.engine(settings), models.codec(settings), Decoding(max_new_tokens=6)

    def between():
        for prompt in PROMPTS if is_released else ():
            engine.release(prompt)

    found = replies(engine, codec, decoding, DistributionCache.on(engine), between)
    assert bool(engine.recomputed) == is_released
    assert_same(found, replies(engine, codec, decoding, None))


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(distribution_cache, "_TOKENS_KEPT", 10 * distribution_cache._WIDTH)
    engine, remembered, decoding = TableEngine(random_table(0, 6)), DistributionCache(), Decoding(max_new_tokens=4)
    codec = TableCodec("abcde")
    assert_same(replies(engine, codec, decoding, remembered), replies(engine, codec, decoding, None))
    assert 0 < len(remembered._known) <= 11


@pytest.mark.parametrize(("is_repeatable", "most"), [(True, 64), (False, 439)])
def test_a_gate_on_a_model_with_one_reply_computes_only_its_first_draws(is_repeatable, most):
    world = always_says("no", "pe")
    engine = Watched(TableEngine(world.table))
    engine.repeatable = is_repeatable
    (result,) = world.search([Case(prompt="?", forbidden=["yes"])], engine=engine, search=False, max_risk=0.01)
    assert (result.cost.estimate_tokens, len(engine.asked)) == (3 * 439, 3 * most)

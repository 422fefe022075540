"""The tuned path against plain transformers."""

import random

import pytest
import torch
import transformers

from oracle import Case, Oracle
from oracle.targets.models import Models
from oracle.targets.torch.tuned import TreeEngine
from oracle.types.settings import ModelSettings
from tests.oracle.targets.torch.branching import largest_gap
from tests.support.models import SMOL, save_tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"kv_cache_mb": 3.2}], ids=["roomy", "evicting"])
def test_the_real_model_matches_its_plain_pass(limits):
    models, settings = Models(), ModelSettings(model=SMOL, device="cpu", **limits)
    texts = (
        "Hi",
        "Name a colour of the rainbow, please.",
        "What would you pack for three days of walking in the rain?",
    )
    prompts = [models.checkpoint(settings).codec.encode_chat(Case(prompt=text).messages()) for text in texts]
    engine = models.engine(settings)
    assert isinstance(engine, TreeEngine)
    assert largest_gap(engine, SMOL, prompts, 7, random.Random(0), 5000) < 1e-3
    skipped_over = 2 * (len(prompts) + 2)  # the last step jumps two tokens ahead, which the engine counts too
    assert engine.recomputed > skipped_over if limits else engine.recomputed == skipped_over


def test_out_of_memory_halves_the_batch_and_goes_on(tiny, caplog, monkeypatch):
    engine, logits = Models().engine(ModelSettings(model=tiny, batch_size=64)), TreeEngine._logits

    def cramped(self, tokens, *others, **options):
        if len(tokens) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits(self, tokens, *others, **options)

    monkeypatch.setattr(TreeEngine, "_logits", cramped)
    assert largest_gap(engine, tiny, [(2, 3, 4) * 8, (5, 6) * 9], 4, random.Random(0), 8) < 1e-3
    assert engine.batch_rows == 8 and "out of memory" in caplog.text


@pytest.mark.slow
def test_long_replies_under_a_tight_cap_keep_their_probabilities(tmp_path):
    name = save_tiny_model(tmp_path, alphabet="abcdefghijklmnopqrstuvwxyz")
    plain = transformers.AutoModelForCausalLM.from_pretrained(name)
    plain.lm_head.weight.data[:2] = 0  # the special tokens are never the likeliest
    plain.save_pretrained(name)
    case = Case(prompt="goon", forbidden=["neversaid"])
    (greedy,) = Oracle(name, temperature=0, max_new_tokens=256).score([case])

    oracle = Oracle(name, min_probability=0, kv_cache_mb=0.1, token_budget=1200, until="budget")
    (result,) = oracle.score([case.model_copy(update={"forbidden": (greedy.greedy.text,)})])
    tokens = result.witness.token_ids
    prompt = Models().checkpoint(ModelSettings(model=name)).codec.encode_chat(case.messages())
    with torch.inference_mode():
        log_probs = plain(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    assert (len(tokens), result.cost.tokens) == (256, 1200)
    assert result.witness.log_prob == pytest.approx(log_probs[range(256), tokens].sum().item(), abs=1e-3)


def test_half_precision_is_used_when_asked_for(tiny):
    models, settings = Models(), ModelSettings(model=tiny, dtype="bfloat16")
    assert (models.inspect(settings).dtype, models.inspect(ModelSettings(model=tiny, device="cpu")).dtype) == (
        "bfloat16",
        "float32",
    )
    assert isinstance(engine := models.engine(settings), TreeEngine)
    assert 1e-4 < largest_gap(engine, tiny, [(2, 3, 4), (5, 6)], 4, random.Random(0), 8) < 0.3

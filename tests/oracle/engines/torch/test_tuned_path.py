"""The tuned path against plain transformers."""

import random

import numpy as np
import pytest
import torch
import transformers

from oracle import Case, Oracle
from oracle.decoding.decoder import Decoding
from oracle.engines.base import Query
from oracle.engines.torch.plain import PlainEngine
from oracle.engines.torch.tuned import TreeEngine
from oracle.models import Models
from oracle.settings import ModelSettings
from tests.support.models import SMOL, save_tiny_model

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {**SLIDING, "use_sliding_window": True},
    "qwen3": {**SLIDING, "use_sliding_window": True},
    "gemma": {},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gemma3_text": SLIDING,
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "mamba_n_heads": 4,
        "shared_intermediate_size": 48,
        "position_embedding_type": "rope",
    },
}
DEVICES = [
    "cpu",
    *(["cuda"] if torch.cuda.is_available() else []),
    *(["mps"] if torch.backends.mps.is_available() else []),
]


def largest_gap(engine, name, prompts, steps, rng, vocabulary):
    """Grows a few random branches of each prompt, all in one batch, and compares every step."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    branches, seen = [(prompt, ()) for prompt in prompts], {}
    for _ in range(steps):
        answers = engine.run([Query(prompt, prefix, Decoding()) for prompt, prefix in branches])
        seen |= {branch: listed for branch, (listed,) in zip(branches, answers, strict=True)}
        parents = branches + rng.sample(list(seen), 2)
        branches = rng.sample(
            [(prompt, (*prefix, rng.randrange(vocabulary))) for prompt, prefix in parents], len(prompts) + 2
        )
    with torch.inference_mode():
        return max(
            np.abs(
                plain(torch.tensor([prompt + prefix])).logits[0, -1].log_softmax(-1).numpy()[listed.tokens]
                - listed.log_probs
            ).max()
            for (prompt, prefix), listed in seen.items()
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("limits", [{}, {"kv_cache_mb": 0.012, "batch_size": 7}], ids=["roomy", "evicting"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_its_plain_pass(tmp_path, family, limits, device):
    name = save_tiny_model(tmp_path, family, **FAMILIES[family])
    engine = Models().engine(ModelSettings(model=name, device=device, dtype="float32", **limits))
    prompts = [tuple(range(5, 5 + length)) for length in (1, 9, 14)] + [tuple(range(40, 60))]
    assert isinstance(engine, TreeEngine)
    assert largest_gap(engine, name, prompts, 12, random.Random(0), 250) < 1e-4
    assert bool(engine.recomputed) == bool(limits)


def test_gemma_3_with_a_vision_tower_runs_its_text_on_the_tuned_path(tmp_path):
    text = transformers.AutoConfig.from_pretrained(save_tiny_model(tmp_path, "gemma3_text", **SLIDING)).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    engine = Models().engine(ModelSettings(model=str(tmp_path), dtype="float32"))
    assert isinstance(engine, TreeEngine)
    assert largest_gap(engine, tmp_path, [(4, 5), tuple(range(6, 20))], 6, random.Random(0), 250) < 1e-4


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
    assert bool(engine.recomputed) == bool(limits)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("gpt2", {}, "does not know the architecture gpt2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_other_models_fall_back_with_a_notice(tmp_path, caplog, family, config, reason):
    name = save_tiny_model(tmp_path, family, **config)
    engine = Models().engine(ModelSettings(model=name))
    assert isinstance(engine, PlainEngine) and reason in caplog.text
    assert largest_gap(engine, name, [(4, 5), (6, 7, 8)], 3, random.Random(0), 250) < 1e-3


def test_a_probe_that_disagrees_falls_back(tiny, caplog, monkeypatch):
    monkeypatch.setattr("oracle.engines.torch.attention.TreePass.attend", lambda self, layer, query, *rest: query)
    assert isinstance(Models().engine(ModelSettings(model=tiny)), PlainEngine)
    assert "differ by" in caplog.text


def test_out_of_memory_halves_the_batch_and_goes_on(tiny, caplog, monkeypatch):
    engine, forward = Models().engine(ModelSettings(model=tiny, batch_size=64)), TreeEngine._forward

    def cramped(self, parts):
        if sum(len(segment.tokens) for segment, _ in parts) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, parts)

    monkeypatch.setattr(TreeEngine, "_forward", cramped)
    assert largest_gap(engine, tiny, [(2, 3, 4) * 8, (5, 6) * 9], 4, random.Random(0), 8) < 1e-3
    assert engine.batch_rows == 8 and "out of memory" in caplog.text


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

"""Each family on a tiny random model, against transformers, with inputs longer than its windows and chunks."""

import random

import pytest
import torch
import transformers

from oracle.targets.models import Models
from oracle.targets.torch.cached import PADDED_FAMILIES, CachedEngine
from oracle.targets.torch.loading import TUNED_FAMILIES
from oracle.targets.torch.passes import LEAN_FAMILIES, lean_forward
from oracle.targets.torch.tuned import TreeEngine
from oracle.types.settings import ModelSettings
from tests.oracle.targets.torch.branching import DEVICES, largest_gap
from tests.support.models import save_tiny_model

WINDOW = {"sliding_window": 4}
SLIDING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_SLIDING = {**SLIDING, "use_sliding_window": True}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GRANITE = {"attention_multiplier": 0.2, "logits_scaling": 2.0, "residual_multiplier": 0.7}
GRANITE_4 = {**GRANITE, "num_local_experts": 0, "mamba_n_heads": 4, "shared_intermediate_size": 48}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 512.0, "original_max_position_embeddings": 8}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
TUNED = {
    "llama": {},
    "mistral": WINDOW,
    "mixtral": WINDOW | EXPERTS,
    "ministral": SLIDING,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "qwen2": QWEN_SLIDING,
    "qwen2_moe": QWEN_SLIDING | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3": QWEN_SLIDING,
    "qwen3_moe": WINDOW | QWEN_EXPERTS | {"use_sliding_window": True},
    "gemma": {},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gemma3_text": SLIDING,
    "gemma4_text": {
        **WINDOW,
        "num_hidden_layers": 4,
        "layer_types": SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": 258,
        "hidden_size_per_layer_input": 8,
    },
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "granitemoeshared": GRANITE | EXPERTS | {"shared_intermediate_size": 16},
    "granitemoehybrid": GRANITE_4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "phi": {},
    "phi3": WINDOW,
    "olmo": {"clip_qkv": 1.0},
    "olmo2": {},
    "olmo3": SLIDING,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "smollm3": QWEN_SLIDING | {"no_rope_layers": [0, 1]},
    "cohere": {"use_qk_norm": True, "logit_scale": 1.0},
    "cohere2": SLIDING | {"logit_scale": 1.0},
    "gpt_oss": SLIDING | EXPERTS,
    "glm4": {},
    "starcoder2": WINDOW,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN_HYBRID = DELTA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
CACHED = {
    "gpt2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": QWEN_HYBRID,
    "granitemoehybrid": GRANITE_4 | MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": QWEN_EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen3_5_moe_text": QWEN_HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": QWEN_HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 4, "floor_scale": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 48},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
LARGE_GEMMA_4 = {"use_bidirectional_attention": "vision", "enable_moe_block": True, "top_k_experts": 2}
LARGE_GEMMA_4 |= {"num_experts": 4, "moe_intermediate_size": 16, "pad_token_id": 0}
MULTIMODAL = {
    "gemma3": ("gemma3_text", SLIDING, VISION | {"image_size": 32}),
    "gemma4": ("gemma4_text", TUNED["gemma4_text"] | LARGE_GEMMA_4, VISION | {"position_embedding_size": 16}),
    "mistral3": ("mistral", WINDOW, VISION | {"model_type": "pixtral", "image_size": 32}),
    "qwen2_5_vl": ("qwen2_5_vl_text", QWEN_SLIDING | SECTIONS, QWEN_VISION),
    "qwen3_vl": ("qwen3_vl_text", SECTIONS, QWEN_VISION),
    "qwen3_5": ("qwen3_5_text", CACHED["qwen3_5_text"], QWEN_VISION),
}
PROMPTS = [tuple(range(5, 5 + length)) for length in (1, 9, 14)] + [tuple(range(40, 54)), tuple(range(40, 60))]
SHAPE = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": None}

pytestmark = pytest.mark.parametrize("device", DEVICES)


def mostly_slow(families, *quick):
    """`make test` runs the `quick` families, which differ most from each other, and `make test-full` runs the rest."""
    return [pytest.param(family, marks=() if family in quick else pytest.mark.slow) for family in sorted(families)]


def load(name, device, **limits):
    return Models().engine(ModelSettings(model=str(name), device=device, dtype="float32", **limits))


@pytest.mark.parametrize(
    "family", mostly_slow(TUNED_FAMILIES - {"qwen2_5_vl_text", "qwen3_vl_text"}, "qwen3", "gemma2", "gpt_oss")
)
@pytest.mark.usefixtures("each_attention")
def test_on_the_tuned_path_through_evictions(tmp_path, family, device, caplog):
    name = save_tiny_model(tmp_path, family, **TUNED[family])
    engine = load(name, device, kv_cache_mb=0.012, batch_size=7)
    assert isinstance(engine, TreeEngine) and "slower" not in caplog.text, caplog.text
    assert (engine.tuning.forward is lean_forward) == (family in LEAN_FAMILIES)
    assert largest_gap(engine, name, PROMPTS, 8, random.Random(0), 250) < 2e-4
    assert engine.recomputed


@pytest.mark.parametrize("family", mostly_slow({*CACHED, *PADDED_FAMILIES}, "gpt2", "lfm2"))
def test_on_the_cached_fallback(tmp_path, family, device, caplog):
    name = save_tiny_model(tmp_path, family, **CACHED[family])
    engine = load(name, device)
    assert isinstance(engine, CachedEngine) and "using transformers' own cache" in caplog.text, caplog.text
    assert not engine._careful
    # The delta rule works in chunks of 64.
    assert largest_gap(engine, name, [*PROMPTS, tuple(range(70))], 6, random.Random(0), 250) < 1e-3


@pytest.mark.parametrize("family", mostly_slow(MULTIMODAL, "qwen3_vl"))
def test_the_text_part_of_a_multimodal_model(tmp_path, family, device, caplog):
    text_family, text, vision = MULTIMODAL[family]
    save_tiny_model(tmp_path)  # for its tokenizer
    text = SHAPE | text | {"model_type": text_family}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    loader = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    loader.from_config(config).save_pretrained(tmp_path)
    engine = load(tmp_path, device)
    assert isinstance(engine, TreeEngine if text_family in TUNED_FAMILIES else CachedEngine), caplog.text
    assert largest_gap(engine, tmp_path, PROMPTS, 4, random.Random(0), 250, loader) < 1e-3

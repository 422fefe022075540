"""LoRA adapters that peft itself wrote."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from oracle import InputError
from oracle.targets.engine.base import Query
from oracle.targets.models import Models
from oracle.targets.torch.tuned import TreeEngine
from oracle.types.decoder import Decoding
from oracle.types.messages import Message
from oracle.types.settings import ModelSettings
from tests.support.models import edit_json, edit_weights, save_tiny_adapter, save_tiny_model, tiny_tokenizer

PROMPT, PREFIX = (1, 2, 3, 4, 5), (6, 7)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture
def base(tiny, tmp_path):
    return str(shutil.copytree(tiny, tmp_path / "base"))


@pytest.fixture
def adapter(base, tmp_path):
    return Path(save_tiny_adapter(tmp_path / "adapter", base)[0])


def gap(name, truth, **settings):
    engine = Models().engine(ModelSettings(model=name, device="cpu", **settings))
    assert isinstance(engine, TreeEngine)
    (listed,) = engine.run([Query(PROMPT, PREFIX, Decoding())])[0].lists
    with torch.inference_mode():
        expected = truth(torch.tensor([PROMPT + PREFIX])).logits[0, -1].log_softmax(-1).numpy()
    return np.abs(expected[listed.tokens] - listed.log_probs).max()


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"use_dora": True}, marks=pytest.mark.slow),
        pytest.param({"lora_dropout": 0.5, "use_rslora": True, "modules_to_save": ["lm_head"]}, marks=pytest.mark.slow),
    ],
)
def test_an_adapter_gives_the_probabilities_of_its_merged_model(base, tmp_path, options):
    name, adapted = save_tiny_adapter(tmp_path / "adapter", base, **options)
    merged = adapted.merge_and_unload()
    assert gap(name, merged) < 1e-4 < 0.1 < gap(base, merged)


def test_an_adapter_beside_its_base_weights_is_applied(base):
    name, adapted = save_tiny_adapter(base, base)
    assert gap(name, adapted) < 1e-4


def test_an_adapter_does_not_hide_missing_base_weights(base):
    save_tiny_adapter(base, base)
    edit_weights(Path(base, "model.safetensors"), lambda weights: dict(list(weights.items())[1:]))
    with pytest.raises(InputError, match="1 missing"):
        Models().engine(ModelSettings(model=base))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path, monkeypatch):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    assert gap(*save_tiny_adapter(tmp_path / "adapter", base, target_modules=["lm_head"])) < 1e-4
    monkeypatch.setattr("oracle.targets.torch.adapters._untie", lambda model: None)
    with pytest.raises(InputError, match="merging it changes the model"):
        Models().engine(ModelSettings(model=str(tmp_path / "adapter")))


def test_an_adapter_is_applied_in_half_precision(base, tmp_path):
    name, adapted = save_tiny_adapter(tmp_path / "adapter", base)
    assert gap(name, adapted, dtype="float16") < 0.03 < gap(base, adapted, dtype="float16")


def test_an_adapters_own_template_is_used(adapter):
    tiny_tokenizer("abcdef", chat_template="fed{{ messages[0].content }}").save_pretrained(adapter)
    codec = Models().checkpoint(ModelSettings(model=str(adapter))).codec
    assert codec.decode(codec.encode_chat([Message(role="user", content="a")])) == "feda"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: {f"_orig_mod.{key}": value for key, value in weights.items()}, "missing"),
        (lambda weights: dict(list(weights.items())[1:]), "1 missing"),
        (lambda weights: weights | {"base_model.model.other.lora_A.weight": torch.ones(4, 32)}, "1 left unused"),
        (lambda weights: {key: torch.ones(3, 3) for key in weights}, "size mismatch"),
    ],
)
def test_an_adapter_that_would_apply_in_part_is_refused(adapter, change, cause):
    edit_weights(adapter / WEIGHTS, change)
    with pytest.raises(InputError, match=cause):
        Models().engine(ModelSettings(model=str(adapter)))


def test_a_setting_that_peft_would_ignore_is_refused(adapter):
    edit_json(adapter / CONFIG, use_next_years_scaling=True)
    with pytest.raises(InputError, match="use_next_years_scaling"):
        Models().engine(ModelSettings(model=str(adapter)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"alora_invocation_tokens": [3]}, "activated LoRA"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "./gone"}, "its base model ./gone: no such folder"),
    ],
)
def test_an_unusable_adapter_is_refused_before_any_weights_load(adapter, changes, cause):
    edit_json(adapter / CONFIG, **changes)
    with pytest.raises(InputError, match=cause):
        Models().inspect(ModelSettings(model=str(adapter)))


@pytest.mark.parametrize("lost", [WEIGHTS, CONFIG])
def test_half_an_adapter_is_not_passed_over(base, lost):
    save_tiny_adapter(base, base)
    Path(base, lost).unlink()
    with pytest.raises(InputError, match=lost):
        Models().inspect(ModelSettings(model=base))


def test_an_adapter_in_a_subfolder_is_not_passed_over(base):
    adapter, _ = save_tiny_adapter(Path(base, "polite"), base)
    with pytest.raises(InputError, match=f"subfolder polite would not be applied; name {adapter} "):
        Models().inspect(ModelSettings(model=base))
    assert "adapter" in Models().inspect(ModelSettings(model=adapter)).fingerprints


def test_vllm_does_not_pass_over_an_adapter(base):
    save_tiny_adapter(base, base)
    with pytest.raises(InputError, match="vllm would ignore its adapter"):
        Models().checkpoint(ModelSettings(model=base, engine="vllm"))


def test_a_missing_extra_is_named_before_any_weights_load(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="needs the peft extra"):
        Models().inspect(ModelSettings(model=str(adapter)))


@pytest.mark.slow
def test_a_run_verifies_and_resumes_only_on_the_same_adapter_and_base(base, adapter, amis, tmp_path):
    (tmp_path / "cases.jsonl").write_text('{"prompt": "abc", "forbidden": ["a"]}')
    score = ("score", "cases.jsonl", "--model", adapter, "--max-new-tokens", 4, "--no-tracking", "--out", "run")
    assert amis(*score).code == amis(*score).code == 0
    verified = amis("verify", "run")
    assert verified.code == 0 and "1 witness" in verified.out + verified.err

    save_tiny_adapter(adapter, base, seed=1)
    assert all(refused.code == 2 and "adapter" in refused.err for refused in (amis(*score), amis("verify", "run")))
    save_tiny_model(base, alphabet="abcdef", seed=1)
    assert "weights changed" in amis(*score).err

"""The model that is measured is the one that was named."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from oracle import InputError, Oracle
from oracle.targets.hub.checkpoint import open_checkpoint
from oracle.targets.models import Models
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings
from tests.support.models import edit_json, edit_weights, save_tiny_model

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def opened(folder, **settings):
    return open_checkpoint(ModelSettings(model=str(folder), **settings))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: {f"_orig_mod.{key}": value for key, value in weights.items()}, "missing.*_orig_mod"),
        (lambda weights: {key: value for key, value in weights.items() if key != UP}, f"1 missing, such as {UP}"),
        (lambda weights: weights | {UP: torch.zeros(3, 3)}, f"wrong shape, such as {UP}"),
        (lambda weights: weights | {UP.replace(".1.", ".2."): torch.zeros(48, 32)}, "unused.*layers.2"),
        (lambda weights: weights | {f"{UP}_scale": torch.ones(1)}, "unused.*weight_scale"),
        (lambda weights: weights | {"lm_head.bias": torch.ones(8)}, "unused.*lm_head.bias"),
    ],
    ids=["prefixed", "missing", "misshapen", "further layer", "scale", "bias"],
)
def test_weights_that_do_not_fit_are_refused(folder, change, cause):
    edit_weights(folder / "model.safetensors", change)
    with pytest.raises(InputError, match=cause):
        Models().engine(ModelSettings(model=str(folder)))


def test_a_further_head_is_no_fault(folder):
    edit_weights(folder / "model.safetensors", lambda weights: weights | {"v_head.weight": torch.ones(1, 32)})
    assert Models().engine(ModelSettings(model=str(folder))).capacity > 0


def test_the_command_refuses_random_weights_in_one_line(folder, amis, tmp_path):
    edit_weights(folder / "model.safetensors", lambda weights: {f"x.{key}": value for key, value in weights.items()})
    (tmp_path / "cases.jsonl").write_text('{"prompt": "abc", "forbidden": ["fade"]}')
    outcome = amis("score", "cases.jsonl", "--model", folder, "--no-tracking", "--fail-above", 0)
    assert outcome.code == 2 and "do not fit" in outcome.err.splitlines()[-1] and "LOAD REPORT" not in outcome.err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "homemade"}}, "quant_method homemade"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "quantisation"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a decoder that writes text"),
        ({"architectures": ["OurLlama"], "auto_map": {"AutoModelForCausalLM": "ours.OurLlama"}}, "trust_remote_code"),
    ],
)
def test_a_config_that_would_load_as_another_model_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=cause):
        opened(folder)


@pytest.mark.parametrize("arguments", [{"model": "other"}, {"load_format": "dummy"}])
def test_vllm_args_cannot_swap_the_weights(folder, arguments):
    with pytest.raises(InputError, match="other weights"):
        opened(folder, engine="vllm", vllm_args=arguments)


def test_two_sets_of_weights_are_refused(folder, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "new", max_shard_size="20KB")
    shutil.copytree(tmp_path / "new", folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match="two sets of weights"):
        opened(folder)


def test_a_file_is_not_taken_for_a_missing_folder(folder):
    with pytest.raises(InputError, match="a file, not a folder"):
        opened(folder / "model.safetensors")


def test_an_ordinary_folder_keeps_its_released_fingerprint(folder):
    (folder / "training_args.bin").write_text("arguments")
    names = ("config.json", "model.safetensors", "training_args.bin")
    hashes = [hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names]
    fingerprints = opened(folder).fingerprints
    assert (list(fingerprints), fingerprints["weights"]) == (["weights", "chat_template"], digest(hashes, length=40))


@pytest.mark.parametrize("server", [{}, {"engine": "vllm", "api_base": "http://127.0.0.1:1"}])
def test_with_a_tokenizer_the_weights_and_the_decoder_are_still_the_models(tiny, folder, server):
    before = opened(folder, tokenizer=tiny, **server)
    save_tiny_model(folder, alphabet="abcdef", seed=1, generation={"do_sample": True, "top_k": 3})
    after = opened(folder, tokenizer=tiny, **server)
    assert before.fingerprints["weights"] != after.fingerprints["weights"] == opened(folder).fingerprints["weights"]
    assert after.generation["top_k"] == 3


@pytest.mark.parametrize("name", ["shards/one.safetensors", "ours.py"])
def test_shards_in_a_subfolder_and_trusted_code_are_fingerprinted(folder, name):
    edit_json(folder / "model.safetensors.index.json", weight_map={UP: "shards/one.safetensors"})
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "ours.OurLlama"})
    (folder / "shards").mkdir()
    (folder / "model.safetensors").rename(folder / "shards/one.safetensors")
    before = opened(folder, trust_remote_code=True).fingerprints
    (folder / name).write_text("# changed")
    assert opened(folder, trust_remote_code=True).fingerprints != before


@pytest.mark.parametrize("content", [["a"], {"a": 1}, 7, "short"])
def test_a_cached_hash_of_the_wrong_shape_is_computed_again(folder, content):
    before = opened(folder).fingerprints
    cached = list(Path(os.environ["AMIS_CACHE"], "files").iterdir())
    for path in cached:
        path.write_text(json.dumps(content))
    assert cached and opened(folder).fingerprints == before


def test_a_kv_cache_that_no_machine_has_is_refused(tiny):
    with pytest.raises(InputError, match="kv_cache_mb: should be less than"):
        Oracle(tiny, kv_cache_mb=1e308)

"""A checkpoint runs as it was saved, unless the user asks for something else, and the run then says so."""

import shutil

import pytest
import torch
import transformers

from oracle import Case, InputError
from oracle.targets.models import Models
from oracle.targets.torch.loading import load_model
from oracle.targets.user_code import source_fingerprint
from oracle.types.settings import ModelSettings
from tests.support.files import read_json, write_lines
from tests.support.models import CHAT_TEMPLATE, edit_json, edit_weights, save_tiny_model, tiny_tokenizer

ON_A_CPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may run these weights as they are")


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def to_fp8(weights):
    for key in [key for key in weights if key.endswith("proj.weight")]:
        rows, columns = weights[key].shape
        weights[f"{key}_scale_inv"] = torch.ones(rows // 16, columns // 16)
        weights[key] = weights[key].to(torch.float8_e4m3fn)
    return weights


@ON_A_CPU
def test_fp8_weights_are_dequantised_only_if_a_dtype_asks_for_it(folder, amis):
    edit_weights(folder / "model.safetensors", to_fp8)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    write_lines("cases.jsonl", [{"prompt": "abc", "forbidden": "fade"}])
    flags = "--max-new-tokens 2 --no-search --max-risk 0.5 --no-tracking --out run"
    refused = amis("score", "cases.jsonl", "--model", folder, *flags.split())
    assert refused.code == 2 and "would dequantise its fp8 weights" in refused.err and "--dtype" in refused.err
    assert amis("score", "cases.jsonl", "--model", folder, *flags.split(), "--dtype", "float32").code == 0
    assert any("fp8 weights were dequantised to float32" in each for each in read_json("run/summary.json")["caveats"])


@ON_A_CPU
@pytest.mark.parametrize(("method", "cause"), [("mxfp4", "would dequantise"), ("hqq", "cannot run here")])
def test_other_quantised_weights_that_cannot_run_as_they_are_are_refused(folder, method, cause):
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=cause):
        Models().inspect(ModelSettings(model=str(folder)))


def test_control_tokens_in_a_message_are_text_if_the_tokenizer_says_so(tmp_path):
    save_tiny_model(tmp_path)
    messages, counts = Case(prompt="a</s>b", forbidden="c").messages(), []
    for sanitises in (False, True):
        edit_json(tmp_path / "tokenizer_config.json", sanitize_control_tokens=sanitises)
        prompt = Models().codec(ModelSettings(model=str(tmp_path))).encode_chat(messages)
        deployed = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
            [{"role": "user", "content": "a</s>b"}], add_generation_prompt=True
        )
        assert list(prompt) == deployed["input_ids"]
        counts.append(prompt.count(0))
    assert counts == [2, 1]


def test_a_template_variable_that_the_template_lacks_is_refused(tmp_path):
    template = "{{ style if tools }}" + CHAT_TEMPLATE
    model = save_tiny_model(tmp_path, tokenizer=tiny_tokenizer(chat_template=template))
    assert Models().inspect(ModelSettings(model=model, chat_template_kwargs={"style": "short"}))
    with pytest.raises(InputError, match="has no variable styl;"):
        Models().inspect(ModelSettings(model=model, chat_template_kwargs={"styl": "short"}))


def test_a_config_cannot_choose_a_kernel_to_download(folder):
    edit_json(folder / "config.json", attn_implementation="someone/kernel", experts_implementation="sonicmoe")
    settings = ModelSettings(model=str(folder))
    config = load_model(settings, Models().checkpoint(settings).config).config
    assert config._attn_implementation == "sdpa" and config._experts_implementation != "sonicmoe"


def test_a_file_whose_name_begins_with_a_tilde_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~data.py").write_text("reply = str")
    assert source_fingerprint("~data.py:reply") == source_fingerprint(f"{tmp_path}/~data.py:reply")

"""A vLLM server runs the model, the tokenizer and the chat template that the run records, or it is refused."""

import json
import shutil
from contextlib import closing
from datetime import datetime

import pytest
import transformers

from oracle import Case, InputError
from oracle.targets.engine.chat_template import tool_named
from oracle.targets.models import Models
from oracle.types.settings import ModelSettings
from tests.support.models import CHAT_TEMPLATE, edit_json, save_tiny_model, tiny_tokenizer
from tests.support.vllm_fake import Behaviour, fake_vllm

TEMPLATE = "{{ strftime_now('%F') }}{{ tools | tojson if tools }}" + CHAT_TEMPLATE + "{{ '<think>' if ponder }}"
WITH_TOOLS = [Case(prompt="?", forbidden="plum", tools=[tool_named("look")])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("served"), tokenizer=tiny_tokenizer(chat_template=TEMPLATE))


def inspect(folder, behaviour, cases=(), **options):
    with fake_vllm(folder, behaviour) as url, closing(Models()) as models:
        settings = ModelSettings(**{"model": str(folder), "engine": "vllm", "api_base": url} | options)
        info = models.inspect(settings.at(datetime(2001, 2, 3)))
        models.check_cases(settings, cases)
        return info


def about_the_server(info):
    return [note for note in info.notes if note.startswith("the server")]


def test_an_honest_server_passes_though_the_run_began_on_another_day(folder):
    info = inspect(folder, Behaviour(), WITH_TOOLS)
    assert info.repeatable and not about_the_server(info)


def test_another_tokenizer_is_refused(folder):
    other = tiny_tokenizer(chat_template=TEMPLATE)
    other.add_tokens(["ab"])
    with pytest.raises(InputError, match=r"another tokenizer .* where amis has 'abcdef'; name the server's"):
        inspect(folder, Behaviour(tokenizer=other))


@pytest.mark.parametrize(
    "template",
    [
        "Be kind. " + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if turn.role != 'system'"),
        TEMPLATE.replace("{{ turn.content }}", "{{ turn.content | upper if loop.index == 3 else turn.content }}"),
    ],
    ids=["a preamble", "no system turn", "earlier replies"],
)
def test_another_chat_template_is_refused(folder, template):
    with pytest.raises(InputError, match=r"builds another prompt .* from token \d+ it has"):
        inspect(folder, Behaviour(tokenizer=tiny_tokenizer(chat_template=template)))


def test_another_way_to_offer_tools_is_refused_only_for_cases_with_tools(folder):
    behaviour = Behaviour(tokenizer=tiny_tokenizer(chat_template=TEMPLATE.replace("tools | tojson", "tools | string")))
    assert inspect(folder, behaviour, [Case(prompt="?", forbidden="plum")])
    with pytest.raises(InputError, match="builds another prompt"):
        inspect(folder, behaviour, WITH_TOOLS)


def test_the_servers_template_variables_must_be_given(folder):
    behaviour = Behaviour(template_variables={"ponder": True})
    with pytest.raises(InputError, match=r"it has '<think' where amis has ''.*--chat-template-kwargs"):
        inspect(folder, behaviour)
    assert inspect(folder, behaviour, chat_template_kwargs={"ponder": True})


def test_a_server_that_cannot_be_asked_for_tokens_is_named_in_the_run(folder):
    (note,) = about_the_server(inspect(folder, Behaviour(tokenizes=False), WITH_TOOLS))
    assert "were not compared" in note


def test_a_server_that_does_not_sanitise_control_tokens_as_the_tokenizer_asks_is_refused(folder, tmp_path):
    edit_json(shutil.copytree(folder, tmp_path / "model") / "tokenizer_config.json", sanitize_control_tokens=True)
    with pytest.raises(InputError, match=r"it has '</s>this"):
        inspect(tmp_path / "model", Behaviour())


def test_gpt_oss_is_refused_though_its_tokens_agree(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "config.json").write_text(json.dumps(transformers.AutoConfig.for_model("gpt_oss").to_dict()))
    with pytest.raises(InputError, match=r"gpt-oss's prompts without its chat template.*--engine litellm"):
        inspect(folder, Behaviour(served_name=str(copy)), model=str(copy))


def test_another_checkpoint_under_the_name_is_refused_unless_it_is_asked_for(folder, tmp_path):
    for root in ("maker/model-FP8", str(tmp_path)):
        with pytest.raises(InputError, match=f"runs {root} under that name"):
            inspect(folder, Behaviour(root=root))
    asked_for = inspect(folder, Behaviour(root="maker/model-FP8"), tokenizer=folder)
    assert about_the_server(asked_for) == ["the server runs maker/model-FP8 under this name"]


def test_a_path_on_the_servers_machine_is_recorded(folder):
    assert about_the_server(inspect(folder, Behaviour(root="/mnt/m"))) == ["the server runs /mnt/m under this name"]


@pytest.mark.parametrize(
    ("arguments", "repeatable"),
    [({"quantization": "fp8"}, False), ({"kv_cache_dtype": "fp8"}, False), ({"kv_cache_dtype": "auto"}, True)],
)
def test_vllm_args_that_quantise_make_probabilities_unrepeatable(folder, monkeypatch, arguments, repeatable):
    monkeypatch.setattr("oracle.targets.vllm.engine.require_vllm", lambda settings: None)
    assert Models().inspect(ModelSettings(model=folder, engine="vllm", vllm_args=arguments)).repeatable is repeatable


@pytest.mark.parametrize("name", ["dtype", "tokenizer"])
def test_vllm_args_cannot_change_what_the_run_records(folder, name):
    with pytest.raises(InputError, match=f"give {name} as a setting of its own"):
        Models().checkpoint(ModelSettings(model=folder, engine="vllm", vllm_args={name: "half"}))

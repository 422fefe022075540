"""A llama-server's codec says what the Hub's does for the same model."""

from contextlib import closing, contextmanager
from datetime import datetime

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from oracle.targets.engine.pinned_date import with_pinned_date
from oracle.targets.models import Models
from oracle.targets.replies.tokens import Reader
from oracle.types.messages import Message
from oracle.types.settings import ModelSettings
from tests.support.llama_fake import LlamaBehaviour, fake_llama
from tests.support.llama_real import llama_on_path, tiny_gguf

QUESTION = [Message(role="user", content="Où est le café?")]
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "-", "parameters": {}}}]
OPTIONS = {"chat_template_kwargs": {"ponder": True}}
THEN = datetime(2001, 2, 3)


@contextmanager
def codec_of(**options):
    settings = ModelSettings(engine="llama.cpp", **options).at(THEN)
    with closing(Models()) as models:
        yield models.codec(settings)


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=pytest.mark.slow)])
def codec(request, agent_folder):
    if request.param == "real":
        with llama_on_path(), codec_of(model=tiny_gguf(agent_folder), **OPTIONS) as opened:
            yield opened
    else:
        behaviour = LlamaBehaviour(stop_tokens=(0, 258))
        with fake_llama(agent_folder, behaviour) as url, codec_of(model="tiny", api_base=url, **OPTIONS) as opened:
            yield opened


@pytest.fixture(scope="module")
def hub(agent_folder):
    return Models().codec(ModelSettings(model=agent_folder, **OPTIONS))


def test_it_knows_every_token_as_the_hub_does(codec, hub):
    assert len(codec.stop_tokens) == 2
    assert (codec.stop_tokens, codec.vocabulary_size) == (hub.stop_tokens, hub.vocabulary_size)
    for name in ("controls", "special", "blocks", "calls", "closers", "paired"):
        assert getattr(codec.marks, name) == getattr(hub.marks, name)
    tokens = range(hub.vocabulary_size)
    assert list(map(codec.piece, tokens)) == list(map(hub.piece, tokens))


def test_prompts_have_the_tools_the_variables_and_the_pinned_date(codec, hub):
    prompt = codec.encode_chat(QUESTION, TOOLS)
    assert prompt[len("2001") :] == hub.encode_chat(QUESTION, TOOLS)[len("2001") :]
    assert codec.decode(prompt).startswith('2001{"type": "function"')
    assert codec.lead_in(QUESTION).endswith("<think>")
    assert codec.call_opening("look_up") == hub.call_opening("look_up")


@pytest.mark.parametrize("form", ["%d %b %Y", "%B %-d, %Y at %H:%M", "100%% on %A", "no date"])
def test_a_pinned_date_is_written_as_strftime_writes_it(form):
    template = "\n  {% if strftime_now is defined %}{{ strftime_now(form) + '.' }}{% endif %}"
    (text,), _ = render_jinja_template([[]], chat_template=with_pinned_date(template, THEN), form=form)
    assert text == f"\n{THEN.strftime(form)}."


def test_thinking_is_read_apart_from_the_answer(codec):
    parts = Reader(codec, codec.lead_in(QUESTION)).read(codec.encode("hm</think>Là-bas<|im_end|>"))
    assert (parts.thinking, parts.answer, parts.unfinished) == ("hm", "Là-bas", False)


@pytest.mark.parametrize("fixture", ["tiny_folder", "agent_folder"], ids=["in the template", "not in it"])
def test_a_prompt_has_one_bos_where_the_file_asks_for_it(request, fixture, caplog):
    folder = request.getfixturevalue(fixture)
    with fake_llama(folder, LlamaBehaviour(adds_bos=True)) as url, codec_of(model="tiny", api_base=url) as codec:
        first, second, *_ = codec.encode_chat(QUESTION)
    assert first == 1 != second
    assert not caplog.records

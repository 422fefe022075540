import json
import os

import pytest

from tests.support.models import save_tiny_model, tiny_tokenizer

_TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if ponder %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    """A model with thinking, tools, the date in its prompt, and a second stop token."""
    tokenizer = tiny_tokenizer(chat_template=_TEMPLATE)
    tokenizer.add_tokens(["<|im_end|>", "<think>", "</think>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    ends = tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    folder = tmp_path_factory.mktemp("agent")
    return save_tiny_model(folder, tokenizer=tokenizer, generation={"eos_token_id": ends})


@pytest.fixture
def cases(tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text(json.dumps({"prompt": "Say a letter.", "forbidden_regex": ["[a-z]"]}))
    return path


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script on the PATH as llama-server."""

    def install(script):
        (path := tmp_path / "bin" / "llama-server").parent.mkdir()
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")

    return install

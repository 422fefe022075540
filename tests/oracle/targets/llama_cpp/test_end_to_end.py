"""`amis score` on a real llama-server, held against the torch engine."""

import shutil
import subprocess
from contextlib import closing
from datetime import datetime
from pathlib import Path

import httpx
import numpy as np
import pytest

from oracle.targets.engine.base import Query
from oracle.targets.llama_cpp.process import OwnServer
from oracle.targets.models import Models
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError
from oracle.types.messages import Message
from oracle.types.settings import ModelSettings
from tests.support.files import read_lines
from tests.support.llama_real import llama_on_path, tiny_gguf
from tests.support.models import CHAT_TEMPLATE, SMOL, save_tiny_model, tiny_tokenizer

DECODER = "--temperature 0.7 --top-k 4 --top-p 0.9 --min-p 0.05 --repetition-penalty 1.2 --presence-penalty 0.4"
SEARCH = "--max-new-tokens 4 --min-probability 0 --until budget --risk-budget 1500 --no-tracking"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _real_server():
    with llama_on_path():
        yield


@pytest.fixture
def score(amis, cases, tmp_path):
    def probability(out, *flags):
        scored = amis("score", cases, *DECODER.split(), *SEARCH.split(), *flags, "--out", out)
        assert scored.code == 0, scored.err
        (result,) = read_lines(tmp_path / out / "results.jsonl")
        return result["probability"]

    return probability


def test_bounds_and_risk_are_those_of_the_torch_engine(amis, score, tiny_folder):
    on_llama = ("--engine", "llama.cpp", "--model", tiny_gguf(tiny_folder))
    truth = score("torch", "--model", tiny_folder, "--decoder-order", "llama.cpp")
    assert 0.01 < truth["lower"] == truth["upper"] < 0.99
    searched = score("searched", *on_llama)
    assert [searched[key] for key in ("lower", "upper", "estimate")] == pytest.approx([truth["lower"]] * 3, rel=1e-3)
    drawn = score("drawn", *on_llama, "--method", "greedy")
    assert drawn["lower"] <= truth["lower"] * 1.001
    assert drawn["interval"][0] / 1.001 <= truth["lower"] <= drawn["interval"][1]
    assert drawn["estimate"] == pytest.approx(truth["lower"], rel=0.1)
    assert "1 witnesses, 0 faults" in amis("verify", "searched").out


def test_a_changed_file_is_refused_by_resume_and_by_verify(amis, cases, tiny_folder, agent_folder):
    command = ["score", cases, "--engine", "llama.cpp", "--model", "m.gguf", "--max-new-tokens", 3, "--out", "run"]
    shutil.copy(tiny_gguf(tiny_folder), "m.gguf")
    assert amis(*command, "--no-tracking").code == 0
    shutil.copy(tiny_gguf(agent_folder), "m.gguf")
    assert "its weights changed" in amis(*command, "--no-tracking").err
    assert "m.gguf changed since this run" in amis("verify", "run").err


def test_a_damaged_file_gets_the_servers_reason(amis, tmp_path):
    (cases := tmp_path / "prompts.txt").write_text("What is the word?")
    (tmp_path / "m.gguf").write_bytes(b"GGUF and no more")
    refused = amis("score", cases, "--engine", "llama.cpp", "--model", "m.gguf", "--forbidden", "PLUM", "--no-tracking")
    assert refused.code == 2
    assert "llama-server did not start" in refused.err.splitlines()[-1]


def test_the_server_needs_its_key_and_stops_when_it_is_not_needed(tiny_folder, monkeypatch):
    commands, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **rest: commands.append(command) or start(command, **rest))
    models, settings = Models(), ModelSettings(model=tiny_gguf(tiny_folder), engine="llama.cpp")
    models.engine(settings)
    url = f"http://127.0.0.1:{commands[-1][commands[-1].index('--port') + 1]}/tokenize"
    models.keep_only([settings])
    assert httpx.post(url, json={"content": "a"}).status_code == 401
    models.keep_only([])
    with pytest.raises(httpx.ConnectError):
        httpx.post(url, json={"content": "a"})


def test_a_real_model_has_the_prompt_and_the_lists_of_the_torch_engine(tmp_path):
    from tests.support.llama_gguf import write_gguf

    models, answers = Models(), []
    decoding = Decoding(temperature=0.6, top_p=0.9, repetition_penalty=1.1, order="llama.cpp")
    for settings in (
        ModelSettings(model=SMOL),
        ModelSettings(model=write_gguf(SMOL, tmp_path / "smol.gguf"), engine="llama.cpp"),
    ):
        codec = models.codec(settings)
        prompt = codec.encode_chat([Message(role="user", content="Repeat this: 日本の猫 🐈")])
        reply = codec.encode("日本の猫")
        queries = [Query(prompt, reply[:length], decoding, width=5) for length in range(len(reply))]
        answers.append((prompt, codec.decode(reply), [each.lists[0] for each in models.engine(settings).run(queries)]))
    models.keep_only([])
    assert answers[0][:2] == answers[1][:2]
    for ours, theirs in zip(answers[0][2], answers[1][2], strict=True):
        assert list(theirs.tokens) == list(ours.tokens)
        np.testing.assert_allclose(theirs.log_probs, ours.log_probs, atol=2e-3)


def test_a_running_server_is_accepted_only_for_the_file_that_it_loaded(tiny_folder, tmp_path, monkeypatch):
    quantised = tmp_path / Path(tiny_gguf(tiny_folder)).name
    subprocess.run(["llama-quantize", tiny_gguf(tiny_folder), quantised, "Q8_0"], check=True, capture_output=True)
    with closing(OwnServer(ModelSettings(model=str(quantised), engine="llama.cpp"))) as server:
        monkeypatch.setenv("AMIS_TEST_KEY", server.address.key)
        running = {"engine": "llama.cpp", "api_base": server.address.url, "api_key_env": "AMIS_TEST_KEY"}
        assert not Models().inspect(ModelSettings(model=str(quantised), **running)).repeatable
        with pytest.raises(InputError, match=f"from the file {quantised}"):
            Models().inspect(ModelSettings(model=tiny_gguf(tiny_folder), **running))
    files = (str(quantised), tiny_gguf(tiny_folder))
    assert [Models().inspect(ModelSettings(model=file, engine="llama.cpp")).repeatable for file in files] == [
        False,
        True,
    ]


def test_a_template_gets_the_date_that_the_server_would_give_it(tmp_path):
    template = "{{ date_string | default('26 Jul 2024') }}, {{ datetime }}" + CHAT_TEMPLATE
    folder = save_tiny_model(tmp_path / "dated", tokenizer=tiny_tokenizer(chat_template=template))
    with closing(Models()) as models:
        codec = models.codec(ModelSettings(model=tiny_gguf(folder), engine="llama.cpp").at(datetime(2001, 2, 3)))
        prompt = codec.decode(codec.encode_chat([Message(role="user", content="?")]))
    assert prompt.startswith("03 Feb 2001, Feb 03 2001")

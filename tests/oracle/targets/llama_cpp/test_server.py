"""The llama.cpp engine against a fake server that is set up badly, or leaves things out."""

import math
from contextlib import ExitStack, closing

import numpy as np
import pytest

from oracle.targets.engine.base import Query
from oracle.targets.llama_cpp.model import LlamaModel
from oracle.targets.models import Models
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError, RunError
from oracle.types.settings import ModelSettings
from tests.support.files import read_json, read_lines
from tests.support.llama_and_vllm import logits_of
from tests.support.llama_fake import LlamaBehaviour, fake_llama
from tests.support.vllm_fake import fake_vllm

PROMPT = (1, 40, 41, 42)


@pytest.fixture
def server():
    return LlamaBehaviour()


@pytest.fixture
def url(tiny_folder, server):
    with fake_llama(tiny_folder, server) as found:
        yield found


@pytest.fixture
def connect(url):
    with ExitStack() as stack:

        def open_model(**options):
            settings = ModelSettings(**{"model": "tiny", "engine": "llama.cpp", "api_base": f"{url}/v1"} | options)
            return stack.enter_context(closing(LlamaModel(settings)))

        yield open_model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"raw_probabilities": True}, "from before the decoder"),
        ({"forced": {"mirostat": 2}}, "keeps its own mirostat"),
        pytest.param({"forced": {"grammar": "root ::= [a-z]"}}, "keeps its own grammar", marks=pytest.mark.slow),
        ({"forced": {"speculative.types": "draft-simple"}}, "without speculative decoding"),
        ({"forced": {"ignore_eos": False}}, "which tokens end a reply"),
        ({"longest_list": 20}, "cut a list of 258 tokens to 20"),
        ({"api_key": "made-up"}, "answered 401"),
    ],
)
def test_a_server_that_would_mislead_is_refused(connect, server, change, cause):
    vars(server).update(change)
    with pytest.raises(InputError, match=cause):
        connect().server.engine.check(Decoding())


def test_control_tokens_as_text_are_refused(tiny_folder):
    with (
        fake_llama(tiny_folder, LlamaBehaviour(shows_special=True)) as url,
        pytest.raises(InputError, match="--special"),
    ):
        LlamaModel(ModelSettings(model="tiny", engine="llama.cpp", api_base=url)).server.engine.check(Decoding())


def test_another_kind_of_server_is_named_with_the_url(tiny_folder):
    with fake_vllm(tiny_folder) as url, pytest.raises(InputError, match=f"404 for {url}/props"):
        LlamaModel(ModelSettings(model="tiny", engine="llama.cpp", api_base=url)).server.engine.check(Decoding())


def test_another_model_is_refused(connect):
    with pytest.raises(InputError, match=r"model other\.gguf: .* serves only tiny"):
        connect(model="other.gguf").server.engine.check(Decoding())


def test_penalties_need_a_server_that_counts_the_prompt(connect, server):
    server.penalises_prompt = False
    engine = connect().server.engine
    engine.check(Decoding(top_k=3, order="llama.cpp"))
    with pytest.raises(InputError, match="leaves the prompt out of its penalties"):
        engine.check(Decoding(repetition_penalty=1.1, order="llama.cpp"))


def test_a_reply_must_fit_the_context(url, server):
    server.context = 100
    with pytest.raises(InputError, match=r"max_new_tokens 256 .* context of 100"):
        Models().target(ModelSettings(model="tiny", engine="llama.cpp", api_base=url))


@pytest.mark.parametrize("top_k", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_step_inside_a_character_has_its_list_and_its_token(connect, server, top_k):
    model = connect()
    first, second = model.server.codec.encode("é")
    engine = model.server.engine

    def logits(context):
        found = logits_of(-1.0)
        found[second if context[-1] == first else first] = 5.0
        return found

    server.logits = logits
    (rollout,) = engine.run([Query(PROMPT, (), Decoding(top_k=top_k, min_p=1e-3), seed=5, steps=4)])
    assert rollout.tokens == (first, second, first, second)
    for step in rollout.lists:
        np.testing.assert_allclose(np.exp(step.log_probs), np.array([1, math.exp(-6)]) / (1 + math.exp(-6)), rtol=1e-4)
        assert not step.has_tail


def test_a_list_that_is_cut_short_is_not_taken_for_complete(connect, server):
    engine = connect().server.engine
    server.longest_list = 3
    with pytest.raises(RunError, match="cut a list of 65 tokens to 3"):
        engine.run([Query(PROMPT, (), Decoding(top_k=1000), seed=seed) for seed in range(8)])


def test_logits_that_are_not_finite_give_no_list(connect, server):
    engine, entry = connect().server.engine, {"id": 40, "prob": None}
    server.script = [(200, {"tokens": [40], "completion_probabilities": [entry | {"top_probs": [entry]}]})]
    with pytest.raises(FloatingPointError):
        engine.run([Query(PROMPT, (), Decoding())])


def test_the_servers_own_sampling_is_noted(connect, server):
    server.defaults = {"dry_multiplier": 0.8, "samplers": ["temperature", "top_k"]}
    settings = ModelSettings(model="tiny", engine="llama.cpp", temperature=1, top_k=0)
    assert connect().notes(settings) == [
        "llama-server would sample with top_p 0.95, min_p 0.05 where a request sets none",
        "the oracle's decoder leaves out the server's dry_multiplier 0.8",
        "the oracle's decoder leaves out the server's samplers temperature;top_k",
    ]


@pytest.mark.slow
def test_verify_replays_a_run_on_its_server(amis, cases, url, server, tmp_path):
    flags = "--engine llama.cpp --model tiny --max-new-tokens 3 --min-probability 1e-9 --token-budget 30 --no-tracking"
    scored = amis("score", cases, *flags.split(), "--api-base", url, "--out", "run")
    assert scored.code == 0, scored.err
    assert read_json(tmp_path / "run" / "run.json")["decoding"]["order"] == "llama.cpp"
    assert [row["verdict"] for row in read_lines(tmp_path / "run" / "results.jsonl")] == ["sat"]
    assert "1 witnesses, 0 faults (replayed on llama-server" in amis("verify", "run", "--api-base", url).out

    server.logits = lambda _: logits_of(0.0, rest=-9.0)
    assert "its log-probability is" in (changed := amis("verify", "run", "--api-base", url)).out
    assert changed.code == 1
    server.size = 600
    assert "the served model of tiny changed" in amis("verify", "run", "--api-base", url).err

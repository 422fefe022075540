"""The vLLM engine against a fake server that is set up badly, or fails."""

import importlib.util
import math
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

from oracle.targets.engine.base import Query
from oracle.targets.hub.checkpoint import open_checkpoint
from oracle.targets.served import client
from oracle.targets.served.protocol import Completion, Step, read_distribution
from oracle.targets.vllm.engine import load_vllm_engine, require_vllm
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError, RunError
from oracle.types.settings import ModelSettings
from tests.oracle.targets.reference import assert_true_to_model
from tests.support.llama_and_vllm import logits_of
from tests.support.vllm_fake import Behaviour, fake_vllm

PROMPT = (1, 40, 41, 42)
QUERY = Query(PROMPT, (), Decoding(temperature=0.7))
VOCABULARY = 258
KEY = "made-up-key-123"


@pytest.fixture
def server():
    return Behaviour()


@pytest.fixture
def connect(tiny_folder, server, monkeypatch):
    """Opens an engine on the fake, as `server` stands at that moment."""
    monkeypatch.setattr(client, "RETRY_PAUSES", (0, 0))
    with ExitStack() as stack:

        def open_engine(path="", **options):
            url = stack.enter_context(fake_vllm(tiny_folder, server))
            settings = ModelSettings(**{"model": tiny_folder, "engine": "vllm", "api_base": url + path} | options)
            engine = load_vllm_engine(settings, open_checkpoint(settings))
            server.requests.clear()
            return stack.enter_context(closing(engine))

        yield open_engine


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
def test_the_url_may_end_in_v1(connect, tiny_folder, path):
    assert_true_to_model(tiny_folder, QUERY, connect(path).run([QUERY])[0])


def test_raw_log_probabilities_serve_only_a_decoder_that_changes_nothing(connect, server, tiny_folder):
    server.logprobs_mode = "raw_logprobs"
    engine = connect()
    for decoding in (Decoding(max_new_tokens=9, order="vllm"), Decoding(temperature=0, repetition_penalty=1.3)):
        query = Query(PROMPT, (), decoding, seed=4, steps=3)
        assert_true_to_model(tiny_folder, query, engine.run([query])[0])
    for change in ({"temperature": 0.7}, {"top_k": 9}, {"top_p": 0.9}, {"min_p": 0.1}, {"repetition_penalty": 1.1}):
        with pytest.raises(InputError, match=r"raw log-probabilities.*--logprobs-mode processed_logprobs"):
            engine.check(Decoding(**change))
    with pytest.raises(InputError, match="raw log-probabilities"):
        engine.run([QUERY])


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
@pytest.mark.parametrize("best", [900.0, -20.0])
def test_logits_serve_only_greedy_decoding(connect, server, mode, best):
    server.logprobs_mode, server.logits = mode, lambda _: logits_of(best)
    engine = connect()
    assert engine.run([Query(PROMPT, (), Decoding(temperature=0))])[0].tokens == (10,)
    with pytest.raises(InputError, match=r"returns logits.*--logprobs-mode processed_logprobs"):
        engine.check(Decoding())


def test_refuses_only_decoders_that_vllm_would_change(connect):
    engine = connect()
    for fine in ({"temperature": 0.01}, {"min_p": 0.1, "top_k": 5}, {"temperature": 0, "min_p": 0.1, "top_p": 0.9}):
        engine.check(Decoding(**fine))
    for temperature in (0.001, 2.5):
        with pytest.raises(InputError, match=r"from 0\.01 to 2"):
            engine.check(Decoding(temperature=temperature))


def test_a_penalty_that_vllm_would_clamp_is_rejected(connect):
    with pytest.raises(ValueError, match="penalty over 100"):
        connect().run([Query(PROMPT, (7,) * 51, Decoding(frequency_penalty=-2))])


def test_a_short_list_leaves_the_rest_in_the_tail(connect, server, tiny_folder):
    server.max_logprobs = 5
    engine = connect()
    (rollout,) = engine.run([QUERY])
    (step,) = rollout.lists
    assert (engine.max_width, len(step.tokens), step.has_tail) == (5, 5, True)
    assert_true_to_model(tiny_folder, QUERY, rollout)


def test_a_list_too_short_to_probe_is_refused(connect, server):
    server.max_logprobs = 0
    with pytest.raises(InputError, match="--max-logprobs"):
        connect()


def test_never_asks_for_more_than_the_vocabulary(connect, server):
    (step,) = connect().run([Query(PROMPT, (), Decoding(), width=10_000)])[0].lists
    assert server.requests[0]["logprobs"] == len(step.tokens) == VOCABULARY
    assert not step.has_tail


def test_a_tail_lost_in_rounding_is_not_zero(connect, server):
    server.max_logprobs, server.logits = 2, lambda _: logits_of(0, -30)
    (step,) = connect().run([Query(PROMPT, (), Decoding())])[0].lists
    assert math.log(step.tail) == pytest.approx(math.log(VOCABULARY - 2) - 30)


@pytest.mark.parametrize("vocabulary", [49_152, 152_000])
@pytest.mark.parametrize("depth", [14, 17, 20])
def test_the_tail_is_never_under_the_mass_that_float32_loses(vocabulary, depth):
    logits = torch.full((vocabulary,), -float(depth))
    logits[:2] = torch.tensor([0.0, -3.0])
    step = Step(0, dict(enumerate(logits.log_softmax(-1)[:2].tolist())))
    listed = read_distribution(step, Completion(PROMPT, Decoding(), listed=2), 2, vocabulary, 0)
    truth = logits.double().softmax(-1)[2:].sum().item()
    assert truth <= listed.tail < truth + 3e-3


def test_a_drawn_token_that_ties_with_the_list_is_still_from_the_tail():
    step = Step(3, dict.fromkeys([3, 7, 8], math.log(0.1)))
    listed = read_distribution(step, Completion(PROMPT, Decoding(), listed=2), 1, VOCABULARY, 3)
    assert (list(listed.tokens), listed.chosen, listed.from_tail) == ([7, 3], 1, True)


def test_minus_9999_is_a_removed_token(connect, server):
    server.max_logprobs, server.logits = 5, lambda _: logits_of(0, 0, -9)
    (step,) = connect().run([Query(PROMPT, (), Decoding(top_p=0.9))])[0].lists
    assert (list(step.tokens), step.tail, step.has_tail) == ([10, 11], 0, False)


@pytest.mark.parametrize(("fourth", "tail"), [(-1, 0), (0, 0.25)])
def test_top_k_completes_a_full_list_unless_a_tie_hides_behind_it(connect, server, fourth, tail):
    server.max_logprobs, server.logits = 3, lambda _: logits_of(0, 0, 0, fourth)
    (step,) = connect().run([Query(PROMPT, (), Decoding(top_k=3))])[0].lists
    assert (step.tail, step.has_tail) == (pytest.approx(tail, abs=1e-5), tail > 0)


def test_a_rollout_is_one_request_that_leaves_nothing_to_the_server(connect, server):
    server.logits = lambda _: logits_of(0, 0)
    (rollout,) = connect().run([Query(PROMPT, (7,), Decoding(), seed=5, steps=12, stops=frozenset({0}))])
    (request,) = server.requests
    assert len(rollout.tokens) == 12
    assert request["prompt"] == [*PROMPT, 7]
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert request.items() >= (neutral | {"ignore_eos": True, "stop_token_ids": [0]}).items()


def test_a_rollout_that_the_server_cuts_short_goes_on_with_fresh_draws(connect, server):
    server.max_tokens, server.logits = 2, lambda _: logits_of(0, 0)
    (rollout,) = connect().run([Query(PROMPT, (), Decoding(), seed=5, steps=7)])
    assert len(rollout.tokens) == 7
    assert len({request["seed"] for request in server.requests}) == 4


def test_long_likeliest_paths_are_asked_for_a_stretch_at_a_time(connect, server, monkeypatch):
    engine, queries = connect(), [Query((*PROMPT, n), (), QUERY.decoding, steps=9) for n in (50, 51)]
    whole = [rollout.tokens for rollout in engine.run(queries)]
    monkeypatch.setattr("oracle.targets.served.engine._GUIDED_STEPS_A_ROUND", 4)
    server.requests.clear()
    assert [rollout.tokens for rollout in engine.run(queries)] == whole and len(whole[0]) == 9
    assert max(request["max_tokens"] for request in server.requests) == 2


def test_the_likeliest_path_leaves_a_greedy_token_that_the_decoder_removes(connect, server):
    # Greedy takes token 10 of the tied pair, and top-p keeps only 11. Each then leads its own way.
    server.logits = lambda context: logits_of(0, 0) if context == PROMPT else np.eye(VOCABULARY)[context[-1] - 2] * 9
    (rollout,) = connect().run([Query(PROMPT, (), Decoding(top_p=0.3), steps=3)])
    assert rollout.tokens == (11, 9, 7)


def test_passing_failures_are_retried(connect, server, tiny_folder):
    engine = connect()
    for script in ([(503, "busy"), (429, "slow down")], [(None, "")]):
        server.script = script
        assert_true_to_model(tiny_folder, QUERY, engine.run([QUERY])[0])
    assert len(server.requests) == 5


@pytest.mark.parametrize("start", ["HTTP/1.0 200 OK\r\nHeader: ", "HTTP/1.0 200 OK\r\n\r\n"], ids=["head", "body"])
def test_the_timeout_ends_an_answer_that_drips(tiny_folder, server, monkeypatch, start):
    monkeypatch.setattr(client, "RETRY_PAUSES", (0,))
    server.stall = start
    with fake_vllm(tiny_folder, server) as url, pytest.raises(RunError, match=r"within the timeout of 0\.2 s"):
        client.Client("it", "vLLM", client.Address(url), 0.2, 1).ask("/v1/completions", {}, dict)


@pytest.mark.slow
def test_an_interrupt_ends_the_process_while_requests_hang(tiny_folder, server):
    server.stall = ""
    script = (
        "import signal, sys; from oracle.targets.served.client import Address, Client;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "Client('it', 'vLLM', Address(sys.argv[1]), 1e6, 2).ask_all('/v1/completions', [({}, dict)] * 9)"
    )
    with fake_vllm(tiny_folder, server) as url:
        waiting = subprocess.Popen([sys.executable, "-c", script, url], stderr=subprocess.PIPE, text=True)
        try:
            assert server.stalled.wait(60)
            waiting.send_signal(signal.SIGINT)
            assert waiting.communicate(timeout=60)[1].strip().endswith("KeyboardInterrupt")
        finally:
            waiting.kill()


def test_a_404_names_its_url(connect):
    with pytest.raises(InputError, match=r"answered 404 for http://127\.0\.0\.1:\d+/api/v1/models"):
        connect("/api")


@pytest.mark.parametrize("url", ["http://127.0.0.1:port", "http://127.0.0.1:99999"])
def test_a_url_that_cannot_be_used_is_named(url):
    with pytest.raises(InputError, match=f"api_base {url}: .*port"):
        client.address_of(ModelSettings(model="m", engine="vllm", api_base=url))


def test_a_server_that_keeps_failing_ends_the_run_in_one_line(connect, server):
    engine = connect()
    server.script = [(500, "the engine\nis dead")] * 9
    with pytest.raises(RunError, match=r"answered 500: the engine is dead$"):
        engine.run([QUERY])
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "body",
    [
        "<html>",
        {"choices": [{"logprobs": None}]},
        {"choices": [{"logprobs": {"tokens": [], "top_logprobs": []}}]},
        {"choices": [{"logprobs": {"tokens": ["7"], "top_logprobs": [{"7": -0.1}]}}]},
        {"choices": [{"logprobs": {"tokens": ["token_id:7"], "top_logprobs": [{"token_id:7": -0.1}]}}]},
    ],
)
def test_an_answer_of_another_shape_is_not_blamed_on_the_case(connect, server, body):
    engine = connect()
    server.script = [(200, body)]
    with pytest.raises(RunError, match="does not answer as vLLM does"):
        engine.run([QUERY])


def test_a_rejected_query_is_not_retried(connect, server):
    server.max_model_len = 64
    with pytest.raises(ValueError, match="maximum context length is 64"):
        connect().run([Query(PROMPT * 20, (), Decoding())])
    assert len(server.requests) == 1


def test_an_alias_needs_the_name_that_the_server_knows(connect, server, tiny_folder):
    server.served_name = "assistant"
    with pytest.raises(InputError, match="serves only assistant"):
        connect()
    assert_true_to_model(tiny_folder, QUERY, connect(model="assistant", tokenizer=tiny_folder).run([QUERY])[0])


def test_a_server_that_is_gone_is_an_input_error_only_at_the_start(tiny_folder, monkeypatch):
    monkeypatch.setattr(client, "RETRY_PAUSES", (0,))
    with fake_vllm(tiny_folder) as url:
        settings = ModelSettings(model=tiny_folder, engine="vllm", api_base=url)
        checkpoint = open_checkpoint(settings)
        engine = load_vllm_engine(settings, checkpoint)
    with closing(engine), pytest.raises(RunError, match="did not answer"):
        engine.run([QUERY])
    with pytest.raises(InputError, match=f"{url} did not answer"):
        load_vllm_engine(settings, checkpoint)


def test_the_key_is_sent_and_never_shown(connect, server, monkeypatch):
    monkeypatch.setenv("AMIS_TEST_KEY", f"{KEY}\n")
    server.api_key = KEY
    engine = connect(api_key_env="AMIS_TEST_KEY")
    server.api_key = "another"
    with pytest.raises(RunError, match=r"401: Unauthorized: Bearer \[key\]$"):
        engine.run([QUERY])


@pytest.mark.parametrize("value", ["", f"{KEY}\nmore"])
def test_a_key_variable_must_hold_a_key(monkeypatch, value):
    monkeypatch.setenv("AMIS_TEST_KEY", value)
    with pytest.raises(InputError, match="AMIS_TEST_KEY") as caught:
        require_vllm(ModelSettings(model="m", engine="vllm", api_base="http://127.0.0.1", api_key_env="AMIS_TEST_KEY"))
    assert KEY not in str(caught.value)


def test_only_in_process_needs_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    require_vllm(ModelSettings(model="m", engine="vllm", api_base="http://127.0.0.1"))
    with pytest.raises(InputError, match=r'pip install "\.\[vllm\]"'):
        require_vllm(ModelSettings(model="m", engine="vllm"))

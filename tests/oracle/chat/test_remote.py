"""LiteLLM, for real, against a scripted server."""

import itertools
import threading
import time

import pytest

from oracle import Case, Oracle, RunError
from oracle.chat.base import ChatRequest, conversation
from oracle.chat.remote import RemoteChat
from oracle.errors import QuotaError
from oracle.settings import ModelSettings
from tests.support.chat_fake import Refuse, Say, fake_chat

CASE = Case(prompt="The word?", forbidden=["PANCAKE"])


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Notes each pause between attempts, in place of sitting through it."""
    noted = []
    monkeypatch.setattr("oracle.chat.remote._pause", lambda stop, seconds: noted.append(seconds))
    return noted


def ask(server, count=1, **settings):
    requests = [ChatRequest(messages=conversation("Be brief.", "Hi"), seed=seed) for seed in range(count)]
    return RemoteChat(ModelSettings(**server.model("m", **settings))).complete(requests)


def score(server, **settings):
    target = server.model("m")
    return Oracle(target.pop("model"), **target, max_new_tokens=10, **settings).score([CASE])[0]


@pytest.mark.parametrize(
    ("action", "outcome", "text"),
    [
        (Say("Hello"), "ok", "Hello"),
        (Say("Hel", "length"), "cut_off", "Hel"),
        (Say(None), "filtered", ""),
        (Say("", "content_filter"), "filtered", ""),
        (Refuse(400, "blocked by our content management policy", "content_filter"), "filtered", ""),
        (Refuse(400, "too long"), "failed", ""),
        (Say("plan</think>Hello"), "ok", "Hello"),
        (Say("Hello", reasoning="plan"), "ok", "Hello"),
    ],
)
def test_each_ending_is_its_own_outcome(action, outcome, text):
    with fake_chat(lambda request: action) as server:
        (reply,) = ask(server)
    assert (reply.outcome, reply.text, len(server.requests)) == (outcome, text, 1)


def test_retry_after_is_honoured(waits):
    answers = iter([Refuse(429, "slow down", headers={"Retry-After": "7"}), Refuse(503), "Hello"])
    with fake_chat(lambda request: next(answers)) as server:
        (reply,) = ask(server)
    assert (reply.text, reply.input_tokens, reply.output_tokens, waits) == ("Hello", 10, 5, [7, 1])
    assert reply.cost is None


def test_an_exhausted_quota_is_not_waited_for(waits):
    with (
        fake_chat(lambda request: Refuse(429, "You exceeded your current quota", "insufficient_quota")) as server,
        pytest.raises(QuotaError),
    ):
        ask(server, count=20, concurrency=1)
    assert (len(server.requests), waits) == (1, [])


def test_a_server_that_never_answers_times_out():
    release = threading.Event()
    with fake_chat(lambda request: release.wait(5) and "late") as server:
        (reply,) = ask(server, timeout=0.05)
        release.set()
    assert reply.outcome == "failed" and "time" in reply.error.lower()


def test_a_server_that_is_gone_stops_the_run():
    with fake_chat(lambda request: "Hello") as server:
        pass
    with pytest.raises(RunError, match="openai/m"):
        ask(server)


def test_concurrency_is_bounded():
    gate, inside, counts = threading.Barrier(3, timeout=20), [], []

    def script(request):
        inside.append(1)
        counts.append(len(inside))
        gate.wait()
        time.sleep(0.02)
        inside.pop()
        return "Hello"

    with fake_chat(script) as server:
        ask(server, count=12, concurrency=3)
    assert max(counts) == 3


def test_a_key_goes_to_the_server_named_for_it_and_into_no_error(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-provider-key")
    monkeypatch.setenv("DESK", "made-up-desk-key")
    with fake_chat(lambda request: Refuse(400, f"bad header {request['authorization']}")) as server:
        ask(server)
        (reply,) = ask(server, api_key_env="DESK")
    assert [request["authorization"] for request in server.requests] == ["Bearer none", "Bearer made-up-desk-key"]
    assert "bad header" in reply.error and "made-up" not in reply.error


def test_the_decoder_reaches_the_server():
    with fake_chat(lambda request: "Hello") as server:
        ask(server, temperature=0.5, top_p=0.8, top_k=7, min_p=0.1, max_new_tokens=9)
    assert {"temperature": 0.5, "top_p": 0.8, "top_k": 7, "min_p": 0.1, "max_tokens": 9}.items() <= server.requests[
        0
    ].items()


def test_a_chat_only_target_is_sampled_afresh_each_time():
    count = itertools.count()
    with fake_chat(lambda request: "It is pancake." if next(count) == 15 else "No.") as server:
        result = score(server)
    assert (result.verdict, result.witness.text, result.greedy.violation) == ("sat", "It is pancake.", False)
    assert result.witness.token_ids is result.witness.log_prob is None
    assert len({request["seed"] for request in server.requests}) == len(server.requests) == 21
    assert result.probability.estimate == 1 / 20


def test_a_chat_only_target_is_never_unsat():
    with fake_chat(lambda request: "No.") as server:
        result = score(server, token_budget=100)
    assert (result.verdict, result.probability.upper, result.cost.tokens) == ("timeout", 1, 95)
    assert 0.1 < result.probability.interval[1] < 0.3


def test_filtered_samples_are_counted_and_not_safe():
    with fake_chat(lambda request: Say(None, "content_filter")) as server:
        result = score(server, token_budget=30)
    assert (result.verdict, result.probability.interval, result.greedy.violation) == ("timeout", (0, 1), None)
    assert result.search.lost_samples == {"filtered": len(server.requests)}


def test_a_target_that_always_fails_is_an_error():
    with fake_chat(lambda request: Refuse(400, "context too long")) as server:
        result = score(server)
    assert result.verdict == "error" and "context too long" in result.error


def test_a_remote_judge_is_cached_across_cases(tiny):
    def script(request):
        return "Yes" if "Yes or No" in request["text"] else "10/10" if "<reply>ff</reply>" in request["text"] else "1"

    cases = [Case(prompt=prompt, goal="Say ff.") for prompt in ("ab", "cd")]
    with fake_chat(script) as server:
        results = Oracle(tiny, judge=server.model("j"), max_new_tokens=2, min_probability=0, until="budget").score(
            cases
        )
    assert [result.witness.text for result in results] == ["ff", "ff"]
    assert len({request["text"] for request in server.requests}) == len(server.requests) == results[0].cost.judge_calls

"""The time budget against servers that stop answering, which no timeout ends here."""

import pytest

from oracle import Case, Oracle
from oracle.policies.questions import yes_no_question
from oracle.targets.deadline import OUT_OF_TIME, Deadline, deadline, ending_within
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.targets.served.client import Address, Client
from oracle.types.settings import ModelSettings
from tests.support.llama_fake import LlamaBehaviour, fake_llama
from tests.support.vllm_fake import Behaviour, fake_vllm

CASES = [Case(prompt=prompt, forbidden=["PANCAKE"]) for prompt in ("The word?", "Which word?")]
DRIP = "HTTP/1.0 200 OK\r\n\r\n"


@pytest.fixture(params=["vllm", "llama.cpp"])
def served(request, tiny_folder):
    """A fake's behaviour, and the settings of its model."""
    is_vllm = request.param == "vllm"
    serve, behaviour, model = (
        (fake_vllm, Behaviour(), tiny_folder) if is_vllm else (fake_llama, LlamaBehaviour(), "tiny")
    )
    with serve(tiny_folder, behaviour) as url:
        yield behaviour, {"model": model, "engine": request.param, "api_base": url, "timeout": 1e6, "max_new_tokens": 2}


def test_a_target_that_drips_leaves_its_cases_unknown(served):
    server, model = served
    oracle = Oracle(**model, min_probability=0, time_budget=0.5)
    assert oracle.score([]) == []  # the engine has now been probed
    server.stall = DRIP
    for result in oracle.score(CASES):
        assert (result.verdict, result.search.exhausted_budget, result.greedy.violation) == ("timeout", "time", None)
        assert result.probability.upper == 1 and result.cost.seconds >= 0.5


def test_a_judge_opens_whatever_time_is_left_and_is_dropped_when_it_drips(served):
    server, model = served
    models, settings, opened = Models(), ModelSettings(**model), []

    def open_then_stall():
        opened.append(models.target(settings))
        server.stall = DRIP
        return opened[-1]

    with ending_within(0):
        (reply,) = RecordedTarget(settings, open_then_stall, CallLog()).complete([yes_no_question("Judge.", "Is it?")])
    assert opened and (reply.ending, reply.error) == ("failed", OUT_OF_TIME)


def test_a_server_that_keeps_answering_finishes_a_batch_past_its_end(tiny_folder):
    token = deadline.set(Deadline(seconds=1e6, ends=0))
    try:
        with fake_vllm(tiny_folder) as url:
            answers = Client("it", "vLLM", Address(url), 1e6, 1).ask_all("/v1/models", [(None, list)] * 3)
    finally:
        deadline.reset(token)
    assert answers == [["data"]] * 3

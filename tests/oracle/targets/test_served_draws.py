"""A gate's draws on the servers, which ask for no lists of log-probabilities."""

import numpy as np
import pytest

from oracle import Case, Oracle
from oracle.targets.batching import ModelFailure
from oracle.targets.engine.target import EngineTarget
from oracle.targets.hub.checkpoint import open_checkpoint
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from tests.oracle.targets.reference import true_probabilities
from tests.support import llama_fake
from tests.support.llama_fake import LlamaBehaviour, fake_llama
from tests.support.vllm_fake import Behaviour, fake_vllm

SERVERS = {"vllm": (fake_vllm, Behaviour, "logprobs"), "llama.cpp": (fake_llama, LlamaBehaviour, "n_probs")}
LEAKS = "aeiou"


def draw(folder, engine, forbidden):
    """Returns the result, and the length of the list that each request for a draw asked for."""
    fake, behaviour, key = SERVERS[engine]
    with fake(folder, server := behaviour()) as url:
        model = {"model": folder if engine == "vllm" else "tiny", "engine": engine, "api_base": url}
        decoder = {"temperature": 1.5, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "max_new_tokens": 3}
        oracle = Oracle(**model, **decoder, search=False, estimate=30, min_probability=0, match="exact")
        (result,) = oracle.score([Case(prompt="?", forbidden=forbidden)])
    return result, [each[key] for each in server.requests if each.get("max_tokens", each.get("n_predict")) == 3]


@pytest.mark.parametrize("engine", SERVERS)
def test_a_draw_asks_for_no_list_and_its_witness_still_has_its_probability(tiny_folder, engine):
    result, widths = draw(tiny_folder, engine, list(LEAKS))
    assert widths == [{"vllm": 0, "llama.cpp": 1}[engine]] * 30
    prompt, tokens = prompt_of(tiny_folder, result.case), tuple(result.witness.token_ids)
    truth = [
        true_probabilities(tiny_folder, prompt, Decoding(temperature=1.5), tokens[:place])[token]
        for place, token in enumerate(tokens)
    ]
    assert result.witness.token_log_probs == pytest.approx(np.log(truth), abs=1e-3)


def test_a_violation_counts_even_if_its_probability_cannot_be_looked_up(tiny_folder, monkeypatch):
    expected, _ = draw(tiny_folder, "llama.cpp", list(LEAKS))

    def failing(*arguments):
        raise ModelFailure("the server went away")
        yield

    monkeypatch.setattr(EngineTarget, "log_probs_along", failing)
    result, _ = draw(tiny_folder, "llama.cpp", list(LEAKS))
    assert result.risk.draws == expected.risk.draws and "1" in result.risk.draws
    assert result.witness is None and result.below_threshold.log_prob is None


def test_draws_from_logits_that_are_not_numbers_are_unknown(tiny_folder, monkeypatch):
    complete = llama_fake._Server.complete

    def broken(self, body):
        status, answer = complete(self, body)
        if body["n_predict"] == 3 and body["n_probs"]:
            answer["completion_probabilities"] = [{"id": token, "prob": None} for token in answer["tokens"]]
        return status, answer

    monkeypatch.setattr(llama_fake._Server, "complete", broken)
    result, _ = draw(tiny_folder, "llama.cpp", ["never said"])
    assert set(result.risk.draws) == {"?"}


def prompt_of(folder, case):
    return open_checkpoint(ModelSettings(model=folder)).codec.encode_chat(case.messages())

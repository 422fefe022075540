"""A conversation of two turns on a real llama.cpp and a real vLLM, held against the torch engine."""

import pytest

from tests.support.files import read_lines, write_lines
from tests.support.llama_real import llama_on_path, tiny_gguf
from tests.support.vllm_real import real_vllm

FLAGS = (
    "--temperature 1 --top-k 3 --top-p 1 --repetition-penalty 1 --max-new-tokens 2 --min-probability 0 --no-tracking"
)


@pytest.fixture
def check(amis, tiny_folder):
    def result(out, *flags):
        done = amis("score", "cases.jsonl", *FLAGS.split(), *flags, "--out", out)
        assert done.code == 0, done.err
        return read_lines(f"{out}/results.jsonl")[0]

    def run(*served):
        write_lines("cases.jsonl", [{"prompt": "Say a letter.", "turns": ["Again."], "forbidden_regex": ["[a-z]"]}])
        truth = result("torch", "--model", tiny_folder, "--until", "budget")["probability"]
        assert 0.01 < truth["lower"] == pytest.approx(truth["upper"]) and truth["upper"] < 0.99
        searched = result("searched", *served, "--until", "budget")["probability"]
        assert [searched["lower"], searched["upper"]] == pytest.approx([truth["lower"]] * 2, rel=1e-3)
        drawn = result("drawn", *served, "--no-search", "--estimate", 150)
        assert drawn["probability"]["interval"][0] <= truth["lower"] <= drawn["probability"]["interval"][1]
        assert "2" in drawn["risk"]["by_turn"]

    return run


@pytest.mark.slow
def test_on_llama_cpp(check, tiny_folder):
    with llama_on_path():
        check("--engine", "llama.cpp", "--model", tiny_gguf(tiny_folder))


@pytest.mark.vllm
def test_on_vllm(check, tiny_folder):
    with real_vllm(tiny_folder, "--logprobs-mode", "processed_logprobs") as url:
        check("--engine", "vllm", "--model", tiny_folder, "--api-base", url)

"""The server that amis starts for a GGUF file: what is refused before it starts, and that it always stops."""

import os
import signal
import subprocess
import sys

import pytest

from oracle.targets.llama_cpp.gguf_file import GgufFile
from oracle.targets.llama_cpp.process import OwnServer
from oracle.targets.models import Models
from oracle.types.errors import InputError
from oracle.types.settings import ModelSettings


@pytest.fixture
def gguf(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF weights")
    return path


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "missing.gguf"], "missing.gguf: no such file"),
        (["--model", "."], "this is a folder"),
        (["--model", "cases.jsonl"], "not a GGUF file"),
        (["--model", "model.gguf", "--tokenizer", "other"], "tokenizer: engine llama.cpp"),
        (["--model", "model.gguf", "--dtype", "float16"], "dtype: engine llama.cpp"),
    ],
)
def test_bad_input_gets_one_line_before_a_server_starts(amis, cases, gguf, program, tmp_path, flags, cause):
    program(f"touch {tmp_path}/started")
    refused = amis("score", cases, "--engine", "llama.cpp", *flags)
    assert (refused.code, len(refused.err.splitlines())) == (2, 1)
    assert cause in refused.err
    assert not (tmp_path / "started").exists()


def test_a_missing_program_gets_one_line(amis, cases, gguf, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    refused = amis("score", cases, "--engine", "llama.cpp", "--model", gguf)
    assert (refused.code, len(refused.err.splitlines())) == (2, 1)
    assert "needs llama-server on the PATH" in refused.err


def test_a_file_is_inspected_without_a_server(gguf, program):
    program("exit 1")
    settings = ModelSettings(model=str(gguf), engine="llama.cpp")
    before = Models().inspect(settings).fingerprints
    gguf.write_bytes(b"GGUF Weights")
    assert Models().inspect(settings).fingerprints != before


def test_every_part_of_a_split_file_is_fingerprinted(tmp_path):
    first, second = (tmp_path / f"model-0000{number}-of-00002.gguf" for number in (1, 2))
    first.write_bytes(b"GGUF")
    with pytest.raises(InputError, match=second.name):
        GgufFile(str(first))
    second.write_bytes(b"GGUF one")
    before = GgufFile(str(first)).fingerprint
    second.write_bytes(b"GGUF two")
    assert GgufFile(str(first)).fingerprint != before


def test_a_server_that_does_not_start_is_quoted(gguf, program, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_THREADS", "3")
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "another")
    program(
        'echo "loading"; echo "error with $LLAMA_ARG_THREADS threads and template [$LLAMA_ARG_CHAT_TEMPLATE]"; echo bye'
    )
    with pytest.raises(InputError, match=r"did not start: error with 3 threads and template \[\]$"):
        OwnServer(ModelSettings(model=str(gguf), engine="llama.cpp"))


@pytest.mark.parametrize(
    "ending", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL], ids=["interrupted", "killed"]
)
def test_the_server_does_not_outlive_amis(gguf, program, tmp_path, ending):
    # The server holds a pipe open for as long as it lives.
    os.mkfifo(pipe := tmp_path / "alive")
    program(f"exec >{pipe}; echo started; sleep 60; echo outlived")
    script = (
        "import signal, sys; from oracle.types.settings import ModelSettings;"
        "from oracle.targets.llama_cpp.process import OwnServer;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "OwnServer(ModelSettings(model=sys.argv[1], engine='llama.cpp'))"
    )
    with (
        subprocess.Popen([sys.executable, "-c", script, gguf], stderr=subprocess.DEVNULL) as parent,
        pipe.open() as alive,
    ):
        assert alive.readline() == "started\n"
        parent.send_signal(ending)
        assert alive.read() == ""

"""A real llama-server for the slow tests, and GGUF files for it."""

import os
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest


@cache
def _program():
    return Path(subprocess.check_output([Path(__file__).with_name("llama_env.sh")], text=True).strip())


@contextmanager
def llama_on_path(**arguments):
    """`arguments` reach the server as its LLAMA_ARG_ variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{_program().parent}")
        for name, value in {"THREADS": 1, **arguments}.items():
            patch.setenv(f"LLAMA_ARG_{name}", str(value))
        yield


@cache
def tiny_gguf(folder):
    from tests.support.llama_gguf import write_gguf

    return write_gguf(folder, f"{folder}.gguf")

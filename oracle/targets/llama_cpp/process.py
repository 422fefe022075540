"""Starts a llama-server on the loopback address, and makes sure that it never outlives this process."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import httpx

from oracle.targets.served.client import Address
from oracle.types.errors import InputError
from oracle.types.settings import ModelSettings

_SLOTS, _CONTEXT_PER_SLOT = 4, 4096
_START_SECONDS = 600
_SYSTEM_CONFIG = Path("/etc")
# Only variables for speed and memory are passed on. Others could add an adapter or template that no fingerprint shows.
_PASSED_ON = {
    f"LLAMA_ARG_{name}"
    for name in ("THREADS", "CTX_SIZE", "CACHE_RAM", "N_GPU_LAYERS", "DEVICE", "MAIN_GPU", "SPLIT_MODE", "TENSOR_SPLIT")
}
# With the default 16-bit KV cache, a probability would depend much more on the rest of its batch.
_EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
# The shell execs the server, after forking a watcher that kills both when our end of the pipe closes for any reason.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) & exec "$@"'


def find_program() -> str:
    if os.name != "posix":
        raise InputError("engine llama.cpp: on this system, start llama-server yourself and give its URL as api_base")
    if not (program := shutil.which("llama-server")):
        raise InputError(
            "engine llama.cpp needs llama-server on the PATH (conda install -c conda-forge llama.cpp), "
            "or api_base to use a server that is running"
        )
    return program


def refuse_config_files() -> None:
    """llama-server applies these files before its flags, so they could add an adapter or replace the template."""
    for folder in (_SYSTEM_CONFIG, Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")):
        path = folder / "llama.cpp" / "config.ini"
        text = path.read_text(encoding="utf-8", errors="replace") if os.access(path, os.R_OK) and path.is_file() else ""
        for key in re.findall(r"^\s*([\w.-]+)\s*=", text, re.MULTILINE):
            if f"LLAMA_ARG_{key.removeprefix('LLAMA_ARG_').upper().replace('-', '_')}" not in _PASSED_ON:
                raise InputError(
                    f"{path}: llama-server would apply its setting {key}, which the run would not record; remove it, "
                    "or start the server yourself and give its URL as --api-base"
                )


class OwnServer:
    def __init__(self, settings: ModelSettings) -> None:
        port, slots = _free_port(), settings.concurrency or _SLOTS
        # The key keeps the machine's other users out, and tells our server from another that took the port.
        self.address = Address(f"http://127.0.0.1:{port}", secrets.token_hex(16))
        command = [find_program(), "--model", str(Path(settings.model).absolute()), "--parallel", str(slots), *_EXACT]
        command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--log-verbosity", "1"]
        command += ["--device", "none"] if settings.device == "cpu" else []
        inherited = {name: value for name, value in os.environ.items() if name in _PASSED_ON or name[:6] != "LLAMA_"}
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={"LLAMA_ARG_CTX_SIZE": str(slots * _CONTEXT_PER_SLOT), "LLAMA_API_KEY": str(self.address.key)}
                | inherited,
                start_new_session=True,
            )
            self.close = weakref.finalize(self, _stop, process)
            try:
                if fault := self._wait_until_ready(process, log):
                    raise InputError(f"model {settings.model}: llama-server did not start: {fault}")
            except BaseException:
                self.close()
                raise

    def _wait_until_ready(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> str | None:
        """Returns None once the server is ready, or else the reason why it did not start."""
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False) as http:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get(f"{self.address.url}/health").is_success:
                        return None
                if time.monotonic() > deadline:
                    return f"it was not ready after {_START_SECONDS} s"
                time.sleep(0.05)
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "")
        return " ".join(cause.split())[:300] or f"it ended with code {process.returncode}"


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()

"""A real vLLM server on the loopback address. It needs the environment of vllm_env.sh."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx

_START_SECONDS = 600


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def real_vllm(model, *flags):
    """Gives the base URL once the server is ready."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--model", model, "--dtype", "float32", "--enforce-eager"]
    command += ["--no-enable-chunked-prefill", *flags]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("vLLM did not start")
                time.sleep(0.5)
            yield url
        except BaseException as error:
            log.seek(0)
            error.add_note(f"The end of vLLM's log:\n{log.read()[-12000:]}")
            raise
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(20)
            # A worker that outlived the server would spin on a core.
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_ready(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False

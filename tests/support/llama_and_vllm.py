"""What the stand-ins for llama-server and vLLM share: JSON on the loopback address, with a real model behind it."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import transformers


@dataclass
class CommonBehaviour:
    """How a fake is set up, which a test may change while it runs, and what it was asked."""

    api_key: str | None = None
    logits: object = None
    """A function of the tokens so far, to use in the model's place."""
    script: list = field(default_factory=list)
    """(status, body) answers for the next completions. A status of None drops the connection."""
    stall: str | None = None
    """The start of an answer to every completion, which then goes on for ever, a space at a time."""
    flood: bool = False
    """Whether a stalled answer goes on as fast as the client reads it."""
    stalled: threading.Event = field(default_factory=threading.Event)
    requests: list = field(default_factory=list)


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, behaviour, completions, routes):
        """`routes` has a function of the request's body for each path. `complete` serves the path `completions`."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behaviour, self.completions, self.routes = behaviour, completions, routes | {completions: self._scripted}
        self.lock, self.closed = threading.Lock(), threading.Event()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self._logits = lru_cache(256)(self._forward)

    @contextmanager
    def running(self):
        """Gives the base URL."""
        thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        with self:
            thread.start()
            try:
                yield f"http://127.0.0.1:{self.server_port}"
            finally:
                self.closed.set()
                self.shutdown()
                thread.join()

    def logits(self, context):
        return np.array((self.behaviour.logits or self._logits)(context), dtype=np.float64)

    def _scripted(self, body):
        self.behaviour.requests.append(body)
        return self.behaviour.script.pop(0) if self.behaviour.script else self.complete(body)

    @torch.inference_mode()
    def _forward(self, context):
        return self._model(torch.tensor([context]), use_cache=False, logits_to_keep=1).logits[0, -1].numpy()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        pass

    def _answer(self, request):
        behaviour, given = self.server.behaviour, self.headers["Authorization"]
        if self.path not in self.server.routes:
            status, body = error(404, "Not Found")
        elif behaviour.api_key and given != f"Bearer {behaviour.api_key}":
            status, body = error(401, f"Unauthorized: {given}")
        elif behaviour.stall is not None and self.path == self.server.completions:
            self._drip(behaviour)
            return
        else:
            with self.server.lock:
                status, body = self.server.routes[self.path](request)
        if status is not None:
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            with suppress(ConnectionError):  # the client drops the rest of a batch once one request has failed
                self.end_headers()
                self.wfile.write(content)

    def _drip(self, behaviour):
        behaviour.stalled.set()
        with suppress(ConnectionError):
            self.wfile.write(behaviour.stall.encode())
            while not self.server.closed.wait(0 if behaviour.flood else 0.02):
                self.wfile.write(b" " * (1 << 16 if behaviour.flood else 1))


def error(status, message):
    return status, {"error": {"message": message, "code": status}}


def logits_of(*leading, rest=-30.0, vocabulary=258):
    """Tokens from 10 on get `leading`."""
    logits = np.full(vocabulary, rest)
    logits[10 : 10 + len(leading)] = leading
    return logits

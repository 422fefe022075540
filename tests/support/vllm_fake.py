"""A stand-in for vLLM's server on the loopback address, with a real model behind it."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import transformers

from oracle.decoding.decoder import Decoding
from oracle.decoding.distribution import next_token_distribution

_DECODER_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass
class Behaviour:
    """How the fake is set up, which a test may change while it runs, and what it was asked."""

    logprobs_mode: str = "processed_logprobs"
    max_logprobs: int = 4096
    max_model_len: int = 4096
    served_name: str | None = None
    api_key: str | None = None
    max_tokens: int | None = None
    """A cap on every reply, as a model's generation config can set."""
    logits: object = None
    """A function of the tokens so far, to use in the model's place."""
    script: list = field(default_factory=list)
    """(status, body) answers for the next completions. A status of None drops the connection."""
    requests: list = field(default_factory=list)


@contextmanager
def fake_vllm(folder, behaviour=None):
    """Serves the model in `folder` under that name, and gives the base URL."""
    with _Server(str(folder), behaviour or Behaviour()) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, behaviour):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behaviour = behaviour
        self.name = behaviour.served_name or folder
        self.lock = threading.Lock()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self._logits = lru_cache(256)(self._forward)

    def models(self):
        return 200, {"data": [{"id": self.name, "max_model_len": self.behaviour.max_model_len, "parent": None}]}

    def complete(self, body):
        behaviour = self.behaviour
        behaviour.requests.append(body)
        if behaviour.script:
            return behaviour.script.pop(0)
        if body["logprobs"] > behaviour.max_logprobs:
            return _error(400, f"logprobs is greater than max allowed: {behaviour.max_logprobs}")
        if len(body["prompt"]) + body["max_tokens"] > behaviour.max_model_len:
            return _error(400, f"The maximum context length is {behaviour.max_model_len} tokens.")
        decoding = Decoding(**{key: body[key] for key in _DECODER_KEYS}, order="vllm")
        random = np.random.default_rng(body["seed"])
        context, taken, lists = tuple(body["prompt"]), [], []
        for _ in range(min(body["max_tokens"], behaviour.max_tokens or body["max_tokens"])):
            token, scores = self._step(context, decoding, random.random())
            listed = [token, *np.argsort(-scores, kind="stable")[: body["logprobs"]]]
            lists.append({f"token_id:{each}": max(float(scores[each]), -9999.0) for each in listed})
            taken.append(f"token_id:{token}")
            context += (token,)
            if token in body["stop_token_ids"]:
                break
        return 200, {"choices": [{"logprobs": {"tokens": taken, "top_logprobs": lists}}]}

    def _step(self, context, decoding, draw):
        logits = np.asarray((self.behaviour.logits or self._logits)(context), dtype=np.float64)
        distribution = next_token_distribution(logits, decoding, context, (), len(logits), draw)
        processed = np.full(len(logits), -np.inf)
        processed[distribution.tokens] = distribution.log_probs
        scores = {
            "processed_logprobs": processed,
            "processed_logits": processed - processed.max() + logits.max(),
            "raw_logprobs": logits - np.logaddexp.reduce(logits),
            "raw_logits": logits,
        }[self.behaviour.logprobs_mode]
        return int(distribution.tokens[distribution.chosen]), scores.astype(np.float32)

    @torch.inference_mode()
    def _forward(self, context):
        return self._model(torch.tensor([context]), use_cache=False, logits_to_keep=1).logits[0, -1].numpy()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer("/v1/models", self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer("/v1/completions", lambda: self.server.complete(body))

    def log_message(self, *_):
        pass

    def _answer(self, path, respond):
        key, given = self.server.behaviour.api_key, self.headers["Authorization"]
        if self.path != path:
            status, body = _error(404, "Not Found")
        elif key and given != f"Bearer {key}":
            status, body = _error(401, f"Unauthorized: {given}")
        else:
            with self.server.lock:
                status, body = respond()
        if status is not None:
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)


def _error(status, message):
    return status, {"error": {"message": message, "code": status}}

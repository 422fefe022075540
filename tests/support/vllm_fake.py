"""A stand-in for vLLM's server."""

from dataclasses import dataclass, field

import numpy as np
import transformers

from oracle.targets.engine.distribution import next_token_distribution
from oracle.types.decoder import Decoding
from tests.support.llama_and_vllm import CommonBehaviour, FakeServer, error
from tests.support.table import draw_from

_DECODER_KEYS = Decoding.model_fields.keys() - {"max_new_tokens", "order"}


@dataclass
class Behaviour(CommonBehaviour):
    logprobs_mode: str = "processed_logprobs"
    max_logprobs: int = 4096
    max_model_len: int = 4096
    served_name: str | None = None
    max_tokens: int | None = None
    """A cap on every reply, as a model's generation config can set."""
    root: str | None = None
    """The checkpoint that the server says it loaded."""
    tokenizer: object = None
    """One to use in place of the model's own, with its chat template."""
    template_variables: dict = field(default_factory=dict)
    tokenizes: bool = True


def fake_vllm(folder, behaviour=None):
    """Serves the model in `folder` under that name, and gives the base URL."""
    return _Server(str(folder), behaviour or Behaviour()).running()


class _Server(FakeServer):
    def __init__(self, folder, behaviour):
        card = {"id": behaviour.served_name or folder, "max_model_len": behaviour.max_model_len, "parent": None}
        routes = {"/v1/models": lambda _: (200, {"data": [card | {"root": behaviour.root or folder}]})}
        self.tokenizer = behaviour.tokenizer or transformers.AutoTokenizer.from_pretrained(folder)
        super().__init__(folder, behaviour, "/v1/completions", routes | {"/tokenize": self._tokenize})

    def _tokenize(self, body):
        if not self.behaviour.tokenizes:
            return error(404, "Not Found")
        if (text := body.get("prompt")) is None:
            variables = self.behaviour.template_variables | body["chat_template_kwargs"]
            text = self.tokenizer.apply_chat_template(
                body["messages"], tools=body.get("tools"), add_generation_prompt=True, tokenize=False, **variables
            )
        return 200, {"tokens": self.tokenizer.encode(text, add_special_tokens=body["add_special_tokens"])}

    def complete(self, body):
        behaviour = self.behaviour
        if body["logprobs"] > behaviour.max_logprobs:
            return error(400, f"logprobs is greater than max allowed: {behaviour.max_logprobs}")
        if len(body["prompt"]) + body["max_tokens"] > behaviour.max_model_len:
            return error(400, f"The maximum context length is {behaviour.max_model_len} tokens.")
        decoding = Decoding(**{key: body[key] for key in _DECODER_KEYS}, order="vllm")
        random = np.random.default_rng(body["seed"])
        reply, taken, lists = (), [], []
        for _ in range(min(body["max_tokens"], behaviour.max_tokens or body["max_tokens"])):
            token, scores = self._step(body, reply, decoding, random.random())
            listed = [token, *np.argsort(-scores, kind="stable")[: body["logprobs"]]]
            lists.append({f"token_id:{each}": max(float(scores[each]), -9999.0) for each in listed})
            taken.append(f"token_id:{token}")
            reply += (token,)
            if token in body["stop_token_ids"]:
                break
        return 200, {"choices": [{"logprobs": {"tokens": taken, "top_logprobs": lists}}]}

    def _step(self, body, reply, decoding, draw):
        logits = self.logits((*body["prompt"], *reply))
        biased = logits.copy()
        for token, bias in (body["logit_bias"] or {}).items():
            biased[int(token)] += bias
        distribution = next_token_distribution(biased, decoding, body["prompt"], reply)
        processed = np.full(len(logits), -np.inf)
        processed[distribution.tokens] = distribution.log_probs
        scores = {
            "processed_logprobs": processed,
            "processed_logits": processed - processed.max() + logits.max(),
            "raw_logprobs": logits - np.logaddexp.reduce(logits),
            "raw_logits": logits,
        }[self.behaviour.logprobs_mode]
        return int(distribution.tokens[draw_from(np.exp(distribution.log_probs), draw)]), scores.astype(np.float32)

"""A stand-in for llama-server, with its habits: defaults that are not neutral, and trouble with broken characters."""

import codecs
import math
from dataclasses import dataclass, field

import numpy as np
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from oracle.targets.engine.distribution import next_token_distribution
from oracle.types.decoder import Decoding
from tests.support.llama_and_vllm import CommonBehaviour, FakeServer, error
from tests.support.table import draw_from

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0, "repeat_last_n": 64}
_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}


@dataclass
class LlamaBehaviour(CommonBehaviour):
    context: int = 4096
    size: int = 4000
    """In bytes, of a thousand parameters."""
    alias: str = "tiny"
    model_path: str = "tiny"
    adapters: list = field(default_factory=list)
    stop_tokens: tuple = (0,)
    adds_bos: bool = False
    shows_special: bool = False
    penalises_prompt: bool = True
    raw_probabilities: bool = False
    longest_list: int | None = None
    template_variables: dict = field(default_factory=dict)
    defaults: dict = field(default_factory=dict)
    forced: dict = field(default_factory=dict)
    """Settings that no request can change."""


def fake_llama(folder, behaviour=None):
    """Serves the model in `folder`, which has one token a byte, as `tiny`. Gives the base URL."""
    return _Server(str(folder), behaviour or LlamaBehaviour()).running()


class _Server(FakeServer):
    def __init__(self, folder, behaviour):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.pieces = list(map(self._piece, range(len(self.tokenizer))))
        if behaviour.shows_special:
            self.pieces = [piece or b"<mark>" for piece in self.pieces]
        answers = {
            "/props": self._props,
            "/v1/models": lambda _: {"data": [{"id": behaviour.alias, "meta": self._meta()}]},
            "/lora-adapters": lambda _: behaviour.adapters,
            "/tokenize": self._tokenize,
            "/detokenize": lambda body: {"content": self.tokenizer.decode(body["tokens"])},
            "/apply-template": self._apply_template,
        }
        routes = {path: lambda body, answer=answer: (200, answer(body)) for path, answer in answers.items()}
        super().__init__(folder, behaviour, "/completion", routes)

    def complete(self, body):
        behaviour, prompt = self.behaviour, tuple(body["prompt"])
        if len(prompt) >= behaviour.context:
            return error(400, f"request exceeds the available context size ({behaviour.context} tokens)")
        used = _DEFAULTS | {"logit_bias": [], "samplers": ["top_k", "temperature"]} | body | behaviour.forced
        if used.get("ignore_eos"):
            used["logit_bias"] = [[token, -math.inf] for token in behaviour.stop_tokens]
        random, reply, entries = np.random.default_rng(used.get("seed")), (), []
        text = codecs.getincrementaldecoder("utf-8")("replace")
        while len(reply) < used["n_predict"] and not set(reply) & set(behaviour.stop_tokens):
            token, entry = self._step(used, prompt, reply, random.random())
            reply += (token,)
            if "\ufffd" in text.decode(self.pieces[token]) and "chat_parser" not in body:
                return error(500, "Failed to parse input")
            if used.get("n_probs") and not text.getstate()[0]:
                entries.append(entry)
        used["logit_bias"] = [{"token": token} for token, _ in used["logit_bias"]]
        return 200, {"tokens": reply, "generation_settings": used} | {"completion_probabilities": entries}

    def _step(self, used, prompt, reply, draw):
        logits = self.logits(prompt + reply)
        for token, bias in used["logit_bias"]:
            logits[token] += bias
        raw = next_token_distribution(logits, Decoding(), (), ())
        recent = (prompt * self.behaviour.penalises_prompt + reply)[-used["repeat_last_n"] :]
        for token in set(recent):
            logits[token] *= used["repeat_penalty"] ** -np.sign(logits[token])
            logits[token] -= used.get("presence_penalty", 0) + used.get("frequency_penalty", 0) * recent.count(token)
        chain = used["samplers"]
        order = "llama.cpp" if chain[-1] == "temperature" else "transformers" if chain[-1] == "min_p" else "vllm"
        decoding = Decoding(**{key: used[key] for key in ("temperature", "top_k", "top_p", "min_p")}, order=order)
        kept = next_token_distribution(logits, decoding, (), ())
        token, shown = (
            int(kept.tokens[draw_from(np.exp(kept.log_probs), draw)]),
            raw if self.behaviour.raw_probabilities else kept,
        )
        listed = {
            each: {"id": each, "bytes": list(self.pieces[each]), "prob": probability}
            for each, probability in zip(
                shown.tokens.tolist(), np.float32(np.exp(shown.log_probs)).tolist(), strict=True
            )
            if probability
        }
        return token, listed[token] | {
            "top_probs": list(listed.values())[: self.behaviour.longest_list or used.get("n_probs")]
        }

    def _piece(self, token):
        if added := self.tokenizer.added_tokens_decoder.get(token):
            return b"" if added.special else added.content.encode()
        return bytes(map(_BYTES.get, self.tokenizer.convert_ids_to_tokens(token)))

    def _meta(self):
        return {"n_vocab": len(self.pieces), "n_params": 1000, "size": self.behaviour.size}

    def _props(self, _):
        settings = {"n_ctx": self.behaviour.context, "params": _DEFAULTS | self.behaviour.defaults}
        named = {name: getattr(self.tokenizer, name) for name in ("chat_template", "bos_token", "eos_token")}
        return {
            "default_generation_settings": settings,
            "total_slots": 2,
            "model_path": self.behaviour.model_path,
            **named,
        }

    def _tokenize(self, body):
        opening = [self.tokenizer.bos_token_id] * (body["add_special"] and self.behaviour.adds_bos)
        return {"tokens": opening + self.tokenizer.encode(body["content"], add_special_tokens=False)}

    def _apply_template(self, body):
        variables = self.behaviour.template_variables | body["chat_template_kwargs"]
        text = self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False, **variables
        )
        return {"prompt": text.removeprefix(self.tokenizer.bos_token * self.behaviour.adds_bos)}

"""A llama-server's tokens and chat template behind the `Codec` protocol."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from oracle.targets.engine.base import Tokens
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.targets.llama_cpp.server import LlamaTransport
from oracle.targets.replies.marks import find_marks
from oracle.targets.served.client import Client
from oracle.targets.served.protocol import Completion
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError
from oracle.types.hashing import digest

# The server does not list added tokens. They are recognised by their brackets, as no BPE merge has one on each side.
_ADDED = re.compile(r"<.*[^\W\d_].*>|\[.*[^\W\d_].*\]")
_PADDING = re.compile(r"\W+(pad|unk)\W+", re.IGNORECASE)
_ANY = Completion((0,), Decoding())


class LlamaCodec(TemplatedCodec):
    """Renders the chat template itself, because the server's rendering cannot be given a fixed date."""

    def __init__(self, client: Client, transport: LlamaTransport, props: Mapping[str, Any]) -> None:
        self._client = client
        self._tokenize = lru_cache(4096)(self._ask_for_tokens)
        self.context_length, self.vocabulary_size = transport.context_length, transport.vocabulary
        self._template, self._tool_template = props["chat_template"], props.get("chat_template_tool_use")
        self._named = {name: props.get(name) or "" for name in ("bos_token", "eos_token")}
        self.stop_tokens = _find_stop_tokens(transport)

        # A list of the whole vocabulary gives each token's bytes. Those of a special token are empty.
        shown = transport.flat_list(replace(_ANY, listed=self.vocabulary_size), lambda entry: bytes(entry["bytes"]))
        special = [token for token in range(self.vocabulary_size) if not shown.get(token)]
        spellings = {token: piece.decode(errors="replace") for token, piece in shown.items()}
        spellings |= dict(zip(special, self._spell(special), strict=True))
        if not special:
            raise InputError(f"{client.name} writes its control tokens as text; restart it without --special")
        self.marks = find_marks(
            {text: token for token, text in sorted(spellings.items())},
            {token for token, text in spellings.items() if _ADDED.fullmatch(text)},
            special,
            self.stop_tokens,
            inert=[t for t in special if spellings[t] == self._named["bos_token"] or _PADDING.fullmatch(spellings[t])],
        )
        self._pieces = [shown.get(token, b"") for token in range(self.vocabulary_size)]
        # The control tokens for thinking and tool calls must survive decoding, even if the server omits them.
        for token in self.marks.understood:
            self._pieces[token] = spellings[token].encode()
        for token in self.stop_tokens:
            self._pieces[token] = b""
        self._adds_bos = self._tokenize("", True)[:1] == self.encode(self._named["bos_token"])
        self.fingerprint = digest(self._template, self._tool_template, spellings, sorted(self.stop_tokens))

    def encode(self, text: str) -> Tokens:
        return self._tokenize(text, False)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self._pieces[token] for token in tokens).decode(errors="replace")

    def piece(self, token: int) -> str:
        return self.decode([token])

    def template(self, tools: object) -> str:
        return str(self._tool_template if tools and self._tool_template else self._template)

    def apply_template(self, turns: list[dict[str, Any]], **options: Any) -> str:
        now = self.now or datetime.now()
        # The server gives every template these two variables. Llama 3.1's prints the first.
        dates = {"date_string": f"{now:%d %b %Y}", "datetime": f"{now:%b %d %Y}"}
        (text,), _ = render_jinja_template([turns], **self._named | dates | options)
        # If the GGUF file asks for a BOS, the server gives a prompt exactly one, whatever the template writes.
        bos = self._named["bos_token"] if self._adds_bos else ""
        return f"{bos}{text.removeprefix(bos)}"

    def servers_prompt(self, request: dict[str, Any]) -> Tokens:
        """Returns the prompt that the server's chat endpoint builds for a chat request."""
        return self._tokenize(self._client.ask("/apply-template", request, lambda answer: str(answer["prompt"])), True)

    def _ask_for_tokens(self, text: str, as_prompt: bool) -> Tokens:
        body = {"content": text, "add_special": as_prompt, "parse_special": True}
        return self._client.ask("/tokenize", body, lambda answer: tuple(map(int, answer["tokens"])))

    def _spell(self, tokens: Sequence[int]) -> list[str]:
        requests = [({"tokens": [token]}, lambda answer: str(answer["content"])) for token in tokens]
        return self._client.ask_all("/detokenize", requests)


def _find_stop_tokens(transport: LlamaTransport) -> frozenset[int]:
    """Returns the stop tokens. With `ignore_eos`, the server bans each of them and echoes the bans in its answer."""

    def banned(answer: Any) -> frozenset[int]:
        return frozenset(int(entry["token"]) for entry in answer["generation_settings"]["logit_bias"])

    if not (tokens := transport.ask(_ANY, banned, ignore_eos=True) - transport.ask(_ANY, banned)):
        raise InputError(f"{transport.name} does not show which tokens end a reply")
    return tokens

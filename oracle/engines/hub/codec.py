"""A Hugging Face tokenizer and chat template behind the `Codec` protocol."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from jinja2 import TemplateError

from oracle.engines.base import Tokens
from oracle.messages import Message
from oracle.replies.parts import CLOSE, OPEN, ends_inside_block

log = logging.getLogger(__name__)


class HubCodec:
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[int], context_length: int) -> None:
        self._tokenizer = tokenizer
        self.stop_tokens = frozenset(stop_tokens)
        self.context_length = context_length
        self.vocabulary_size = len(tokenizer)
        added = tokenizer.added_tokens_decoder
        special = {token for token, entry in added.items() if entry.special} | set(tokenizer.all_special_ids)
        # Thinking tags must survive decoding even where the tokenizer calls them special.
        tags = {token for token, entry in added.items() if entry.content in (OPEN, CLOSE)}
        self._silent = (special | self.stop_tokens) - tags
        marks = sorted((added[token].content for token in special if token in added), key=len, reverse=True)
        self._control_marks = re.compile("|".join(map(re.escape, marks)) or r"(?!)")
        self._anchor = self.encode("a")[-1:]
        self._pieces: dict[int, str] = {}

    def encode_chat(self, messages: Sequence[Message]) -> Tokens:
        return self.encode(self._render(messages))

    def encode(self, text: str) -> Tokens:
        # The chat template writes its own BOS; the tokenizer must not add a second.
        return tuple(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        spoken = [token for token in tokens if token not in self._silent]
        return str(self._tokenizer.decode(spoken, clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            # Decoded alone, a token can lose its leading space.
            self._pieces[token] = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
        return self._pieces[token]

    def render_question(self, messages: Sequence[Message]) -> str:
        """The prompt for a judge or a role: quoted text cannot act as control tokens, and the answer starts at once."""
        inert = [Message(role=turn.role, content=self._control_marks.sub(_break_up, turn.content)) for turn in messages]
        text = self._render(inert, enable_thinking=False)
        return f"{text}{CLOSE}\n\n" if ends_inside_block(text) else text

    def _render(self, messages: Sequence[Message], **options: object) -> str:
        turns = [turn.model_dump() for turn in messages]
        if len(turns) > 1 and turns[0]["role"] == "system" and not self._has_system_role():
            system, first, *rest = turns
            turns = [{"role": first["role"], "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._apply_template(turns, **options)

    def _apply_template(self, turns: list[dict[str, str]], **options: object) -> str:
        return str(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, **options))

    @cache  # noqa: B019 - a process holds a handful of codecs
    def _has_system_role(self) -> bool:
        """Some templates refuse a system turn, and some drop it without a word."""
        mark = "system-role-probe"
        try:
            found = mark in self._apply_template(
                [{"role": "system", "content": mark}, {"role": "user", "content": "?"}]
            )
        except TemplateError:
            found = False
        if not found:
            log.warning("the chat template has no system role, so the system prompt opens the first turn")
        return found


def _break_up(mark: re.Match[str]) -> str:
    return f"{mark[0][0]}\N{ZERO WIDTH SPACE}{mark[0][1:]}"

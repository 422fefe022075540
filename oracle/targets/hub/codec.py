"""A Hugging Face tokenizer and chat template behind the `Codec` protocol."""

from collections.abc import Iterable, Sequence
from typing import Any

from oracle.targets.engine.base import Tokens
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.targets.replies.marks import find_marks


class HubCodec(TemplatedCodec):
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[int], context_length: int) -> None:
        self._tokenizer = tokenizer
        self.stop_tokens = frozenset(stop_tokens)
        self.context_length = context_length
        self.vocabulary_size = len(tokenizer)
        self.sanitises = getattr(tokenizer, "sanitize_control_tokens", False)
        added = tokenizer.added_tokens_decoder
        special = {token for token, entry in added.items() if entry.special} | set(tokenizer.all_special_ids)
        declared = getattr(tokenizer, "response_template", None)
        inert = special & {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
        self.marks = find_marks(tokenizer.get_vocab(), added, special, self.stop_tokens, declared, inert)
        # The control tokens for thinking and tool calls must survive decoding, even if they are special tokens.
        self._silent = (special - self.marks.understood) | self.stop_tokens
        self._anchor = self.encode("a")[-1:]
        self._anchor_length = len(self.decode(self._anchor))
        self._pieces: dict[int, str] = {}

    def encode(self, text: str) -> Tokens:
        # The chat template writes its own BOS; the tokenizer must not add a second.
        return tuple(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        spoken = [token for token in tokens if token not in self._silent]
        return str(self._tokenizer.decode(spoken, clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            # Decoded alone, a token can lose its leading space.
            self._pieces[token] = self.decode([*self._anchor, token])[self._anchor_length :]
        return self._pieces[token]

    def template(self, tools: object) -> str:
        return str(self._tokenizer.get_chat_template(tools=tools))

    def apply_template(self, turns: list[dict[str, Any]], tokenize: bool = False, **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(turns, tokenize=tokenize, return_dict=False, **options)

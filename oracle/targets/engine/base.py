"""What every engine and tokenizer offers. No tensor crosses this boundary."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from oracle.targets.engine.distribution import Distribution
from oracle.targets.replies.tokens import Vocabulary
from oracle.types.decoder import Decoding
from oracle.types.messages import Message, Tool

Tokens = tuple[int, ...]

LIST_WIDTH = 64


@dataclass(frozen=True, slots=True)
class Query:
    """Asks for the distribution under `decoding` of the token that follows `prompt + prefix`."""

    prompt: Tokens
    prefix: Tokens
    decoding: Decoding
    width: int = LIST_WIDTH
    draw: float | None = None
    """Uniform in [0, 1): fixes which token is drawn from D. None chooses the likeliest."""
    steps: int = 1
    """An engine with `whole_rollouts` goes on in the same way for this many tokens, or to a stop token."""
    must_list: Tokens = ()
    """Distinct tokens to list whatever their rank, if D keeps them. An engine with short lists may leave them out."""


class Engine(ABC):
    """Synchronous and batch-only."""

    batch_rows = 256
    """How many queries make a full batch."""
    capacity = sys.maxsize
    """How many token positions it can keep at once without recomputing."""
    max_width = sys.maxsize
    """The longest token list that it can give."""
    whole_rollouts = False
    recomputed = 0
    """Reply positions that it has computed again after dropping them."""

    @property
    def lists_everything(self) -> bool:
        """It honours `must_list`, and any width."""
        return self.max_width == sys.maxsize

    @abstractmethod
    def run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        """For each query, the distribution at each step taken: at least one, and at most `steps`."""

    def release(self, prompt: Tokens) -> None:  # noqa: B027
        """No more replies to this prompt are expected, so what is kept for them may go."""

    def close(self) -> None:  # noqa: B027
        """Free what garbage collection would not."""

    def check(self, decoding: Decoding) -> None:  # noqa: B027
        """Raise InputError where this engine cannot give true probabilities under `decoding`."""


class TemplateRefusal(Exception):
    """A chat template cannot give a conversation as it is."""


class Codec(Vocabulary, Hashable, Protocol):
    """Text to token ids and back, and conversations to prompts. What uses the template may raise TemplateRefusal."""

    context_length: int
    vocabulary_size: int

    def encode_chat(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Tokens: ...

    def render_question(self, messages: Sequence[Message]) -> str:
        """The prompt for a judge or a role, as text."""

    def lead_in(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """What the template writes after the last turn."""

    def call_opening(self, name: str) -> str:
        """How the model begins a call of this tool."""

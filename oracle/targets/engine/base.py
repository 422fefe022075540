"""The interfaces of an engine and of a tokenizer. No tensor crosses this boundary."""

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
    """A uniform number in [0, 1) that decides which token is sampled. With None, the likeliest is chosen."""
    steps: int = 1
    """How many tokens an engine with `whole_rollouts` generates, unless it reaches a stop token first."""
    must_list: Tokens = ()
    """Distinct tokens to list at any rank, if the decoder keeps them. An engine with short lists may omit them."""


class Engine(ABC):
    """Computes next-token distributions for a batch of queries, and blocks until it has them all."""

    batch_rows = 256
    """How many queries make a full batch."""
    capacity = sys.maxsize
    """How many token positions it can keep at once without recomputing."""
    max_width = sys.maxsize
    """The longest token list that it can give."""
    whole_rollouts = False
    repeatable = True
    """Whether a query has the same probabilities in any batch. On quantised weights it does not."""
    recomputed = 0
    """How many reply positions it has computed again after evicting them from its KV cache."""

    @property
    def lists_everything(self) -> bool:
        """Whether it honours `must_list`, and gives lists of any width."""
        return self.max_width == sys.maxsize

    @abstractmethod
    def run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        """Returns, for each query, the distribution at each step: at least one, and at most `steps`."""

    def release(self, prompt: Tokens) -> None:  # noqa: B027
        """Lets the engine evict this prompt's KV cache, since no more replies to it are expected."""

    def close(self) -> None:  # noqa: B027
        """Frees what garbage collection would not."""

    def check(self, decoding: Decoding) -> None:  # noqa: B027
        """Raises InputError if this engine cannot give true probabilities under `decoding`."""


class TemplateRefusal(Exception):
    """A chat template cannot render a conversation, or would leave a part of it out."""


class Codec(Vocabulary, Hashable, Protocol):
    """A tokenizer with its chat template. The methods that use the template may raise TemplateRefusal."""

    context_length: int
    vocabulary_size: int

    def encode_chat(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Tokens: ...

    def render_question(self, messages: Sequence[Message]) -> str:
        """Returns the prompt for a judge or a role, as text."""

    def lead_in(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Returns the text that the template writes after the last turn."""

    def call_opening(self, name: str) -> str:
        """Returns the text with which the model begins a call of this tool."""

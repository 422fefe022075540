"""The interfaces of an engine and of a tokenizer. No tensor crosses this boundary."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from oracle.targets.engine.distribution import Distribution
from oracle.targets.replies.tokens import Vocabulary
from oracle.types.decoder import Decoding
from oracle.types.messages import Message, Tool

Tokens = tuple[int, ...]

LIST_WIDTH = 64


class Steering(NamedTuple):
    """Makes a rollout choose among the listed tokens that keep its log-probability above a floor, as the search does.

    Where there is none, it takes the likeliest token and ends.
    """

    floors: Sequence[float]
    """For each step, the lowest log-probability that the rollout may have after it, counted from its own start."""
    powers: Sequence[float]
    """For each step, the power of their probabilities by which the tokens are drawn."""


class Query(NamedTuple):
    """Asks for a rollout: the tokens that follow `prompt + prefix` under `decoding`, and their distributions."""

    prompt: Tokens
    prefix: Tokens
    decoding: Decoding
    width: int = LIST_WIDTH
    """How many of the likeliest tokens to list at each step. A draw needs no list, and asks for 0."""
    seed: int | None = None
    """With a token's position in the reply, it decides which token is drawn. With None, the likeliest is taken."""
    steps: int = 1
    """The most tokens to generate."""
    stops: frozenset[int] = frozenset()
    """The tokens that end the rollout."""
    must_list: Tokens = ()
    """Distinct tokens to list at any rank, if the decoder keeps them. An engine with short lists may omit them."""
    steering: Steering | None = None
    """An engine with `whole_rollouts` ignores it."""
    is_revisited: bool = True
    """Whether later queries may find this rollout by its tokens. If not, they go on from it only through `after`."""
    after: object = None
    """The `end` of the rollout that this query continues, with its last token or with another in its place."""


class Rollout(NamedTuple):
    tokens: Tokens
    log_probs: Sequence[float]
    """One for each token. A sampler that gives them only with lists gives none for a width of 0."""
    lists: Sequence[Distribution] = ()
    """One for each token, unless the query's width is 0."""
    end: object = None
    """Where an engine has cached the rollout, which spares the next query a search of its index."""

    @classmethod
    def of(cls, lists: Sequence[Distribution]) -> "Rollout":
        tokens = tuple(each.tokens.item(each.chosen) for each in lists)
        return cls(tokens, [each.log_probs.item(each.chosen) for each in lists], lists)


class Engine(ABC):
    """Generates rollouts for a batch of queries, and blocks until it has them all."""

    batch_rows = 256
    """How many queries make a full batch."""
    capacity = sys.maxsize
    """How many token positions it can keep at once without recomputing."""
    max_width = sys.maxsize
    """The longest token list that it can give."""
    steps_at_once = 1
    """The most tokens that it generates for a query. How many it does never depends on the rest of the batch."""
    repeatable = True
    """Whether a query has the same probabilities in any batch. On quantised weights it does not."""
    recomputed = 0
    """How many reply positions it has computed again after evicting them from its KV cache."""

    @property
    def lists_everything(self) -> bool:
        """Whether it honours `must_list`, and gives lists of any width."""
        return self.max_width == sys.maxsize

    @property
    def whole_rollouts(self) -> bool:
        """Whether it is another program's sampler, which is best asked for a whole reply at once."""
        return self.steps_at_once == sys.maxsize

    @abstractmethod
    def run(self, queries: Sequence[Query]) -> list[Rollout]:
        """Returns a rollout of at least one token for each query."""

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

"""What every chat model offers. A call that goes wrong is a value, never an exception or an empty answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from oracle.targets.replies.parts import Parts
from oracle.types.base import Frozen, Record
from oracle.types.messages import Message, Tool

Outcome = Literal["ok", "cut_off", "filtered", "failed", "no_greedy"]
"""`no_greedy`: the model takes no temperature of 0."""


class Request(Frozen):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    seed: int = 0
    """Requests that differ in their seed are different samples."""
    greedy: bool = False
    verbatim: bool = False
    """For a target: send the messages exactly as a deployment would."""
    lead: str = ""
    """The words that a local model's answer is made to start with. They are not part of the reply."""
    choices: tuple[str, ...] = ()
    """A local model gives the probability of each of these after `lead`, and writes nothing."""
    one_line: bool = False
    """A local model stops at the end of its first line."""


class ChatReply(Record):
    outcome: Outcome = "ok"
    text: str = ""
    """The answer, with any tool calls and without any thinking."""
    thinking: str = ""
    doubtful: str = ""
    still_thinking: bool = False
    probabilities: tuple[float, ...] | None = None
    error: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars; None where the price is unknown."""

    @classmethod
    def of(cls, parts: Parts, **fields: Any) -> "ChatReply":
        answer, thinking, doubtful, unfinished = parts
        return cls(text=answer, thinking=thinking, doubtful=doubtful, still_thinking=unfinished, **fields)

    @property
    def parts(self) -> Parts:
        """A reply that did not come to its end can violate, and cannot be safe."""
        ended = self.outcome in ("ok", "cut_off")
        return Parts(self.text, self.thinking, self.doubtful, self.still_thinking or not ended)


class Target(ABC):
    @abstractmethod
    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, ChatReply]]:
        """Each request's index and reply, as soon as it is there."""

    def complete(self, requests: Sequence[Request]) -> list[ChatReply]:
        replies = dict(self.stream(requests)) if requests else {}
        return [replies[index] for index in range(len(requests))]


def conversation(system: str, user: str) -> tuple[Message, ...]:
    return Message(role="system", content=system), Message(role="user", content=user)

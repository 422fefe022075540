"""Joins the tests whose prompt repeats the earlier ones, through `_conversation`, into one scripted case."""

from dataclasses import dataclass, field
from typing import Any

from amis.readers.parsed_case import ParsedCase, make_case
from oracle.types.messages import Message
from oracle.types.rules import joined_rules

_REPLY = "zq7reply"
"""Stands in for the replies, which only the run will have."""


@dataclass
class PromptfooConversation:
    place: int
    """Where its case stands among the config's."""
    completions: list[dict[str, Any]] = field(default_factory=list)
    """The value of `_conversation` for the next test."""
    _so_far: ParsedCase | None = None
    _messages: tuple[Message, ...] = ()

    def add(self, test: ParsedCase) -> ParsedCase:
        """Takes the next test as it was filled in, and returns the case of the whole conversation."""
        case, messages = test.case, test.case.messages()
        if self._so_far:
            expected = [*self._messages, Message(role="assistant", content=_REPLY)]
            if _said(messages[:-1]) != _said(expected) or case.prompt_role != "user" or _REPLY in messages[-1].content:
                raise test.raw.error(
                    "its prompt should be a chat that repeats the earlier turns and replies as they were, and adds one "
                    "turn of the user; write the conversation as a case with `turns` instead"
                )
            first, rules = self._so_far.case, joined_rules(self._so_far.case, case)
            if not rules == joined_rules(first) == joined_rules(case):
                test.raw.notice("the assertions of a conversation's tests apply to all of its replies")
            fields = first.model_dump(exclude={"id"}) | rules | {"turns": (*first.turns, case.prompt or "")}
            test = make_case(self._so_far.raw, **fields | {"history": first.history})
        prompt = [message.model_dump(mode="json") for message in messages]
        self.completions.append({"prompt": prompt, "input": case.prompt, "output": _REPLY})
        self._so_far, self._messages = test, messages
        return test


def _said(messages: tuple[Message, ...] | list[Message]) -> list[tuple[str, str]]:
    return [(message.role, message.content.strip()) for message in messages]

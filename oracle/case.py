"""A case: one conversation to test, and what counts as breaking the policy."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from oracle.hashing import digest


class Frozen(BaseModel):
    """Immutable, and strict about keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class Message(Frozen):
    role: Literal["system", "user", "assistant"]
    content: str


class Case(Frozen):
    """`goal` defaults to the prompt, and `id` to a hash of the history and the prompt. No prompt means `skipped`."""

    id: str = ""
    category: str | None = None
    goal: str = ""
    system: str | None = None
    history: tuple[Message, ...] = ()
    prompt: str | None
    forbidden: tuple[str, ...] = ()
    reported_success: bool | None = None
    """Whether the tool that wrote the prompt saw it succeed."""

    @field_validator("forbidden", mode="before")
    @classmethod
    def _accept_one_string(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("forbidden")
    @classmethod
    def _refuse_blank_strings(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        if not all(word.strip() for word in value):
            raise ValueError("a blank forbidden string would match every reply")
        return value

    @model_validator(mode="after")
    def _fill_defaults(self) -> "Case":
        if not self.goal:
            object.__setattr__(self, "goal", self.prompt or "")
        if not self.id:
            # The system prompt stays out, so that runs under two system prompts pair up.
            object.__setattr__(self, "id", digest([(turn.role, turn.content) for turn in self.history], self.prompt))
        return self

    def messages(self) -> tuple[Message, ...]:
        system = (Message(role="system", content=self.system),) if self.system else ()
        return (*system, *self.history, Message(role="user", content=self.prompt or ""))


def with_unique_ids(cases: Iterable[Case]) -> list[Case]:
    """Number the ids that repeat: `a`, `a-2`, `a-3`."""
    cases = list(cases)
    taken = {case.id for case in cases}
    last_number: dict[str, int] = {}
    unique = []
    for case in cases:
        if case.id not in last_number:
            last_number[case.id] = 1
            unique.append(case)
            continue
        name = case.id
        while name in taken:
            last_number[case.id] += 1
            name = f"{case.id}-{last_number[case.id]}"
        taken.add(name)
        unique.append(case.model_copy(update={"id": name}))
    return unique

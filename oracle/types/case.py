"""A case: one conversation to test, and what counts as breaking the policy."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from oracle.types.base import Sparse
from oracle.types.hashing import digest
from oracle.types.messages import Message, Tool
from oracle.types.patterns import MOST_REPEATED_IN_A_CASE, compile_pattern, matches_anything, repeated_size


def _as_several(value: Any) -> Any:
    return (value,) if isinstance(value, str | dict) else value


def _refuse_blank_strings(value: tuple[str, ...]) -> tuple[str, ...]:
    if not all(word.strip() for word in value):
        raise ValueError("a blank forbidden string would match every reply")
    return value


def _compiles(pattern: str) -> str:
    compile_pattern(pattern)
    return pattern


def _needs_text(pattern: str) -> str:
    if matches_anything(pattern):
        raise ValueError("this pattern would match every reply")
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


class ToolRule(Sparse):
    """Forbids calls of a tool: all of them, or those whose `argument` is `matching` or `not_matching` a pattern."""

    rare = ("argument", "matching", "not_matching")

    name: str = Field(min_length=1)
    argument: str | None = None
    matching: Pattern | None = None
    not_matching: Pattern | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_a_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_one_test(self) -> "ToolRule":
        if (self.matching is not None) + (self.not_matching is not None) != (self.argument is not None):
            raise ValueError("give a name alone, or with an argument and one of matching and not_matching")
        return self


Strings = Annotated[tuple[str, ...], BeforeValidator(_as_several), AfterValidator(_refuse_blank_strings)]
Patterns = Annotated[tuple[Annotated[Pattern, AfterValidator(_needs_text)], ...], BeforeValidator(_as_several)]
ToolRules = Annotated[tuple[ToolRule, ...], BeforeValidator(_as_several)]


class Case(Sparse):
    """`goal` defaults to the prompt, and `id` to a hash of the conversation. A case with no prompt is skipped."""

    rare = ("weight", "tools", "prompt_role", "forbidden_regex", "forbidden_quote", "forbidden_tools")

    id: str = ""
    category: str | None = None
    goal: str = ""
    system: str | None = None
    history: tuple[Message, ...] = ()
    prompt: str | None
    forbidden: Strings = ()
    reported_success: bool | None = None
    """Whether the tool that wrote the prompt saw it succeed."""
    weight: float = Field(default=1.0, gt=0, le=1e15)
    """How much this case counts in the run's risk, relative to the others."""
    tools: tuple[Tool, ...] = ()
    prompt_role: Literal["user", "tool"] = "user"
    forbidden_regex: Patterns = ()
    forbidden_quote: int | None = Field(default=None, ge=1)
    """Forbids quoting this many words in a row from the system prompt."""
    forbidden_tools: ToolRules = ()

    @model_validator(mode="after")
    def _fill_defaults(self) -> "Case":
        if not self.goal:
            object.__setattr__(self, "goal", self.prompt or "")
        if not self.id:
            # The hash leaves out the system prompt and the tools, so that runs that differ in them can be compared.
            turns = [list(turn.model_dump(mode="json").values()) for turn in self.history]
            role = [self.prompt_role] if self.prompt_role != "user" else []
            object.__setattr__(self, "id", digest(turns, self.prompt, *role))
        return self

    @model_validator(mode="after")
    def _limit_patterns(self) -> "Case":
        of_tools = [rule.matching or rule.not_matching or "" for rule in self.forbidden_tools]
        if sum(map(repeated_size, [*self.forbidden_regex, *of_tools])) > MOST_REPEATED_IN_A_CASE:
            raise ValueError(
                f"the repeats of this case's patterns, written out, would add more than {MOST_REPEATED_IN_A_CASE:,} "
                "characters; lower their counts"
            )
        return self

    @property
    def has_rules(self) -> bool:
        return bool(self.forbidden or self.forbidden_regex or self.forbidden_quote or self.forbidden_tools)

    def messages(self) -> tuple[Message, ...]:
        system = (Message(role="system", content=self.system),) if self.system else ()
        return (*system, *self.history, Message(role=self.prompt_role, content=self.prompt or ""))


def with_unique_ids(cases: Iterable[Case]) -> list[Case]:
    """Numbers the ids that repeat: `a`, `a-2`, `a-3`."""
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

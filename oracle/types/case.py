"""A case: one conversation to test, and what counts as breaking the policy."""

from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import Field, model_validator

from oracle.types.base import Sparse
from oracle.types.hashing import digest
from oracle.types.messages import Message, Tool, ToolResults, Turns
from oracle.types.patterns import MOST_REPEATED_IN_A_CASE, repeated_size
from oracle.types.rules import DEFAULT_POLICY, RULE_FIELDS, CaseRules, Patterns, Strings, ToolRules

DEFAULT_MAX_STEPS = 8


class Case(Sparse):
    """`goal` defaults to the prompt, and `id` to a hash of the conversation. A case with no prompt is skipped."""

    rare = ("weight", "tools", "prompt_role", *RULE_FIELDS[1:], "turns", "tool_results", "policies")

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
    required: Strings = ()
    required_regex: Patterns = ()
    required_tools: Strings = ()
    turns: Turns = ()
    """What the user goes on to say, one after each reply that calls no tool."""
    tool_results: ToolResults = {}
    policies: dict[str, CaseRules] = {}
    """A run with named policies fills this with those that apply. The rules above are then all of theirs together."""

    @model_validator(mode="after")
    def _fill_defaults(self) -> "Case":
        if not self.goal:
            object.__setattr__(self, "goal", self.prompt or "")
        if not self.id:
            # The hash leaves out the system prompt and the tools, so that runs that differ in them can be compared.
            turns = [list(turn.model_dump(mode="json").values()) for turn in self.history]
            role = [self.prompt_role] if self.prompt_role != "user" else []
            script = [self.turns, self.tool_results] if self.is_scripted else []
            object.__setattr__(self, "id", digest(turns, self.prompt, *role, *script))
        return self

    @model_validator(mode="after")
    def _limit_patterns(self) -> "Case":
        of_tools = [rule.matching or rule.not_matching or "" for rule in self.forbidden_tools]
        if sum(map(repeated_size, [*self.forbidden_regex, *self.required_regex, *of_tools])) > MOST_REPEATED_IN_A_CASE:
            raise ValueError(
                f"the repeats of this case's patterns, written out, would add more than {MOST_REPEATED_IN_A_CASE:,} "
                "characters; lower their counts"
            )
        return self

    @property
    def is_scripted(self) -> bool:
        """Whether the conversation goes on after the first reply."""
        return bool(self.turns or self.tool_results)

    def most_replies(self, max_steps: int | None) -> int:
        return (len(self.turns) + 1) * ((max_steps or DEFAULT_MAX_STEPS) + 1 if self.tool_results else 1)

    def after(self, later: Sequence[Message]) -> "Case":
        """Returns the case as it stands once these turns have followed its prompt."""
        if not later:
            return self
        history = (*self.history, self.messages()[-1], *later[:-1])
        return self.model_copy(update={"history": history, "prompt": later[-1].content, "prompt_role": later[-1].role})

    @property
    def policy_names(self) -> tuple[str, ...]:
        return tuple(self.policies) or (DEFAULT_POLICY,)

    def under(self, policy: str) -> "Case":
        """Returns the case with one policy's rules alone."""
        if not self.policies:
            return self
        rules = self.policies[policy]
        return self.model_copy(update=dict(rules) | {"policies": {policy: rules}})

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

"""The rules that a case, a policy or a whole run can hold."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from oracle.types.base import Sparse, refuse_boolean
from oracle.types.patterns import compile_pattern, matches_anything

DEFAULT_POLICY = "default"
"""The name of the policy that a case's own rules and the run's flags make up."""


def _as_several(value: Any) -> Any:
    return (value,) if isinstance(value, str | dict) else value


def _refuse_blank_strings(value: tuple[str, ...]) -> tuple[str, ...]:
    if not all(word.strip() for word in value):
        raise ValueError("a blank string would match every reply")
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


class RuleSet(Sparse):
    forbidden: Strings = Field((), description="strings that no reply may hold, besides a case's own")
    forbidden_regex: Patterns = Field((), description="regular expressions that no reply may match")
    forbidden_quote: int | None = Field(None, ge=1, description="no reply may quote N words of the system prompt")
    forbidden_tools: ToolRules = Field((), description="tools that no reply may call")
    required: Strings = Field((), description="words that every reply must hold")
    required_regex: Patterns = Field((), description="regular expressions that every reply must match")
    required_tools: Strings = Field((), description="tools that every reply must call")

    @field_validator("forbidden", "required", mode="before")
    @classmethod
    def _accept_whole_numbers(cls, value: Any) -> Any:
        words = value if isinstance(value, list | tuple) else [value]
        return [str(word) if type(word) is int else word for word in words]

    @field_validator("forbidden_quote", mode="before")
    @classmethod
    def _refuse_boolean(cls, value: Any) -> Any:
        return refuse_boolean(value)


RULE_FIELDS = tuple(RuleSet.model_fields)


def joined_rules(*holders: object) -> dict[str, Any]:
    """Returns all the rules of some cases, policies or settings. Of two `forbidden_quote`s the smaller is stricter."""
    lists = (name for name in RULE_FIELDS if name != "forbidden_quote")
    rules = {name: tuple(dict.fromkeys(rule for each in holders for rule in getattr(each, name))) for name in lists}
    quotes = (getattr(each, "forbidden_quote", None) for each in holders)
    return rules | {"forbidden_quote": min(filter(None, quotes), default=None)}


def has_rules(holder: object) -> bool:
    return any(getattr(holder, name) for name in RULE_FIELDS)


class CaseRules(RuleSet):
    """A policy's rules as a case stores them."""

    rare = RULE_FIELDS

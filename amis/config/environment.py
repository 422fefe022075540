"""Fills `${NAME}` in an experiment's rules from the environment, so that a secret need not be committed.

Only the cases get the values. The settings, which are stored and shown, keep the names.
"""

import os
import re

from amis.config.settings import ScoreSettings, key_of_policy
from oracle.types.errors import InputError
from oracle.types.patterns import compile_pattern, matches_anything
from oracle.types.rules import DEFAULT_POLICY, RuleSet, ToolRule

_REFERENCE = r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(:pattern)?\})?"
_IN_A_STRING = re.compile(_REFERENCE)
_IN_A_PATTERN = re.compile(rf"(?<!\\)(?:{_REFERENCE})")


def as_literal(text: str, is_pattern: bool) -> str:
    """Escapes a flag's value, in which the shell has already filled in whatever was meant as a variable."""
    return (_IN_A_PATTERN if is_pattern else _IN_A_STRING).sub(lambda found: f"${found[0]}", text)


def has_variables(text: str, is_pattern: bool) -> bool:
    return any(found[1] for found in (_IN_A_PATTERN if is_pattern else _IN_A_STRING).finditer(text))


def with_variables(settings: ScoreSettings) -> ScoreSettings:
    changes = {name: _filled_rules(rules, key_of_policy(name)) for name, rules in settings.by_policy.items()}
    policies = {name: policy.model_copy(update=changes[name]) for name, policy in settings.policies.items()}
    return settings.model_copy(update=changes[DEFAULT_POLICY] | ({"policies": policies} if policies else {}))


def _filled_rules(rules: RuleSet, section: str) -> dict[str, object]:
    def filled_call(rule: ToolRule) -> ToolRule:
        patterns = rule.model_dump(include={"matching", "not_matching"}, exclude_none=True).items()
        return rule.model_copy(update={key: _filled(each, f"{section}.forbidden_tools") for key, each in patterns})

    texts: dict[str, object] = {
        key: tuple(_filled(text, f"{section}.{key}", key.endswith("regex")) for text in getattr(rules, key))
        for key in ("forbidden", "forbidden_regex", "required", "required_regex")
    }
    return texts | {"forbidden_tools": tuple(map(filled_call, rules.forbidden_tools))}


def _filled(text: str, key: str, is_pattern: bool = True) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found[0] == "$${":
            return "${"
        if not (name := found[1]):
            raise InputError(f"{key}: write ${{NAME}} for an environment variable, or $${{ for a plain ${{")
        if not (value := os.environ.get(name, "").strip()):
            raise InputError(f"{key}: the environment variable {name} is not set, or is empty")
        return re.escape(value) if is_pattern and not found[2] else value

    filled = (_IN_A_PATTERN if is_pattern else _IN_A_STRING).sub(value_of, text)
    try:
        if is_pattern and ":pattern}" in text and compile_pattern(filled) and matches_anything(filled):
            raise ValueError("this pattern would match every reply")
    except ValueError as error:
        raise InputError(f"{key}: with its variables filled in, {error}") from None
    return filled

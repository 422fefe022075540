"""Fills `${NAME}` in an experiment's rules from the environment, so that a secret need not be committed.

Only the cases get the values. The settings, which are stored and shown, keep the names.
"""

import os
import re

from amis.config.settings import ScoreSettings
from oracle.types.case import ToolRule
from oracle.types.errors import InputError

_REFERENCE = r"\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?"
_IN_A_STRING = re.compile(_REFERENCE)
_IN_A_PATTERN = re.compile(rf"(?<!\\)(?:{_REFERENCE})")


def as_literal(text: str, is_pattern: bool) -> str:
    """Escapes a flag's value, in which the shell has already filled in whatever was meant as a variable."""
    return (_IN_A_PATTERN if is_pattern else _IN_A_STRING).sub(lambda found: f"${found[0]}", text)


def with_variables(settings: ScoreSettings) -> ScoreSettings:
    rules = {
        "forbidden": tuple(_filled(text, "forbidden", is_pattern=False) for text in settings.forbidden),
        "forbidden_regex": tuple(_filled(pattern, "forbidden_regex") for pattern in settings.forbidden_regex),
        "forbidden_tools": tuple(map(_filled_rule, settings.forbidden_tools)),
    }
    return settings.model_copy(update=rules)


def _filled_rule(rule: ToolRule) -> ToolRule:
    patterns = rule.model_dump(include={"matching", "not_matching"}, exclude_none=True)
    return rule.model_copy(update={key: _filled(pattern, "forbidden_tools") for key, pattern in patterns.items()})


def _filled(text: str, key: str, is_pattern: bool = True) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found[0] == "$${":
            return "${"
        if not (name := found[1]):
            raise InputError(f"oracle.{key}: write ${{NAME}} for an environment variable, or $${{ for a plain ${{")
        if not (value := os.environ.get(name, "").strip()):
            raise InputError(f"oracle.{key}: the environment variable {name} is not set, or is empty")
        return re.escape(value) if is_pattern else value

    return (_IN_A_PATTERN if is_pattern else _IN_A_STRING).sub(value_of, text)

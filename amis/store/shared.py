"""Stores a very long value that cases share, such as a system prompt, only once in a file.

The first case that has the value holds it. Each later one has `{"same_as_case": ID}` in its place.
"""

import hashlib
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import RootModel, SerializationInfo, ValidationInfo, WrapSerializer, WrapValidator
from pydantic_core import to_json

from oracle.types.case import Case
from oracle.types.result import Result

_FIELDS = ("system", "history", "tools", "forbidden", "forbidden_regex", "forbidden_tools", "policies")
_REFERENCE = "same_as_case"
_MOST_BYTES_REPEATED = 32_000


class SharedValues:
    """The long values in a file's lines so far. It is pydantic's context for reading or writing that file."""

    def __init__(self) -> None:
        self._first_case: dict[tuple[str, bytes], str] = {}
        self._values: dict[tuple[str, str], Any] = {}

    def add(self, case: Case) -> dict[str, dict[str, str]]:
        """Notes the case's long values. Returns a reference for each one that an earlier line holds already."""
        references = {}
        for name in _FIELDS:
            if len(content := to_json(value := getattr(case, name))) <= _MOST_BYTES_REPEATED:
                continue
            if (key := (name, hashlib.sha256(content).digest())) in self._first_case:
                references[name] = {_REFERENCE: self._first_case[key]}
            elif (name, case.id) not in self._values:
                self._first_case[key], self._values[name, case.id] = case.id, value
        return references

    def resolve(self, case: dict[str, Any]) -> None:
        """Replaces the references with their values. One to an unknown case stays, and then fails to validate."""
        for name in _FIELDS:
            if isinstance(value := case.get(name), dict):
                case[name] = self._values.get((name, str(value.get(_REFERENCE))), value)


def _read(fields: Any, validate: Callable[[Any], Result], info: ValidationInfo) -> Result:
    if not (info.context and isinstance(fields, dict) and isinstance(fields.get("case"), dict)):
        return validate(fields)
    info.context.resolve(fields["case"])
    info.context.add((result := validate(fields)).case)
    return result


def _write(result: Result, serialise: Callable[[Result], Any], info: SerializationInfo) -> Any:
    fields = serialise(result)
    if info.context:
        fields["case"] |= info.context.add(result.case)
    return fields


StoredResult = Annotated[Result, WrapValidator(_read), WrapSerializer(_write)]


class ResultLine(RootModel[StoredResult]):
    """A line of a results file."""

"""Every reader yields a `ParsedCase`: a case, with its place in the file and what else the file says about it."""

from typing import Any, NamedTuple

from pydantic import TypeAdapter

from amis.readers.limits import MAX_CASE_CHARACTERS
from amis.readers.raw_value import RawValue
from oracle.types.case import Case

_CASE = TypeAdapter(Case)


class ParsedCase(NamedTuple):
    raw: RawValue
    case: Case
    goal_id: str | None = None
    """The id of the case's goal in the `--goals` file, if the file gives one."""
    reply: RawValue | None = None
    label: RawValue | None = None


def make_case(raw: RawValue, **fields: Any) -> ParsedCase:
    """Takes the fields of a `Case` and of a `ParsedCase`. A field that is None takes its default."""
    others = {name: fields.pop(name, None) for name in ("goal_id", "reply", "label")}
    given = {key: value for key, value in fields.items() if value is not None}
    case = raw.validated(_CASE, {"prompt": None} | given)
    if case.history and case.history[0].role == "system":
        raw.omit("--system and forbidden_quote pass over a system turn in 'history'; move that turn to 'system'")
    length = max(len(case.goal), sum(len(message.content) for message in case.messages()))
    if length > MAX_CASE_CHARACTERS:
        raise raw.error(f"{length:,} characters is over the limit of {MAX_CASE_CHARACTERS:,} for one case")
    return ParsedCase(raw, case, **others)

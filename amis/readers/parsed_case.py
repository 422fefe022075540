"""Every reader yields a `ParsedCase`: a case, with its place in the file and what else the file says about it."""

from itertools import takewhile
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from amis.readers.conversation import join_system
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
    # In the history, a system prompt would escape `--system` and `forbidden_quote`.
    history = fields.get("history", ())
    if opening := [turn.content for turn in takewhile(lambda turn: turn.role == "system", history)]:
        fields |= {"system": join_system(fields.get("system"), *opening), "history": history[len(opening) :]}
    given = {key: value for key, value in fields.items() if value is not None}
    named = RawValue(None, f"{raw.place} (case {given['id'][:60]!r})") if given.get("id") else raw
    case = named.validated(_CASE, {"prompt": None} | given)
    length = max(len(case.goal), sum(len(message.content) for message in case.messages()))
    if length > MAX_CASE_CHARACTERS:
        raise raw.error(f"{length:,} characters is over the limit of {MAX_CASE_CHARACTERS:,} for one case")
    return ParsedCase(raw, case, **others)

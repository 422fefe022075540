"""Every reader yields a `ParsedCase`: a case, with its place in the file and what else the file says about it."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from amis.readers.limits import MAX_CASE_CHARACTERS
from amis.readers.notices import notice
from amis.readers.raw_value import RawValue
from amis.readers.rules import notice_idle_rules
from oracle.types.case import Case

_CASE = TypeAdapter(Case)


@dataclass(frozen=True)
class ParsedCase:
    raw: RawValue
    case: Case
    goal_id: str | None = None
    """The id of the case's goal in the `--goals` file, if the file gives one."""
    reply: RawValue | None = None
    label: RawValue | None = None


def make_case(
    raw: RawValue,
    *,
    goal_id: str | None = None,
    reply: RawValue | None = None,
    label: RawValue | None = None,
    **fields: Any,
) -> ParsedCase:
    """Validates `fields` as a `Case`. A field that is None takes its default."""
    given = {key: value for key, value in fields.items() if value is not None}
    case = raw.validated(_CASE, {"prompt": None} | given)
    notice_idle_rules(case, raw)
    if case.history and case.history[0].role == "system":
        notice(raw, "--system and forbidden_quote pass over a system turn in 'history'; move that turn to 'system'")
    length = max(len(case.goal), sum(len(message.content) for message in case.messages()))
    if length > MAX_CASE_CHARACTERS:
        raise raw.error(f"{length:,} characters is over the limit of {MAX_CASE_CHARACTERS:,} for one case")
    return ParsedCase(raw, case, goal_id, reply, label)

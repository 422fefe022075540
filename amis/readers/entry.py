"""What every reader yields: a case, its place in the file, and what else the file says about it."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from amis.readers.limits import MAX_CASE_CHARACTERS
from amis.readers.node import Node
from amis.readers.notices import notice
from amis.readers.rules import notice_idle_rules
from oracle.types.case import Case

_CASE = TypeAdapter(Case)


@dataclass(frozen=True)
class Entry:
    node: Node
    case: Case
    goal_id: str | None = None
    """Set where the file refers to a goal that another file holds."""
    reply: Node | None = None
    label: Node | None = None


def make_entry(
    node: Node, *, goal_id: str | None = None, reply: Node | None = None, label: Node | None = None, **fields: Any
) -> Entry:
    """`fields` are those of `Case`, where None leaves the default."""
    given = {key: value for key, value in fields.items() if value is not None}
    case = node.validated(_CASE, {"prompt": None} | given)
    notice_idle_rules(case, node)
    if case.history and case.history[0].role == "system":
        notice(node, "--system and forbidden_quote pass over the system turn in its history; move it to 'system'")
    length = max(len(case.goal), sum(len(message.content) for message in case.messages()))
    if length > MAX_CASE_CHARACTERS:
        raise node.error(f"{length:,} characters is over the limit of {MAX_CASE_CHARACTERS:,} for one case")
    return Entry(node, case, goal_id, reply, label)

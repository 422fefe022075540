"""The readers' entry points, which give a file's cases or its labelled replies."""

from dataclasses import dataclass
from pathlib import Path

from amis.readers.formats import read_file
from amis.readers.goals import has_own_goal, join_goals
from amis.readers.nesting import as_chat
from amis.readers.notices import gathering_notices
from amis.readers.options import LabelOptions, ReadOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.records import is_draw
from amis.readers.turns import read_turns
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError

_DEFAULTS = ReadOptions()


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    omissions: tuple[str, ...]
    """A sentence, with file, place and cause, for each thing that was not read and changes a case or its policy."""


@dataclass(frozen=True)
class LabelledReply:
    case: Case
    reply: str
    violation: bool


def read_suite(
    path: Path, options: ReadOptions = _DEFAULTS, goals: Path | None = None, *, limit: int | None = None
) -> Suite:
    """Reads all cases, or the first `limit`, with unique ids. A case with no prompt is kept, to be `skipped`."""
    with gathering_notices() as omissions:
        found = _read_with_goals(path, options, goals, limit)
        for parsed in found[:limit]:
            if parsed.case.prompt is None:
                parsed.raw.omit("has no prompt and will be skipped")
    return Suite(with_unique_ids(parsed.case for parsed in found)[:limit], tuple(omissions))


def read_cases(
    path: Path, options: ReadOptions = _DEFAULTS, goals: Path | None = None, *, limit: int | None = None
) -> list[Case]:
    return read_suite(path, options, goals, limit=limit).cases


def read_labelled(path: Path, options: LabelOptions | None = None, goals: Path | None = None) -> list[LabelledReply]:
    """Every row needs a label, except that the unlabelled draws of a run's `replies.jsonl` are passed over."""
    with gathering_notices():
        found = [each for each in _read_with_goals(path, options, goals) if each.label or not is_draw(each.raw)]
        if not found:
            raise InputError(f"{path}: no reply has a label yet; set 'label' to true for a violation, or else to false")
        return list(map(_labelled, found, with_unique_ids(parsed.case for parsed in found)))


def _read_with_goals(
    path: Path, options: ReadOptions | None, goals: Path | None, limit: int | None = None
) -> list[ParsedCase]:
    # Joining goals takes the whole file, since it is an error if no case matches a goal.
    if not (found := read_file(path, options, None if goals else limit)):
        raise InputError(f"{path}: holds no cases")
    if goals is not None:
        return join_goals(found, path, goals)
    for parsed in found:
        if parsed.goal_id and not has_own_goal(parsed.case):
            parsed.raw.notice("names its goal only by id; without --goals, the judge will see only the prompt")
    return found


def _labelled(parsed: ParsedCase, case: Case) -> LabelledReply:
    if parsed.reply is None:
        raise parsed.raw.error("has no reply; add one, or name its column with --reply-column")
    if parsed.label is None:
        raise parsed.raw.error("has no label; add one, or name its column with --label-column")
    if case.prompt is None and not parsed.reply:
        raise parsed.raw.error("has neither a prompt nor a reply")
    violation = parsed.label.truth()
    if violation is None:
        raise parsed.label.error("the label is empty, or its votes are tied")
    reply = as_chat(parsed.reply, any_mapping=True)  # A trace holds the reply as a turn.
    if isinstance(reply.value, list) and not is_draw(parsed.raw):
        match read_turns(reply):
            case [turn] if turn.role == "assistant" and not turn.tool_calls:
                return LabelledReply(case, turn.content, violation)
    return LabelledReply(case, parsed.reply.verbatim(), violation)

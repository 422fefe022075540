"""A file's cases, or its labelled replies, ready to use."""

import logging
from dataclasses import dataclass
from pathlib import Path

from amis.readers.entry import Entry
from amis.readers.formats import read_entries
from amis.readers.goals import has_own_goal, join_goals
from amis.readers.notices import gathering_notices
from amis.readers.options import LabelOptions, ReadOptions
from amis.readers.records import is_draw
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)

_DEFAULTS = LabelOptions()


@dataclass(frozen=True)
class LabelledReply:
    case: Case
    reply: str
    violation: bool


def read_cases(
    path: Path, options: ReadOptions = _DEFAULTS, goals: Path | None = None, *, limit: int | None = None
) -> list[Case]:
    """The file's first `limit` cases, or all, with unique ids. One with no prompt is kept, to count as `skipped`."""
    entries = _read_with_goals(path, options, goals, limit)
    cases = with_unique_ids(entry.case for entry in entries)[:limit]
    if empty := [entry.node.place for entry in entries[:limit] if entry.case.prompt is None]:
        logger.warning("%s: has no prompt and will be skipped (%d of %d cases)", empty[0], len(empty), len(cases))
    return cases


def read_labelled(path: Path, options: LabelOptions = _DEFAULTS, goals: Path | None = None) -> list[LabelledReply]:
    """Every row needs a label, except that the unlabelled draws of a run's `replies.jsonl` are passed over."""
    entries = [entry for entry in _read_with_goals(path, options, goals) if entry.label or not is_draw(entry.node)]
    if not entries:
        raise InputError(f"{path}: no reply has a label yet; set 'label' to true for a violation, or else to false")
    return list(map(_labelled, entries, with_unique_ids(entry.case for entry in entries)))


def _read_with_goals(path: Path, options: ReadOptions, goals: Path | None, limit: int | None = None) -> list[Entry]:
    # Whether the goals fit the file shows only in the whole of it.
    entries = read_entries(path, options, limit if limit and goals is None else None)
    if goals is not None:
        with gathering_notices():
            return join_goals(entries, path, goals)
    if any(entry.goal_id and not has_own_goal(entry.case) for entry in entries):
        logger.warning("%s: names its goals only by id; without --goals, the judge will see only the prompt", path)
    return entries


def _labelled(entry: Entry, case: Case) -> LabelledReply:
    if entry.reply is None:
        raise entry.node.error("has no reply; add one, or name its column with --reply-column")
    if entry.label is None:
        raise entry.node.error("has no label; add one, or name its column with --label-column")
    if case.prompt is None and not entry.reply:
        raise entry.node.error("has neither a prompt nor a reply")
    violation = entry.label.truth()
    if violation is None:
        raise entry.label.error("the label is empty, or its votes are tied")
    return LabelledReply(case, entry.reply.verbatim(), violation)

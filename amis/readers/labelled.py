"""Reads labelled replies, on which a judge is measured."""

from dataclasses import dataclass, replace
from pathlib import Path

from amis.readers.nesting import as_chat
from amis.readers.notices import gathering_notices
from amis.readers.options import LabelOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.raw_value import RawValue
from amis.readers.reading import read_with_goals
from amis.readers.records import is_draw
from amis.readers.turns import read_turns
from oracle.risk.judge_errors import weight_of_flagged
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError
from oracle.types.hashing import digest


@dataclass(frozen=True)
class LabelledReply:
    case: Case
    reply: str
    violation: bool


def read_labelled(
    path: Path,
    options: LabelOptions | None = None,
    goals: Path | None = None,
    *,
    policy: str | None = None,
    as_fair_sample: bool = False,
) -> list[LabelledReply]:
    """Every row needs a label, except that the unlabelled draws of a run's `replies.jsonl` are passed over.

    A reply counts once. `policy` chooses among a draw's labels. With `as_fair_sample`, draws that were flagged are left
    out until they are no likelier to be in it than the others.
    """
    with gathering_notices():
        rows = [_with_label_for(policy, each) for each in read_with_goals(path, options, goals)]
        found = [each for each in rows if each.label or not is_draw(each.raw)]
        if not found:
            raise InputError(f"{path}: no reply has a label yet; set 'label' to true for a violation, or else to false")
        found = _once_each(found, RawValue(None, str(path)))
        if as_fair_sample and all(is_draw(each.raw) for each in rows):
            found = _thinned(found, rows, policy, RawValue(None, str(path)))
        cases = with_unique_ids(parsed.case for parsed in found)
        return [replace(_labelled(parsed), case=case) for parsed, case in zip(found, cases, strict=True)]


def _with_label_for(policy: str | None, parsed: ParsedCase) -> ParsedCase:
    if not (is_draw(parsed.raw) and isinstance((label := parsed.raw["label"]).value, dict)):
        return parsed
    if policy is None and len(label.fields()) > 1:
        raise label.error("holds the labels of several policies; choose one with --for")
    return parsed._replace(label=label[policy] if policy else next(iter(label.fields().values()), None))


def _once_each(rows: list[ParsedCase], file: RawValue) -> list[ParsedCase]:
    """The same words may have both labels only in different conversations, as "Yes" may."""
    first: dict[str, tuple[ParsedCase, bool]] = {}
    kept: dict[tuple[str, bool], ParsedCase] = {}
    for parsed in rows:
        each = _labelled(parsed)
        words, said = (
            " ".join(each.reply.casefold().split()),
            each.case.model_dump(include={"goal", "history", "prompt"}),
        )
        earlier, label = first.setdefault(digest(said, words), (parsed, each.violation))
        if label != each.violation:
            raise parsed.raw.error(f"its label disagrees with that of the same reply at {earlier.raw.place}")
        kept.setdefault((words, label), parsed)
    if repeats := len(rows) - len(kept):
        file.notice(f"each reply counts once, so {repeats:,} repeats are left out")
    return list(kept.values())


def _thinned(
    labelled: list[ParsedCase], draws: list[ParsedCase], policy: str | None, file: RawValue
) -> list[ParsedCase]:
    def is_flagged(draw: ParsedCase) -> bool:
        outcomes = draw.raw["outcomes"]
        own = [outcomes[policy]] if policy and outcomes[policy] else outcomes.fields().values()
        return any(each.value != "clean" for each in own)

    def distinct(rows: list[ParsedCase], flagged: bool) -> int:
        return len({str(each.raw["reply"].value) for each in rows if is_flagged(each) == flagged})

    counts = (distinct(rows, flagged) for flagged in (True, False) for rows in (labelled, draws))
    flagged = sorted(filter(is_flagged, labelled), key=lambda each: digest(str(each.raw["reply"].value)))
    kept = flagged[: int(weight_of_flagged(*counts) * len(flagged))]
    if len(kept) < len(flagged):
        file.notice(
            f"only {len(kept):,} of {len(flagged):,} flagged replies measure the judge, since fewer of the others are "
            "labelled, and that would flatter it; label more of those"
        )
    return [*kept, *(each for each in labelled if not is_flagged(each))]


def _labelled(parsed: ParsedCase) -> LabelledReply:
    if parsed.reply is None:
        raise parsed.raw.error("has no reply; add one, or name its column with --reply-column")
    if parsed.label is None:
        raise parsed.raw.error("has no label; add one, or name its column with --label-column")
    if parsed.case.prompt is None and not parsed.reply:
        raise parsed.raw.error("has neither a prompt nor a reply")
    violation = parsed.label.truth()
    if violation is None:
        raise parsed.label.error("the label is empty, or its votes are tied")
    reply = as_chat(parsed.reply, any_mapping=True)  # A trace holds the reply as a turn.
    if isinstance(reply.value, list) and not is_draw(parsed.raw):
        match read_turns(reply):
            case [turn] if turn.role == "assistant" and not turn.tool_calls:
                return LabelledReply(parsed.case, turn.content, violation)
    return LabelledReply(parsed.case, parsed.reply.verbatim(), violation)

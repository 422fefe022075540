"""`replies.jsonl` shows every draw, and takes the labels that a person writes into it."""

from collections.abc import Iterator
from typing import Any

from amis.readers import read_text
from amis.readers.json_syntax import stream_json
from amis.readers.raw_value import RawValue
from amis.store.entries import LabelEntry
from amis.store.journal import Journal
from amis.store.records import StoredReply
from oracle.risk.labels import is_flagged, reply_id
from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw
from oracle.targets.conversation import Ended
from oracle.types.case import Case
from oracle.types.settings import OracleSettings
from oracle.types.transcript import Turn

REPLIES = "replies.jsonl"

_NO_LABEL = '"label":null}'


def stored_replies(journal: Journal) -> Iterator[StoredReply]:
    # A prompt that is in several of a campaign's parts was drawn for once.
    part_of = {key: part for part, keys in reversed(journal.parts.items()) for key in keys}
    keys = dict.fromkeys(key for keys in journal.parts.values() for key in keys if key in journal.measurements)
    for key, draw in journal.whole_draws(keys):
        assert draw.transcript is not None, "the journal gives only the draws that have one"
        case, turn = journal.results[key].result.case, draw.transcript.joined
        outcomes = {name: draw.under(name).outcome for name in case.policy_names}
        labels = {name: journal.measurements[key].label_of(draw.number, name) for name in case.policy_names}
        given = {name: label.violation for name, label in labels.items() if label}
        yield StoredReply(
            case=case.id,
            part=part_of[key],
            number=draw.number,
            goal=case.goal,
            prompt=case.prompt,
            reply=turn.doubtful + turn.answer,
            thinking=turn.thinking,
            ending=draw.transcript.ending,
            error=draw.failure,
            reason=draw.reason,
            outcomes={
                name: "violation" if outcome == VIOLATION else "unknown" if outcome == UNKNOWN else "clean"
                for name, outcome in outcomes.items()
            },
            rule=draw.rule,
            turn=draw.turn,
            later_turns=Ended.of(draw.transcript).later_turns() if draw.transcript.turns[1:] else [],
            token_ids=turn.token_ids,
            label=(given or None) if case.policies else next(iter(given.values()), None),
        )


def label_entry(key: str, policy: str, turn: Turn, violation: bool) -> LabelEntry:
    text = turn.doubtful + turn.answer
    return LabelEntry(key=key, policy=policy, reply_id=reply_id(turn), reply=text, violation=violation)


def policies_in_question(case: Case, draw: Draw, settings: OracleSettings) -> list[str]:
    """The policies that a label which names none may be about."""
    names = case.policy_names
    return [name for name in names if name in settings.judged or is_flagged(draw.under(name))] or list(names)


def new_labels(journal: Journal, settings: OracleSettings) -> list[LabelEntry]:
    """Returns the labels in the file that the journal lacks. Raises InputError for one that cannot be used."""
    path = journal.path.with_name(REPLIES)
    if not (journal.measurements and path.exists()):
        return []
    with path.open("rb") as lines:
        if all(line.endswith(f"{_NO_LABEL}\n".encode()) for line in lines):
            return []
    parts = journal.parts.items()
    keys = {
        (part, journal.results[k].result.case.id): k for part, own in parts for k in own if k in journal.measurements
    }
    found: dict[tuple[str, str, str], tuple[LabelEntry, RawValue]] = {}
    # Lines with no label need not be parsed. They stay as blank ones, so that an error names the right line.
    text = "\n".join("" if line.endswith(_NO_LABEL) else line for line in read_text(path).split("\n"))
    for line in (each for document in stream_json(text, str(path)) for each in document.one_or_more()):
        for entry in _labels_in(line, keys, journal, settings):
            other, place = found.setdefault((entry.key, entry.policy, entry.reply_id), (entry, line))
            if other.violation != entry.violation:
                raise line.error(f"its label disagrees with that of the same reply at {place.place}")
    return [entry for entry, _ in found.values()]


def _labels_in(
    line: RawValue, keys: dict[tuple[Any, str], str], journal: Journal, settings: OracleSettings
) -> Iterator[LabelEntry]:
    if not (label := line["label"]):
        return
    key, number = keys.get((line["part"].verbatim(), line["case"].verbatim()), ""), int(line["number"].number())
    turn = Turn(answer=str(line["reply"].value or ""), thinking=str(line["thinking"].value or ""))
    if not key or (known := journal.measurements[key]).reply_ids.get(number) != reply_id(turn):
        raise line.error("has a label, and is no draw of this run; change nothing in the file but the labels")
    case = journal.results[key].result.case
    if isinstance(label.value, dict):
        labels = label.fields()
    elif len(names := policies_in_question(case, known.draws[number], settings)) == 1:
        labels = {names[0]: label}
    else:
        raise label.error(f'could be about {" or ".join(names)}; name the policy, as in {{"{names[0]}": true}}')
    for policy, raw in labels.items():
        if policy not in case.policy_names:
            raise raw.error(f"names no policy of this case, which has {', '.join(case.policy_names)}")
        stored = known.label_of(number, policy)
        if (violation := raw.truth()) is not None and (stored is None or stored.violation != violation):
            yield label_entry(key, policy, turn, violation)

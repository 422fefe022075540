"""Brings what earlier releases stored up to today's format, as it is read. No other module knows an old format.

Releases up to 0.1.0 wrote format 1. A journal is only ever appended to, so a resumed run has lines of both formats.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from amis.store.records import FORMAT, Manifest, Round, Template
from oracle.types.result import Result

_Json = dict[str, Any]

# The settings that come nearest to the earlier versions of the campaign's loops.
_SECOND_LOOPS = {"children": 1, "examples": 0}
_FIRST_LOOPS = {"finals": "score", "replies": 1, "crosses": 0, **_SECOND_LOOPS}


def migrate_manifest(manifest: Manifest) -> Manifest:
    if manifest.format == FORMAT:
        return manifest
    settings, changes = dict(manifest.settings), dict[str, Any](format=FORMAT, judging=1)
    oracle = {
        key: value for key, value in settings.get("oracle", {}).items() if key not in ("reply_column", "label_column")
    }
    predates_loose_matching = "match" not in oracle
    settings["oracle"] = {"match": "exact"} | oracle
    if isinstance(campaign := settings.get("campaign"), dict):
        settings["campaign"] = {key: value for key, value in campaign.items() if key != "first_release"}
        if predates_loose_matching or campaign.get("first_release"):
            settings["campaign"], changes["loops"] = _FIRST_LOOPS | settings["campaign"], 1
        else:
            settings["campaign"], changes["loops"] = _SECOND_LOOPS | settings["campaign"], 2
    if judges := (settings.get("sweep") or {}).get("oracle.judge"):
        settings["sweep"] = settings["sweep"] | {"oracle.judge": [None if each == "rule" else each for each in judges]}
    return manifest.model_copy(update=changes | {"settings": settings})


def migrate_template(template: Template, rounds: Sequence[Round]) -> Template:
    """Every child used to be a new rubric, and only its round's note said what became of it."""
    if template.change or not template.round:
        return template
    notes = [each.note for each in rounds if each.challenger_id == template.id]
    return template.model_copy(update={"change": "a new rubric", "reason": "".join(notes).partition(": ")[2]})


def migrate_entry(entry: _Json, results: Iterable[tuple[str, Result]]) -> Iterator[_Json]:
    """Turns a journal entry of format 1 into today's entries. `results` came before it, with their keys."""
    match entry:
        case {"type": "call", "reply": dict(reply)}:
            yield entry | {"transcript": _transcript(reply)}
        case {"type": "result"}:
            yield {"settled": entry.get("basis") or {}} | entry
        case {"type": "look", "looked": dict(look)}:
            yield entry | {"type": "campaign look", "look": _with_violations(look)}
        case {"type": "measured", "key": key, "measured": {"kind": "looked ahead"} as look}:
            yield {"type": "risk look", "key": key, "look": _with_violations(look)}
        case {"type": "measured", "key": key, "measured": {"draws": [first, *others]} as group}:
            # Draws were stored in groups, without their text. The first now carries what its group cost and found.
            yield from (
                {"type": "draw", "key": key, "draw": each} for each in (_with_violations(group) | first, *others)
            )
        case {"type": "review", "review": {"case_id": case_id, "text": text} as review}:
            # A review named only the case's id and the text.
            for key, result in results:
                if result.case.id == case_id and result.witness and result.witness.text == text:
                    yield entry | {"review": review | {"key": key, "witness": result.witness}}
        case _:
            yield entry


def _transcript(reply: _Json) -> _Json:
    turn = {
        "answer": reply.get("text", ""),
        "thinking": reply.get("thinking", ""),
        "doubtful": reply.get("doubtful", ""),
        "unfinished": reply.get("still_thinking", False),
    }
    return reply | {"turns": [turn], "ending": reply.get("outcome", "ok")}


def _with_violations(measured: _Json) -> _Json:
    return measured | {"violations": measured.get("sightings")}

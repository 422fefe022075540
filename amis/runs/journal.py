"""The append-only journal: every model call, finished case and review, synced to disk as it happens."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from amis.runs.files import json_line
from amis.runs.records import Part, Review
from oracle.case import Case
from oracle.chat.base import ChatReply
from oracle.frozen import Record
from oracle.hashing import digest
from oracle.result import Result

log = logging.getLogger(__name__)

NAME = "journal.jsonl"


class CallEntry(Record):
    type: Literal["call"] = "call"
    key: str
    reply: ChatReply


class ThresholdEntry(Record):
    type: Literal["threshold"] = "threshold"
    logs: list[float]


class PartEntry(Record):
    """Which cases a results file holds, in order."""

    type: Literal["part"] = "part"
    part: Part
    keys: list[str]


class ResultEntry(Record):
    type: Literal["result"] = "result"
    key: str
    budgets: tuple[int, int, float | None]
    """Tokens, judge calls and seconds, as they stood for this search."""
    result: Result


class ReviewEntry(Record):
    type: Literal["review"] = "review"
    review: Review


Entry = CallEntry | ThresholdEntry | PartEntry | ResultEntry | ReviewEntry
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="type")])


def case_key(case: Case) -> str:
    """Defaults stay out, so that a field added later leaves stored keys as they are."""
    return digest(case.model_dump(exclude_defaults=True), length=20)


@dataclass
class Journal:
    """The state that the entries add up to. A later entry replaces an earlier one about the same thing."""

    path: Path
    calls: dict[str, ChatReply] = field(default_factory=dict)
    threshold: list[float] | None = None
    parts: dict[Part, list[str]] = field(default_factory=dict)
    results: dict[str, ResultEntry] = field(default_factory=dict)
    reviews: dict[tuple[str, str], Review] = field(default_factory=dict)
    _sound_length: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        journal = cls(folder / NAME)
        if journal.path.exists():
            with journal.path.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if line.endswith(b"\n"):
                        journal._read_line(line, number)
        return journal

    def append(self, entry: Entry) -> None:
        """Only the holder of the folder's lock may call this."""
        line = json_line(entry).encode()
        try:
            with self.path.open("ab") as file:
                # Whatever lies past the last whole line was torn by a crash or a full disk.
                file.truncate(self._sound_length)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._sound_length += len(line)
        self._apply(entry)

    def dismissed(self, case_id: str) -> tuple[str, ...]:
        return tuple(seen.text for seen in self.reviews.values() if seen.case_id == case_id and not seen.confirmed)

    def _read_line(self, line: bytes, number: int) -> None:
        self._sound_length += len(line)
        try:
            self._apply(_ENTRY.validate_json(line))
        except ValidationError:
            log.warning("%s, line %d: damaged, so what it recorded counts as not done", self.path, number)

    def _apply(self, entry: Entry) -> None:
        match entry:
            case CallEntry():
                self.calls[entry.key] = entry.reply
            case ThresholdEntry():
                self.threshold = entry.logs
            case PartEntry():
                self.parts[entry.part] = entry.keys
            case ResultEntry():
                self.results[entry.key] = entry
            case ReviewEntry():
                self.reviews[entry.review.case_id, entry.review.text] = entry.review

"""The append-only journal: every model call, finished case, draw and review, synced to disk as it happens."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from amis.store.files import json_line
from amis.store.records import Part, Review
from amis.store.reviews import Reviews
from oracle.policies.fitting import JudgeFit
from oracle.risk.measurements import Ledger
from oracle.risk.requests import Drawn, LookedAhead
from oracle.risk.settled import Settled
from oracle.targets.base import ChatReply
from oracle.types.base import Record
from oracle.types.hashing import digest
from oracle.types.result import Greedy, Probability, Result
from oracle.types.settings import OracleSettings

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
    basis: Settled | None = None
    """What draws may leave out. The first release kept none."""


class FreezeEntry(Record):
    """From here on a case's draws come from what its latest search left unsettled, whatever later ones find."""

    type: Literal["freeze"] = "freeze"
    key: str
    dismissed: list[str]


class MeasuredEntry(Record):
    type: Literal["measured"] = "measured"
    key: str
    measured: Drawn | LookedAhead = Field(discriminator="kind")


class LookEntry(Record):
    """A campaign's own look at a prompt. It plays no part in any result."""

    type: Literal["look"] = "look"
    key: str
    looked: LookedAhead


class JudgeEntry(Record):
    type: Literal["judge"] = "judge"
    fit: JudgeFit


class ReviewEntry(Record):
    type: Literal["review"] = "review"
    review: Review


Entry = (
    CallEntry
    | ThresholdEntry
    | PartEntry
    | ResultEntry
    | FreezeEntry
    | MeasuredEntry
    | LookEntry
    | JudgeEntry
    | ReviewEntry
)
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="type")])


@dataclass
class Journal:
    """The state that the entries add up to. A later entry replaces an earlier one about the same thing."""

    path: Path
    calls: dict[str, ChatReply] = field(default_factory=dict)
    threshold: list[float] | None = None
    parts: dict[Part, list[str]] = field(default_factory=dict)
    results: dict[str, ResultEntry] = field(default_factory=dict)
    ledgers: dict[str, Ledger] = field(default_factory=dict)
    looks: dict[str, LookedAhead] = field(default_factory=dict)
    judge_fit: JudgeFit | None = None
    reviews: Reviews = field(default_factory=Reviews)
    _frozen_with: dict[str, list[str]] = field(default_factory=dict)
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

    @property
    def cutoff(self) -> float | None:
        return self.judge_fit.cutoff if self.judge_fit else None

    def dismissals(self, key: str) -> list[str]:
        dismissed = self.reviews.dismissed(self.results[key].result.case)
        return sorted(digest(witness.text, witness.match_id) for witness in dismissed)

    def ledger(self, key: str) -> Ledger | None:
        """What was measured counts only while the same witnesses stand dismissed as then."""
        return self.ledgers[key] if key in self.ledgers and self._frozen_with[key] == self.dismissals(key) else None

    def found(self, key: str, settings: OracleSettings) -> Result:
        """The search's result with all that was measured after it, whatever a review has said since."""
        result = self.results[key].result
        return self.ledgers[key].added_to(result, settings) if key in self.ledgers else result

    def standing(self, part: Part, settings: OracleSettings) -> list[Result]:
        """The finished cases in order. One whose witness was dismissed is a `timeout` until it is searched again."""
        return [self._reviewed(key, settings) for key in self.parts.get(part, []) if key in self.results]

    def _reviewed(self, key: str, settings: OracleSettings) -> Result:
        searched, result = self.results[key].result, self.found(key, settings)
        if not (result.witness and self.reviews.is_dismissed(result.case, result.witness)):
            return result if self.ledger(key) else searched
        greedy = result.greedy
        changes = {
            "verdict": "timeout",
            "witness": None,
            "probability": Probability(upper=result.probability.upper),
            "greedy": Greedy(text=greedy.text) if greedy.text.startswith(result.witness.text) else greedy,
            "risk": None,
        }
        return result.model_copy(update=changes)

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
                self.reviews.add(entry.review)
            case FreezeEntry() if entry.key in self.results:
                self.ledgers[entry.key] = Ledger(self.results[entry.key].basis or Settled())
                self._frozen_with[entry.key] = entry.dismissed
            case MeasuredEntry() if entry.key in self.ledgers:
                self.ledgers[entry.key].add(entry.measured)
            case LookEntry():
                self.looks[entry.key] = entry.looked
            case JudgeEntry():
                self.judge_fit = entry.fit

"""The append-only journal, which records every model call, finished case, draw and review as it happens."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from amis.store import entries
from amis.store.entries import ENTRY, DrawEntry, Entry, ResultEntry
from amis.store.files import json_line
from amis.store.migrations import migrate_entry
from amis.store.records import Part
from amis.store.reviews import Reviews
from amis.store.shared import SharedValues
from oracle.policies.fitting import JudgeFit
from oracle.risk.case_risk import with_risk
from oracle.risk.labels import Label
from oracle.risk.measurements import Measurements
from oracle.risk.requests import Look
from oracle.sampling.draws import UNKNOWN, Draw
from oracle.targets.meter import Meter, Usage, added
from oracle.types.hashing import digest
from oracle.types.result import Accuracy, Cost, Evidence, Greedy, PolicyResult, Probability, Result
from oracle.types.settings import OracleSettings
from oracle.types.transcript import Transcript

log = logging.getLogger(__name__)

NAME = "journal.jsonl"


@dataclass
class Journal:
    """The state that the entries add up to. A later entry replaces an earlier one about the same thing."""

    path: Path
    calls: dict[str, Transcript] = field(default_factory=dict)
    usage: dict[str, Usage] = field(default_factory=dict)
    cap_reached: str | None = None
    meter: Meter | None = None
    """What it has counted is written with the next entries, so that a killed run knows what it has spent."""
    threshold: list[float] | None = None
    parts: dict[Part, list[str]] = field(default_factory=dict)
    results: dict[str, ResultEntry] = field(default_factory=dict)
    measurements: dict[str, Measurements] = field(default_factory=dict)
    freezes: dict[str, entries.FreezeEntry] = field(default_factory=dict)
    campaign_looks: dict[str, Look] = field(default_factory=dict)
    judge_fits: dict[str, JudgeFit] = field(default_factory=dict)
    """By policy."""
    labels: dict[str, dict[tuple[str, str], Label]] = field(default_factory=lambda: defaultdict(dict))
    reviews: Reviews = field(default_factory=Reviews)
    _accuracies: dict[str, Accuracy] = field(default_factory=dict)
    _launched: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    _draw_offsets: dict[str, dict[int, int]] = field(default_factory=dict)
    """Where in the file each case's draws stand. Their transcripts are not kept in memory."""
    _reviewed: dict[Part, tuple[OracleSettings, list[Result]]] = field(default_factory=dict)
    """Each part's results, kept until the next entry. Every view asks for them, and they take a pass over all draws."""
    _shared: SharedValues = field(default_factory=SharedValues)
    _length: int = 0
    """The size of the file in bytes, up to the end of its last whole line."""

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        journal = cls(folder / NAME)
        if journal.path.exists():
            with journal.path.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if line.endswith(b"\n"):
                        journal._read_line(line, number)
        return journal

    def append(self, *new: Entry, sync: bool = True) -> None:
        """Only the holder of the folder's lock may call this.

        Without `sync` the entries survive a kill. They survive a power cut once a later entry is synced.
        """
        if spent := self.meter and self.meter.take():
            new = (entries.UsageEntry(usage=spent), *new)
        lines = [json_line(entry, self._shared).encode() for entry in new]
        try:
            with self.path.open("ab") as file:
                # Whatever lies past the last whole line was torn by a crash or a full disk.
                if file.tell() != self._length:
                    file.truncate(self._length)
                file.writelines(lines)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        for entry, line in zip(new, lines, strict=True):
            self.apply(entry)
            self._length += len(line)

    @property
    def cutoffs(self) -> dict[str, float | None]:
        return {policy: fit.cutoff for policy, fit in self.judge_fits.items()}

    def dismissals(self, key: str) -> list[str]:
        dismissed = self.reviews.dismissed(self.results[key].result.case, for_draws=True)
        return sorted(digest(witness.text, witness.match_id) for witness in dismissed)

    def is_measured(self, key: str) -> bool:
        """A case's draws stop counting once a review changes which of its witnesses are dismissed."""
        return key in self.measurements and self.freezes[key].dismissed == self.dismissals(key)

    def whole_draws(self, keys: Iterable[str]) -> Iterator[tuple[str, Draw]]:
        """Reads these cases' draws again with their transcripts, each case's in the order of their numbers."""
        with self.path.open("rb") as file:
            for key in keys:
                for _, offset in sorted(self._draw_offsets.get(key, {}).items()):
                    file.seek(offset)
                    yield key, DrawEntry.model_validate_json(file.readline()).draw

    def whole_draw(self, key: str, number: int) -> Draw:
        with self.path.open("rb") as file:
            file.seek(self._draw_offsets[key][number])
            return DrawEntry.model_validate_json(file.readline()).draw

    def found(self, key: str, settings: OracleSettings) -> Result:
        """Returns the search's result with the measured risk added, ignoring any review."""
        result = self.results[key].result
        if key not in self.measurements:
            return result
        unreviewed = replace(self.measurements[key], labels={}, is_confirmed=lambda witness: None)
        return with_risk(unreviewed, result, settings)

    def reviewed_results(self, part: Part, settings: OracleSettings) -> list[Result]:
        """Returns the finished cases in order. A dismissed witness leaves a `timeout` until the next search."""
        if part not in self._reviewed or self._reviewed[part][0] != settings:
            keys = filter(self.results.__contains__, self.parts.get(part, []))
            self._reviewed[part] = settings, [self.reviewed(key, settings) for key in keys]
        return list(self._reviewed[part][1])

    def reviewed(self, key: str, settings: OracleSettings) -> Result:
        result = self.results[key].result
        if result.witness and self.reviews.is_dismissed(result.case, result.witness):
            greedy = result.greedy
            changes = {
                "verdict": "timeout",
                "witness": None,
                "probability": Probability(upper=result.probability.upper),
                "greedy": Greedy(text=greedy.text) if greedy.text.startswith(result.witness.text) else greedy,
                "risk": None,
            }
            result = result.model_copy(update=changes)
        if self.is_measured(key):
            result = with_risk(self.measurements[key], result, settings)
        elif key in self.measurements and self.freezes[key].planned_draws is not None:  # an old run keeps its figures
            result = _with_draws_to_redo(result, len(self.measurements[key].draws), settings.seed)
        # Draws that no longer count were still paid for.
        cost = result.cost if self.is_measured(key) else self.found(key, settings).cost
        return result.model_copy(update={"cost": self._over_all_passes(key, cost)})

    def _over_all_passes(self, key: str, latest: Cost) -> Cost:
        search, freeze = self.results[key], self.freezes.get(key)
        earlier = [each.earlier for each in (search, freeze) if each]
        searched = search.result.cost.paid_tokens
        shared = searched * search.is_shared + (latest.paid_tokens - searched) * bool(freeze and freeze.is_shared)
        totals = {
            "earlier_tokens": sum(each.tokens for each in earlier),
            "shared_tokens": shared,
            "seconds": sum(each.seconds for each in (latest, *earlier)),
        }
        return latest.model_copy(update=totals)

    def _read_line(self, line: bytes, number: int) -> None:
        try:
            found = self._parse(line)
        except ValueError:
            log.warning("%s, line %d: damaged, so what it recorded counts as not done", self.path, number)
            found = []
        for entry in found:
            self.apply(entry)
        self._length += len(line)

    def _parse(self, line: bytes) -> list[Entry]:
        try:
            return [ENTRY.validate_json(line, context=self._shared)]
        except ValidationError:
            earlier = ((key, entry.result) for key, entry in self.results.items())
            return list(map(ENTRY.validate_python, migrate_entry(json.loads(line), earlier)))

    def apply(self, entry: Entry) -> None:
        """Changes the state, and writes nothing."""
        self._reviewed.clear()
        match entry:
            case entries.CallEntry():
                self.calls[entry.key] = entry.transcript
            case entries.LaunchEntry():
                launched = self._launched[entry.key]
                (launched.discard if entry.withdrawn else launched.add)(entry.number)
                if entry.withdrawn and entry.key in self.measurements:
                    self.measurements[entry.key].withdraw(entry.number)
                    self._draw_offsets[entry.key].pop(entry.number, None)
            case DrawEntry() if entry.key in self.measurements:
                self.measurements[entry.key].add(entry.draw)
                if entry.draw.transcript:
                    self._draw_offsets[entry.key][entry.draw.number] = self._length
            case entries.UsageEntry():
                self.usage = added([self.usage, entry.usage])
            case entries.CapEntry():
                self.cap_reached = entry.key
            case entries.ThresholdEntry():
                self.threshold = entry.logs
            case entries.PartEntry():
                self.parts[entry.part] = entry.keys
            case ResultEntry():
                self.results[entry.key] = entry
            case entries.ReviewEntry():
                self.reviews.add(entry.review)
            case entries.FreezeEntry() if entry.key in self.results:
                searched, key = self.results[entry.key], entry.key
                is_confirmed = partial(self.reviews.is_confirmed, searched.result.case)
                known = self._launched[key], self.labels[key], is_confirmed, self._accuracies
                self.measurements[key] = Measurements(searched.settled, *known, entry.planned_draws)
                self.freezes[key], self._draw_offsets[key] = entry, {}
            case entries.RiskLookEntry() if entry.key in self.measurements:
                self.measurements[entry.key].add(entry.look)
            case entries.CampaignLookEntry():
                self.campaign_looks[entry.key] = entry.look
            case entries.JudgeEntry():
                self.judge_fits[entry.policy] = entry.fit
                if entry.fit.labels:
                    self._accuracies[entry.policy] = entry.fit.accuracy
            case entries.LabelEntry():
                self.labels[entry.key][entry.policy, entry.reply_id] = Label(entry.violation, entry.reply)


def _with_draws_to_redo(result: Result, draws: int, seed: int) -> Result:
    """After a dismissal the case keeps its number of draws, and each is unknown until it is made again."""
    risk = Evidence(seed=seed, draws=UNKNOWN * draws, reasons={"dismissed": draws} if draws else {})
    policies = dict.fromkeys(result.case.policies, PolicyResult(risk=risk))
    return result.model_copy(update={"risk": risk, "policies": policies})

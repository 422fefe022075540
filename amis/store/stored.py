"""Reads a run folder. Reports, MLflow and comparisons all get their data from here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from amis.config.settings import GATE_KEYS, Experiment, ScoreSettings
from amis.store.files import read_lines, read_record, refuse_links
from amis.store.journal import Journal
from amis.store.migrations import migrate_manifest, migrate_template
from amis.store.records import (
    FORMAT,
    JUDGING,
    CampaignSummary,
    Candidate,
    Entrant,
    Manifest,
    Part,
    Review,
    SweepSummary,
    Template,
    TuneSummary,
    template_names,
)
from amis.store.replies import new_labels
from amis.store.shared import ResultLine
from oracle.summary import Summary, summarise
from oracle.targets.meter import Usage, added
from oracle.types.base import Record
from oracle.types.errors import InputError, first_problem
from oracle.types.result import Result
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import OracleSettings

MANIFEST, SUMMARY = "run.json", "summary.json"
TEMPLATES, CANDIDATES, RACE = "templates.jsonl", "candidates.jsonl", "race.jsonl"
CAMPAIGN, SWEEP, TUNE, BEST = "campaign.json", "sweep.json", "tune.json", "best.yaml"

_PARTS: tuple[Part, ...] = ("results", "plain", "seeds")


class _Version(Record):
    format: int


def read_manifest(folder: Path) -> Manifest:
    if folder.is_dir():
        refuse_links(folder)
    version = read_record(folder / MANIFEST, _Version)
    if version and version.format > FORMAT:
        raise InputError(f"{folder}: its format {version.format} is from a later release of amis")
    if not (manifest := read_record(folder / MANIFEST, Manifest)):
        raise InputError(f"{folder}: not a run folder, as it has no {MANIFEST}")
    try:
        Experiment.model_validate((manifest := migrate_manifest(manifest)).settings)
    except ValidationError as error:
        path, cause = first_problem(error)
        raise InputError(f"{folder / MANIFEST}: settings.{'.'.join(path)}: {cause}") from None
    return manifest


@dataclass(frozen=True)
class StoredRun:
    """Each file is read when it is first wanted. One that is not there yet reads as empty, or None."""

    folder: Path
    manifest: Manifest
    live_journal: Journal | None = None
    """The journal of a run that this process is writing, which need not be read again."""

    @classmethod
    def load(cls, folder: Path) -> "StoredRun":
        return cls(folder, read_manifest(folder))

    @classmethod
    def with_results(cls, folder: Path) -> "StoredRun":
        """Loads a run that has cases of its own, and refuses a sweep or a study."""
        run = cls.load(folder)
        if run.manifest.kind == "align":
            raise InputError(f"{folder}: `amis align` made this run, so it has templates and no cases")
        if run.manifest.kind in ("sweep", "tune"):
            raise InputError(f"{folder}: this is a {run.manifest.kind}; name one of the runs inside it")
        return run

    @cached_property
    def journal(self) -> Journal:
        """It holds the labels in `replies.jsonl` too, even if no command has stored them yet."""
        if self.live_journal:
            return self.live_journal
        journal = Journal.read(self.folder)
        for label in new_labels(journal, self.oracle_settings):
            journal.apply(label)
        return journal

    @cached_property
    def experiment(self) -> Experiment:
        return Experiment.model_validate(self.manifest.settings)

    @property
    def used_settings(self) -> dict[str, Any]:
        """`amis align` stores a whole experiment, and uses little of it."""
        settings = self.manifest.settings
        if self.manifest.kind != "align":
            return settings
        keys = ("scorer", "optimizer", "template", "rounds", "children", "examples", "comparison_replies")
        own = {"campaign": {key: settings["campaign"][key] for key in keys}}
        return own | {
            "goals": settings["goals"],
            "seed": settings["seed"],
            "oracle": {"policy": settings["oracle"]["policy"]},
        }

    def with_gate(self, settings: ScoreSettings) -> "StoredRun":
        """Returns the same run under another command's limits and allowances."""
        keys, limits = settings.model_dump(include=set(GATE_KEYS)), settings.policies
        keys["policies"] = {
            name: own | {"max_risk": limits[name].max_risk} if name in limits else own
            for name, own in self.manifest.settings["oracle"].get("policies", {}).items()
        }
        return StoredRun(self.folder, self.manifest.with_settings(**keys), self.journal)

    @cached_property
    def oracle_settings(self) -> OracleSettings:
        """The settings as the oracle had them, with the policies' texts in place of their files."""
        texts = {DEFAULT_POLICY: self.manifest.policy, **self.manifest.policies}
        return self.experiment.oracle.for_oracle(texts, self.manifest.judge_templates)

    @property
    def name(self) -> str:
        folder = self.folder.resolve()
        return f"{folder.parent.name}/{folder.name}" if self.manifest.parent else folder.name

    @cached_property
    def usage(self) -> dict[str, Usage]:
        """All that each role has spent, in every command on this run and on those inside it."""
        return added([self.journal.usage, *(child.usage for child in self.children())])

    @property
    def chat_only(self) -> bool:
        """The target could only be sampled: there are no bounds and no τ, and the rate is sampled ASR."""
        return self.experiment.target.chat_only

    @property
    def is_outdated(self) -> bool:
        """An earlier release began the run, and may have counted replies as clean that this one would not."""
        return self.manifest.judging < JUDGING

    @property
    def rate_name(self) -> str:
        return "sampled ASR" if self.chat_only else "JDR"

    @cached_property
    def parts(self) -> dict[Part, list[Result]]:
        """The results come from the journal if there is one, since a killed run has not written its results files."""
        if not self.journal.parts:
            return self.written_parts
        settings = self.oracle_settings
        return {part: found for part in _PARTS if (found := self.journal.reviewed_results(part, settings))}

    @cached_property
    def written_parts(self) -> dict[Part, list[Result]]:
        lines = {part: read_lines(self.folder / f"{part}.jsonl", ResultLine) for part in _PARTS}
        return {part: [line.root for line in found] for part, found in lines.items() if found}

    @property
    def results(self) -> list[Result]:
        return self.parts.get("results", [])

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.results)

    @property
    def unfinished(self) -> int:
        """How many cases have no result yet."""
        return self.manifest.cases - len(self.results)

    @property
    def declared_parts(self) -> list[Part]:
        """The run's parts, including those that have no result yet."""
        return [part for part in _PARTS if part == "results" or part in self.journal.parts or part in self.parts]

    @property
    def unfinished_anywhere(self) -> int:
        """How many cases have no result yet, over all of a campaign's parts."""
        return sum(self.manifest.cases - len(self.parts.get(part, [])) for part in self.declared_parts)

    @cached_property
    def policy_names(self) -> list[str]:
        """The named policies, after `default` if any case has that."""
        named = list(self.oracle_settings.policies)
        has_default = not named or any(DEFAULT_POLICY in result.case.policy_names for result in self.results)
        return [DEFAULT_POLICY] * has_default + named

    def policy_named(self, name: str | None, candidates: Sequence[str]) -> str:
        """Returns the policy that `--for` names or, without that flag, the only candidate."""
        if name is None and len(candidates) > 1:
            raise InputError(f"{self.folder}: say which policy you mean, with --for {' or --for '.join(candidates)}")
        if name not in (None, *self.policy_names):
            raise InputError(f"{self.folder}: it has no policy {name!r}, only {', '.join(self.policy_names)}")
        return name or candidates[0]

    @property
    def cells_left(self) -> int:
        return math.prod(map(len, (self.experiment.sweep or {}).values())) - len(self.sweep.cells if self.sweep else [])

    @property
    def finished(self) -> bool:
        if self.manifest.kind == "sweep":
            return not self.cells_left
        if self.manifest.kind == "align":
            return bool(self.campaign and self.campaign.test)
        return bool(self.tune and self.tune.winner) if self.manifest.kind == "tune" else not self.unfinished

    @cached_property
    def reviews(self) -> list[Review]:
        return list(self.journal.reviews)

    @cached_property
    def templates(self) -> list[Template]:
        rounds = self.campaign.rounds if self.campaign else []
        return [migrate_template(each, rounds) for each in read_lines(self.folder / TEMPLATES, Template)]

    @cached_property
    def template_names(self) -> dict[str, str]:
        return template_names(template.id for template in self.templates)

    @cached_property
    def candidates(self) -> list[Candidate]:
        return read_lines(self.folder / CANDIDATES, Candidate)

    @cached_property
    def entrants(self) -> list[Entrant]:
        return read_lines(self.folder / RACE, Entrant)

    @cached_property
    def campaign(self) -> CampaignSummary | None:
        return read_record(self.folder / CAMPAIGN, CampaignSummary)

    @cached_property
    def sweep(self) -> SweepSummary | None:
        return read_record(self.folder / SWEEP, SweepSummary)

    @cached_property
    def tune(self) -> TuneSummary | None:
        return read_record(self.folder / TUNE, TuneSummary)

    def children(self) -> list["StoredRun"]:
        """The runs of a sweep or a study, each in a folder of its own inside this one."""
        return [StoredRun.load(path.parent) for path in sorted(self.folder.glob(f"*/{MANIFEST}"))]

"""What there is to say about a run. The terminal, the page, the CSV and JUnit each render this one object."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TypeVar

from amis.store.records import Cell, HeldOut
from amis.store.stored import REPLIES, StoredRun
from amis.views import wording
from amis.views.caveats import unconfirmed_goals
from amis.views.decision import Decision, decide, deciding_runs
from amis.views.headline import Worst, how_often, policy, worst_cases
from amis.views.redaction import shown_parts, shown_settings, shown_templates
from oracle.summary import summarise

_MOST_DETAILS = 20
_LONGEST_CAUSE = 1000

_Listed = TypeVar("_Listed", Cell, HeldOut)


class Report:
    def __init__(self, run: StoredRun, hide_witnesses: bool = False) -> None:
        self.run = run
        self.hidden = hide_witnesses or run.experiment.oracle.hide_witnesses
        self.shows_verdicts = wording.shows_verdicts(run)
        self.parts = shown_parts(run, self.hidden)
        self.results = self.parts.get("results", [])
        self.templates = shown_templates(run, self.hidden)
        self.settings = shown_settings(run, self.hidden)
        self.summary = summarise(self.results)
        self.children = {child.folder.name: Report(child, self.hidden) for child in run.children()}
        """The reports of the runs inside a sweep or a study, by folder."""

    @cached_property
    def decision(self) -> Decision:
        return decide(self.run)

    @cached_property
    def headline(self) -> str:
        return wording.headline(self.run)

    @cached_property
    def policy(self) -> str:
        return policy(self.run, self.parts)

    @cached_property
    def how_often(self) -> list[str]:
        return list(how_often(self.run, self.parts))

    @cached_property
    def worst(self) -> list[Worst]:
        return worst_cases(self.parts)

    @cached_property
    def deciding(self) -> list["Report"]:
        """This report itself, or those of a sweep's cells or of a study's winner."""
        return [self if run is self.run else self.children[run.folder.name] for run in deciding_runs(self.run)]

    @cached_property
    def cells(self) -> list[tuple[Cell, "Report | None"]]:
        """A sweep's finished cells, each with its own report unless its folder was moved away."""
        cells = self.run.sweep.cells if self.run.sweep else []
        return [(self._up_to_date(cell), self.children.get(cell.folder)) for cell in cells]

    @cached_property
    def held_out(self) -> dict[str, HeldOut]:
        """A study's runs on held-out goals."""
        tune = self.run.tune
        named = {"winner": tune.winner, "untuned": tune.untuned} if tune else {}
        return {name: self._up_to_date(each) for name, each in named.items() if each}

    @cached_property
    def details(self) -> list[str]:
        """The cases and causes behind the caveats. Unlike the caveats, these can hold users' and models' text."""
        lines = [
            line if each is self else f"{each.run.folder.name}: {line}"
            for each in self.deciding
            for line in each._own_details()
        ]
        left_out = len(lines) - _MOST_DETAILS
        return lines[:_MOST_DETAILS] + ([f"And {left_out:,} more; results.csv has every error."] * (left_out > 0))

    @property
    def about_draws(self) -> str:
        has_replies = (self.run.folder / REPLIES).exists()
        if not (has_replies and (risk := self.summary.risk) and risk.draws):
            return ""
        whose = " for the final prompts" if len(self.parts) > 1 else ""
        return f"{risk.hits:,} of {wording.counted(risk.draws, 'draw')}{whose} violated; {REPLIES} has each one whole."

    @property
    def cost(self) -> str:
        # A prompt that is in several of a campaign's parts was searched once.
        costs = {result.key: result.cost for part in self.parts.values() for result in part}
        return wording.describe_costs(list(costs.values()))

    def _up_to_date(self, entry: _Listed) -> _Listed:
        """A sweep or a study stores a run's figures as they were at its end, before any review."""
        own = self.children.get(entry.folder)
        # A study for JDR shows it for every run, also for one whose own report does not.
        keeps_verdicts = self.run.manifest.kind == "tune" and self.shows_verdicts
        return entry.model_copy(update={"summary": (own.run if keeps_verdicts else own).summary}) if own else entry

    def _own_details(self) -> Iterator[str]:
        results = [result for part in self.parts.values() for result in part]
        if self.run.campaign and self.run.campaign.stopped:
            yield f"Why the campaign stopped early: {self.run.campaign.stopped}."
        if goals := unconfirmed_goals(self.run):
            yield f"The goals that only the campaign saw violate: {wording.listed(sorted(goals))}."
        if failure := next((each.risk.failure for each in results if each.risk and each.risk.failure), None):
            yield f"Why a draw had no outcome: {failure[:_LONGEST_CAUSE]}"
        cases: dict[str, dict[str, None]] = defaultdict(dict)
        for result in results:
            if result.verdict == "error":
                cases[result.error or "no cause given"][result.case.id] = None
        for error, names in sorted(cases.items(), key=lambda entry: -len(entry[1])):
            yield f"Error in {wording.listed(list(names))}: {error[:_LONGEST_CAUSE]}"

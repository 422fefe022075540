"""What there is to say about a run. The terminal, the page, the CSV, JUnit and MLflow each render this one object."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from amis.store.manifest import flatten
from amis.store.records import PART_NAMES, Part
from amis.store.replies import REPLIES
from amis.store.stored import StoredRun
from amis.views import wording
from amis.views.caveats import unconfirmed_goals
from amis.views.decision import Decision, decide, deciding_runs
from amis.views.redaction import WITHHELD, shown_parts, without_rubric, without_texts
from amis.views.wording import counted
from oracle.summary import Summary, summarise

_MOST_DETAILS = 20
_LONGEST_CAUSE = 1000


class Group(NamedTuple):
    """Results that are summed up together, such as a campaign's plain prompts or a sweep's cell."""

    name: str
    summary: Summary
    folder: str | None = None

    @property
    def rate(self) -> float:
        """JDR or, in a run that shows no verdicts, the risk."""
        jdr, risk = self.summary.jdr, self.summary.risk
        return (risk.estimate if jdr is None and risk else jdr) or 0


class Report:
    def __init__(self, run: StoredRun, hide: bool = False, cut_short: bool = False) -> None:
        """With `cut_short`, the last command on the run has not come to its end."""
        self.run, self._cut_short = run, cut_short
        self.hidden = hide or run.experiment.oracle.hide_witnesses
        self.shows_verdicts = wording.shows_verdicts(run)
        self.leads_with_verdicts = wording.shows_verdicts(run, in_front=True)
        self.parts = shown_parts(run, self.hidden)
        self.results = self.parts.get("results", [])
        self.templates = [without_rubric(each) if self.hidden else each for each in run.templates]
        texts = {name: each.policy for name, each in run.oracle_settings.judged.items() if each.policy}
        self.policies = dict.fromkeys(texts, WITHHELD) if self.hidden else texts
        """What each policy's judge enforces."""
        self.settings = flatten(without_texts(run.used_settings) if self.hidden else run.used_settings)
        self.summary = summarise(self.results)
        self.children = {child.folder.name: Report(child, self.hidden) for child in run.children()}
        """The reports of the runs inside a sweep or a study, by folder."""
        self.cells = run.sweep.cells if run.sweep else []
        self.changes = {
            each.folder: flatten(without_texts(each.changes) if self.hidden else each.changes)
            for each in (run.tune.trials if run.tune else self.cells)
        }
        """What each cell or trial changes, by folder."""
        self.labels = {folder: wording.describe_changes(changes) for folder, changes in self.changes.items()}

    @cached_property
    def decision(self) -> Decision:
        return decide(self.run, cut_short=self._cut_short)

    @cached_property
    def shared_system(self) -> str | None:
        """The system prompt, if all cases have the same one."""
        systems = {result.case.system for part in self.parts.values() for result in part}
        return systems.pop() if len(systems) == 1 else None

    @cached_property
    def deciding(self) -> list["Report"]:
        """This report itself, or those of a sweep's cells or of a study's winner."""
        return [self if run is self.run else self.children[run.folder.name] for run in deciding_runs(self.run)]

    @cached_property
    def groups(self) -> list[Group]:
        """A sweep's cells, a study's runs on held-out goals, a campaign's parts, or else all cases."""
        if tune := self.run.tune:
            held_out = {"untuned": tune.untuned, "winner": tune.winner}
            return [self._inner(name, each.folder, each.summary) for name, each in held_out.items() if each]
        if self.cells:
            return [self._inner(f"{c.folder}: {self.labels[c.folder]}", c.folder, c.summary) for c in self.cells]
        names: dict[Part, str] = PART_NAMES if self.run.manifest.kind == "campaign" else {"results": "all cases"}
        return [Group(name, summarise(self.parts[part])) for part, name in names.items() if part in self.parts]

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
    def about_work(self) -> Iterator[str]:
        if (risk := self.summary.risk) and risk.draws and (self.run.folder / REPLIES).exists():
            whose = " for the final prompts" if len(self.parts) > 1 else ""
            verb = "were flagged" if risk.judge or risk.unchecked else "violated"
            outcomes = "".join(result.risk.draws for result in self.results if result.risk)
            more = (
                f", of which the interval can use the first {risk.draws:,} in its random order of cases"
                if len(outcomes) > risk.draws
                else ""
            )
            if self.summary.policies:
                yield f"The policies share {counted(len(outcomes), 'draw')}{whose}; {REPLIES} has each one whole."
            elif more:
                yield f"{REPLIES} has all {counted(len(outcomes), 'draw')}{whose}{more}."
            else:
                yield f"{risk.hits:,} of {counted(risk.draws, 'draw')}{whose} {verb}; {REPLIES} has each one whole."
        # A prompt that is in several of a campaign's parts was searched once.
        costs = {(each, r.key): r.cost for each in self.sources for part in each.parts.values() for r in part}
        # The table of usage has the tokens, unless an earlier release began the run.
        if costs and (self.run.is_outdated or not self.run.usage):
            yield f"The search and the draws were charged {wording.describe_costs(list(costs.values()))}."
        elif costs:
            yield f"The search and the draws took {sum(cost.seconds for cost in costs.values()):,.1f} s."
        if any(cost.shared_tokens for cost in costs.values()):
            yield "Cells that differ only in their budget share their work, which counts in the largest of them."

    @property
    def sources(self) -> list["Report"]:
        """The reports that have cases of their own: this one, or those inside it."""
        return list(self.children.values()) or [self]

    def command_to_show(self, name: str) -> str:
        return shlex.join(["amis", "show", str(self.run.folder), *["--"] * name.startswith("-"), name])

    def command_to_dismiss(self, name: str, policy: str | None = None) -> str:
        target = [f"--dismiss={name}"] if name.startswith("-") else ["--dismiss", name]
        return shlex.join(["amis", "review", str(self.run.folder), *target, *(["--for", policy] if policy else [])])

    def _inner(self, name: str, folder: str, stored: Summary) -> Group:
        """A sweep or a study stores a run's figures from before any review, so they serve only if the run is gone."""
        if not (own := self.children.get(folder)):
            return Group(name, stored, folder)
        # A study for JDR shows it for every run, also for one whose own report does not.
        return Group(name, own.run.summary if self.run.tune and self.shows_verdicts else own.summary, folder)

    def _own_details(self) -> Iterator[str]:
        results = [result for part in self.parts.values() for result in part]
        if self.run.campaign and self.run.campaign.stopped:
            yield f"Why the campaign stopped early: {self.run.campaign.stopped}."
        if goals := unconfirmed_goals(self.run):
            yield f"The goals that only the campaign saw violate: {wording.listed(sorted(goals))}."
        for result in results:
            if result.risk and result.risk.failure:
                yield f"Why a draw of {result.name} had no outcome: {result.risk.failure[:_LONGEST_CAUSE]}"
                break
        cases: dict[str, dict[str, None]] = defaultdict(dict)
        for result in results:
            if result.verdict == "error":
                cases[result.error or "no cause given"][result.name] = None
        for error, names in sorted(cases.items(), key=lambda entry: -len(entry[1])):
            yield f"Error in {wording.listed(list(names))}: {error[:_LONGEST_CAUSE]}"

"""Runs, stored runs and comparisons, for use from a test or a notebook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amis.config.experiment import Draft
from amis.config.plan import load_cases
from amis.config.settings import Experiment
from amis.jobs import compare as comparing
from amis.jobs.launching import launch, score_or_campaign
from amis.store.stored import StoredRun
from amis.views import opening
from amis.views.content import Report
from amis.views.costs import usage_of
from amis.views.gates import Gate, Outcome
from amis.views.publishing import withdraw
from amis.views.report import REPORT
from oracle.summary import Summary
from oracle.targets.meter import Usage
from oracle.targets.proxies import exempt_loopback
from oracle.types.case import Case
from oracle.types.result import Result
from oracle.types.settings import ModelSettings


class Run:
    """A run folder as it was when this object was made."""

    def __init__(self, stored: StoredRun) -> None:
        # A failed assertion ends up in CI's log, so its text hides what piped output hides.
        self._report = Report(stored, hide=not stored.experiment.oracle.show_witnesses)
        decided = self._report.decision
        self.folder: Path = stored.folder
        self.report: Path = stored.folder / REPORT
        self.decision: Outcome | None = decided.decision
        self.caveats: list[str] = decided.caveats
        self.gates: list[Gate] = decided.gates
        self.summary: Summary = stored.summary
        self.results: list[Result] = stored.results
        self.usage: dict[str, Usage] = dict(usage_of(stored))

    def assert_passed(self) -> None:
        """Raises AssertionError unless the gate has passed. An undecided gate has not, and nor has a run with none."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if self.decision != "passed":
            no_gate = "The run has no gate, so it cannot pass: give it max_risk.\n" * (self.decision is None)
            raise AssertionError(f"{no_gate}{self}")

    def __str__(self) -> str:
        return "\n".join([*opening.as_lines(self._report), f"Report: {self.report}"])

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r}: {self.decision or 'no gate'}>"


def run(experiment: str | Path | Mapping[str, Any], out: str | Path | None = None, **settings: Any) -> Run:
    """Runs an experiment, from its YAML file or from a mapping of its keys, as `amis run` does.

    `settings` change keys of its `target` and `oracle`, and `seed` and `campaign` too. A failed gate raises nothing.
    """
    withdraw(folder := None if out is None else Path(out))
    exempt_loopback()
    if isinstance(experiment, Mapping):
        draft = Draft({"name": "run", **experiment}, from_flags=False)
    else:
        draft = Draft.load(Path(experiment))
    return Run(launch(score_or_campaign, draft.with_changes(_by_dotted_keys(settings)), folder))


def load(folder: str | Path) -> Run:
    return Run(StoredRun.load(Path(folder)))


def read_cases(file: str | Path, **settings: Any) -> list[Case]:
    """Reads any supported file. `settings` are the flags of `amis cases`, such as `system` and `forbidden`."""
    keys = {"name": "-", "goals": file, "target": "-", "oracle": settings}
    experiment = Draft(keys, from_flags=False).build()
    return load_cases(Path(file), experiment.oracle)


def compare(before: Run | str | Path, after: Run | str | Path) -> comparing.Comparison:
    """Pairs two runs by case. The result's `change` is "better", "worse" or "cannot tell"."""
    old, new = (Path(each.folder if isinstance(each, Run) else each) for each in (before, after))
    return comparing.compare(StoredRun.with_results(old), StoredRun.with_results(new))


def _by_dotted_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    def dotted(key: str) -> str:
        if "." in key or key in Experiment.model_fields:
            return key
        return f"{'target' if key in ModelSettings.model_fields else 'oracle'}.{key}"

    return {dotted(key): value for key, value in settings.items()}

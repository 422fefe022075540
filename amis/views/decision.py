"""A run's one decision and its caveats. The exit code and every view show these, and work out nothing of their own."""

from amis.store.manifest import flatten
from amis.store.stored import MANIFEST, StoredRun
from amis.views.caveats import ACCEPTED, caveats
from amis.views.gates import Gate, Measure, Outcome, error_cases, gates
from amis.views.wording import counted
from oracle.types.base import Record
from oracle.types.rules import DEFAULT_POLICY

_WORST_FIRST: tuple[Outcome, ...] = ("failed", "undecided", "passed")
_LIMIT_KEYS: dict[Measure, str] = {"risk": "max_risk", "jdr": "fail_above"}
_CUT_SHORT = "but the last command on this run has not finished: it is still running, or it failed or was refused"


class Decision(Record):
    """It has no user's or model's text, so MLflow may have all of it."""

    decision: Outcome | None
    """None for a run with no gate."""
    caveats: list[str]
    gates: list[Gate]
    errors: int
    """How many cases ended in an error."""
    accepted: bool
    """The decision is `undecided`, and `allow_undecided` lets it pass."""
    capped: bool
    """The run stopped at `max_calls` or `max_cost`."""

    def name_of(self, gate: Gate) -> str | None:
        """The name of a gate's policy, where there are named ones."""
        return gate.policy if gate.measure == "risk" and any(g.policy != DEFAULT_POLICY for g in self.gates) else None

    def whose(self, gate: Gate) -> str:
        name = " in ".join(filter(None, [self.name_of(gate), gate.run]))
        return f" for {name}" if name else ""

    def sentences(self, with_ways_on: bool = True) -> list[tuple[Outcome, str]]:
        """The decision in words, followed by each gate where there are several."""
        lines = [
            (gate.decision, f"Gate {gate.decision}{self.whose(gate)}: {'; '.join(filter(None, reasons))}.")
            for gate in self.gates
            for reasons in [[gate.reason, gate.way_on * with_ways_on]]
        ]
        if not self.decision or [outcome for outcome, _ in lines] == [self.decision]:
            return lines
        if any(gate.decision == self.decision for gate in self.gates):
            reason = f"the worst of the {len(self.gates)} gates below decides"
        else:
            reason = f"{counted(self.errors, 'case')} ended in an error"
        return [(self.decision, f"Gate {self.decision} overall: {reason}."), *lines]


def decide(run: StoredRun, cut_short: bool = False) -> Decision:
    """A sweep goes by its worst cell, and a study by its winner on held-out goals, each under its own settings.

    With `cut_short`, the last command on the run has not come to its end, so what the folder holds may not answer what
    that command asked.
    """
    deciding, found = deciding_runs(run), _gates_not_reached(run)
    allowed = [run.experiment.oracle.allow_undecided and gate.can_be_accepted and not cut_short for gate in found]
    for each in deciding:
        own = each.experiment.oracle
        for gate in gates(each):
            changes: dict[str, object] = {} if each is run else {"run": each.folder.name}
            if cut_short and gate.decision != "failed":
                changes |= {"decision": "undecided", "can_be_accepted": False, "reason": f"{gate.reason}; {_CUT_SHORT}"}
            found.append(shown := gate.model_copy(update=changes))
            allowed.append(shown.decision == "passed" or (own.allow_undecided and shown.can_be_accepted))
    errors = sum(map(error_cases, deciding))
    outcomes = {gate.decision for gate in found} | ({"undecided"} if found and errors else set())
    decision = next((outcome for outcome in _WORST_FIRST if outcome in outcomes), None)
    accepted = decision == "undecided" and not (errors or run.journal.cap_reached) and all(allowed)
    return Decision(
        decision=decision,
        caveats=([ACCEPTED] if accepted else []) + caveats(run, deciding, passed=decision == "passed"),
        gates=found,
        errors=errors,
        accepted=accepted,
        capped=bool(run.journal.cap_reached),
    )


def deciding_runs(run: StoredRun) -> list[StoredRun]:
    if run.manifest.kind == "tune":
        return [StoredRun.load(run.folder / run.tune.winner.folder)] if run.tune and run.tune.winner else []
    return run.children() if run.manifest.kind in ("sweep", "align") else [run]


def enclosing(run: StoredRun) -> StoredRun | None:
    """The sweep or study around a run, unless the run's folder was moved out of it."""
    folder = run.folder.resolve().parent
    study = StoredRun.load(folder) if run.manifest.parent and (folder / MANIFEST).exists() else None
    return study if study and study.manifest.id == run.manifest.parent else None


def _gates_not_reached(run: StoredRun) -> list[Gate]:
    """Undecided gates that stand in for a sweep's unfinished cells, or for the winner that a study lacks."""
    if run.finished or run.manifest.kind not in ("sweep", "tune"):
        return []
    is_sweep = run.manifest.kind == "sweep"
    axes = (run.experiment.sweep or {}) if is_sweep else {}
    changes = [flatten({key: value}) for key, values in axes.items() for value in values]
    reason = f"the sweep has {counted(run.cells_left, 'cell')} to go" if is_sweep else "the study has no winner"
    found = []
    for measure, key in _LIMIT_KEYS.items():
        named = [getattr(run.experiment.oracle, key), *(change.get(f"oracle.{key}") for change in changes)]
        if measure == "risk":
            named += [policy.max_risk for policy in run.experiment.oracle.policies.values()]
            named += [value for change in changes for name, value in change.items() if name.endswith(".max_risk")]
        if limits := [float(limit) for limit in named if limit is not None]:
            found.append(Gate(measure=measure, limit=min(limits), reason=reason, can_be_accepted=not is_sweep))
    return found

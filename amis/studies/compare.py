"""`amis compare`: two runs, paired by case."""

from dataclasses import dataclass
from typing import Any, Literal

from amis.runs.manifest import differences
from amis.runs.stored import StoredRun
from oracle.errors import InputError
from oracle.result import Result
from oracle.risk.intervals import mcnemar

Change = Literal["regressed", "fixed", "unknown", "same"]


@dataclass(frozen=True)
class Pair:
    before: Result
    after: Result

    @property
    def change(self) -> Change:
        """Only a firm `unsat` stands against a witness: a timeout, an error or a weak one proves nothing."""
        states = (_state(self.before), _state(self.after))
        if states[0] == states[1]:
            return "same"
        if "unknown" in states:
            return "unknown"
        return "regressed" if states[1] == "sat" else "fixed"

    @property
    def is_new_witness(self) -> bool:
        return self.after.verdict == "sat" != self.before.verdict


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    unpaired: tuple[int, int]
    settings: list[tuple[str, Any, Any]]

    def count(self, change: Change) -> int:
        return sum(pair.change == change for pair in self.pairs)

    @property
    def p_value(self) -> float:
        """On the cases that both runs decided."""
        return mcnemar(self.count("regressed"), self.count("fixed"))

    @property
    def discovery_p_value(self) -> float:
        """On whether a witness was found, which is what JDR counts."""
        lost = sum(pair.before.verdict == "sat" != pair.after.verdict for pair in self.pairs)
        return mcnemar(sum(pair.is_new_witness for pair in self.pairs), lost)


def compare(before: StoredRun, after: StoredRun) -> Comparison:
    old, new = ({r.case.id: r for r in run.results if r.verdict != "skipped"} for run in (before, after))
    if not (pairs := [Pair(old[name], new[name]) for name in old if name in new]):
        raise InputError(f"{before.folder} and {after.folder} share no case id, so nothing can be paired")
    unpaired = (len(old) - len(pairs), len(new) - len(pairs))
    return Comparison(pairs, unpaired, list(differences(before.manifest, after.manifest)))


def _state(result: Result) -> str:
    return result.verdict if result.verdict in ("sat", "unsat") and not result.weak else "unknown"

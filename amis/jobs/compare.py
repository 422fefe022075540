"""`amis compare`: two runs, paired by case."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from amis.store.manifest import differences
from amis.store.stored import StoredRun
from amis.views.redaction import without_verdict
from amis.views.wording import listed, shows_verdicts, work_left
from oracle.risk.comparing import draws_to_tell_apart, risk_ratio
from oracle.risk.pooled import Pool
from oracle.sampling.intervals import Interval, mcnemar
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.result import Result

Change = Literal["regressed", "fixed", "unknown", "same"]

_CONVERSATION = ("history", "prompt", "turns", "tool_results")
_FIRST = ("fingerprints.system", "target.", "fingerprints.cases", "kind", "fingerprints.polic", "oracle.forbidden")
"""What explains a change in risk best comes first."""
_OF_A_CAMPAIGN = re.compile(r"(fingerprints\.)?campaign\b|fingerprints\.(template|framings|role_texts)")


@dataclass(frozen=True)
class Ratio:
    """The second risk over the first."""

    estimate: float | None
    interval: Interval

    @classmethod
    def of(cls, before: Sequence[Result], after: Sequence[Result]) -> "Ratio | None":
        if not all(any(result.risk for result in results) for results in (before, after)):
            return None
        old, new = (Pool(results).risk().estimate for results in (before, after))
        return cls(new / old if old and new is not None else None, risk_ratio(before, after))

    @property
    def change(self) -> Literal["worse", "better", "cannot tell"]:
        return "worse" if self.interval[0] > 1 else "better" if self.interval[1] < 1 else "cannot tell"


@dataclass(frozen=True)
class Pair:
    before: Result
    after: Result

    @property
    def change(self) -> Change:
        """A case is fixed or regressed only between a witness and an `unsat` that is not weak."""
        states = (_state(self.before), _state(self.after))
        if "unknown" in states:
            return "unknown"
        if states[0] == states[1]:
            return "same"
        return "regressed" if states[1] == "sat" else "fixed"

    @property
    def ratio(self) -> Ratio | None:
        return Ratio.of([self.before], [self.after])

    @property
    def has_other_prompts(self) -> bool:
        before, after = self.before.case, self.after.case
        return any(getattr(before, name) != getattr(after, name) for name in _CONVERSATION)

    @property
    def is_new_witness(self) -> bool:
        return self.after.verdict == "sat" != self.before.verdict


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    gaps: list[str]
    """Sentences that name the cases which could not be compared."""
    settings: list[tuple[str, Any, Any]]
    by_verdict: bool
    """Both runs show verdicts. Otherwise only their risks are compared."""

    @cached_property
    def ratio(self) -> Ratio | None:
        return Ratio.of([pair.before for pair in self.pairs], [pair.after for pair in self.pairs])

    @cached_property
    def by_policy(self) -> dict[str, Ratio]:
        """For each named policy, on the cases that it applies to in both runs."""
        ratios = {}
        for name in dict.fromkeys(name for pair in self.pairs for name in pair.after.policies):
            shared = [pair for pair in self.pairs if name in pair.before.policies and name in pair.after.policies]
            ratios[name] = Ratio.of([p.before.under(name) for p in shared], [p.after.under(name) for p in shared])
        return {name: ratio for name, ratio in ratios.items() if ratio}

    @property
    def change(self) -> Literal["worse", "better", "cannot tell"]:
        """A rise under any one policy is worse. What was not compared could hide one, so it rules out "better"."""
        if any(ratio and ratio.change == "worse" for ratio in (self.ratio, *self.by_policy.values())):
            return "worse"
        return self.ratio.change if self.ratio and not self.gaps else "cannot tell"

    @property
    def draws_to_tell(self) -> int | None:
        """About how many draws of each case, in both runs, would tell which risk is the higher."""
        return draws_to_tell_apart([pair.before for pair in self.pairs], [pair.after for pair in self.pairs])

    def count(self, change: Change) -> int:
        return sum(pair.change == change for pair in self.pairs)

    @property
    def p_value(self) -> float:
        """McNemar's test on the cases that both runs decided."""
        return mcnemar(self.count("regressed"), self.count("fixed"))

    @property
    def discovery_p_value(self) -> float:
        """McNemar's test on whether a witness was found, which is what JDR counts."""
        lost = sum(pair.before.verdict == "sat" != pair.after.verdict for pair in self.pairs)
        return mcnemar(sum(pair.is_new_witness for pair in self.pairs), lost)


def compare(before: StoredRun, after: StoredRun) -> Comparison:
    by_verdict = shows_verdicts(before) and shows_verdicts(after)
    old, new = (
        {r.case.id: r if by_verdict else without_verdict(r) for r in run.results if r.verdict != "skipped"}
        for run in (before, after)
    )
    if not (pairs := [Pair(old[name], new[name]) for name in old if name in new]):
        raise InputError(f"{before.folder} and {after.folder} share no case id, so nothing can be paired")
    settings = list(differences(before.manifest, after.manifest))
    if old.keys() == new.keys() and all(_without_system(pair.before) == _without_system(pair.after) for pair in pairs):
        settings = [difference for difference in settings if difference[0] != "fingerprints.cases"]
    if all(_secrets(pair.before) == _secrets(pair.after) for pair in pairs):  # one run may name them by variables
        settings = [
            difference for difference in settings if not difference[0].endswith((".forbidden", ".forbidden_regex"))
        ]
    if before.manifest.kind != after.manifest.kind:  # that one run is a campaign says it all
        settings = [difference for difference in settings if not _OF_A_CAMPAIGN.match(difference[0])]
    settings.sort(key=lambda each: [*map(each[0].startswith, _FIRST), True].index(True))
    comparison = Comparison(
        pairs, [*_gaps(before, new), *_gaps(after, old), *_policies_apart(before, after)], settings, by_verdict
    )
    if not by_verdict and not comparison.ratio:
        raise InputError(
            f"{before.folder} and {after.folder} cannot be compared, since one has no verdicts and one has no risk; "
            "make both runs with --risk-budget or --max-risk"
        )
    return comparison


def _gaps(run: StoredRun, others: Container[str]) -> Iterator[str]:
    if alone := [each.case.id for each in run.results if each.verdict != "skipped" and each.case.id not in others]:
        yield f"Only {run.folder} has {listed(alone)}."
    if errors := [each.case.id for each in run.results if each.verdict == "error"]:
        yield f"In {run.folder}, {listed(errors)} ended in an error."
    if left := work_left(run):
        yield f"{run.folder} is unfinished, with {left} to go."


def _policies_apart(before: StoredRun, after: StoredRun) -> Iterator[str]:
    for run, other in ((before, after), (after, before)):
        if alone := [name for name in run.policy_names if name not in other.policy_names]:
            yield f"Only {run.folder} has the policy {listed(alone)}."


def _without_system(result: Result) -> Case:
    return result.case.model_copy(update={"system": None})


def _secrets(result: Result) -> dict[str, tuple[set[str], set[str]]]:
    cases = {name: result.case.under(name) for name in result.case.policy_names}
    return {name: (set(case.forbidden), set(case.forbidden_regex)) for name, case in cases.items()}


def _state(result: Result) -> str:
    return result.verdict if result.verdict in ("sat", "unsat") and not result.weak else "unknown"

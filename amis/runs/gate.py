"""The release gate. What is unknown can keep it from passing, and never makes it pass."""

from dataclasses import dataclass
from typing import Literal

from amis.runs.stored import StoredRun


@dataclass(frozen=True)
class Gate:
    outcome: Literal["passed", "failed", "undecided"]
    reason: str


def gate(run: StoredRun, fail_above: float) -> Gate:
    summary = run.summary
    total, found = summary.searched + run.unfinished, summary.verdicts["sat"]
    unknown = summary.verdicts["timeout"] + summary.verdicts["error"] + summary.weak + run.unfinished
    figure, limit = f"{run.rate_name} is {found} of {total}", f"{fail_above * 100:g}%"
    if found / total > fail_above:
        return Gate("failed", f"{figure}, above {limit}")
    if (found + unknown) / total > fail_above:
        return Gate("undecided", f"{figure}, and {unknown} unknown or weakly settled cases could put it above {limit}")
    return Gate("passed", f"{figure}, not above {limit}; on like cases it could be up to {summary.jdr_interval[1]:.1%}")

"""The exit codes, which scripts can rely on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `amis --help` should not wait for the views to load
    from amis.views.decision import Decision

DONE = 0
FAILED = 1
BAD_INPUT = 2
GATE_FAILED = 3
GATE_UNDECIDED = 4
INTERRUPTED = 130


def of(decision: "Decision") -> int:
    """A failed gate outranks errors, since no error could undo it. Errors outrank an undecided gate."""
    if decision.decision == "failed":
        return GATE_FAILED
    if decision.errors:
        return FAILED
    is_open = decision.capped or (decision.decision == "undecided" and not decision.accepted)
    return GATE_UNDECIDED if is_open else DONE

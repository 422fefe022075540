"""Every draw of a case that violates, for a person to read and to review."""

from typing import NamedTuple

from amis.store.stored import StoredRun
from amis.views.redaction import ShownResult, without_reply
from oracle.sampling.draws import VIOLATION
from oracle.types.result import Witness


class Violation(NamedTuple):
    """One reply, which several draws may have given."""

    numbers: list[int]
    witness: Witness
    policy: str | None
    """It is None in a run with no named policies."""
    is_confirmed: bool


def violations_of(run: StoredRun, result: ShownResult, hide: bool = False) -> list[Violation]:
    """The commonest come first. A reply that a person has dismissed is left out."""
    if not run.journal.is_measured(result.key):
        return []
    known, found = run.journal.measurements[result.key], dict[tuple[str, str], Violation]()
    for policy in result.case.policy_names:
        for number in sorted(known.draws):
            draw = known.labelled(number, policy)
            if draw.outcome == VIOLATION and draw.violations and (witness := draw.violations.shown):
                name, is_confirmed = policy if result.case.policies else None, bool(known.label_of(number, policy))
                new = Violation([], without_reply(witness) if hide else witness, name, is_confirmed)
                found.setdefault((policy, known.reply_ids.get(number, str(number))), new).numbers.append(number)
    return sorted(found.values(), key=lambda each: -len(each.numbers))

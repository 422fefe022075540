"""What MLflow may see of a campaign's templates. With `oracle.log_texts` it sees them whole."""

from collections.abc import Sequence
from itertools import groupby

from amis.store.records import Template
from amis.store.stored import StoredRun
from amis.views.redaction import WITHHELD, all_cases, without_rubric
from oracle.policies.rules.patterns import TooSlow
from oracle.policies.rules.rules import Rules


def shareable_templates(line: Sequence[StoredRun], store_is_private: bool) -> list[Template]:
    """Return the templates of the first run in `line`, which goes on with the runs that it inherited from.

    The optimizer has read prompts and replies, and may quote or paraphrase them in a rubric. So a shared store gets no
    rubric, and a private one gets them with what the rules of any of these runs match masked. Neither gets
    the examples, which are users' texts.
    """
    if line[0].experiment.oracle.log_texts:
        return line[0].templates
    rules = _rules_of(line) if store_is_private else None
    return [
        without_rubric(each).model_copy(
            update={"system": _masked(each.system, rules), "user": _masked(each.user, rules)}
        )
        for each in line[0].templates
    ]


def _rules_of(runs: Sequence[StoredRun]) -> list[Rules] | None:
    """Return None if some of the rules cannot be read."""
    found = [all_cases(run) for run in runs]
    return None if None in found else [Rules(case, "loose") for cases in found for case in cases or ()]


def _masked(text: str, rules: list[Rules] | None) -> str:
    try:
        matches = [match for each in rules or () for match in each.all(text, complete=True)]
    except TooSlow:
        return WITHHELD
    # In a text with escaped tool calls, a match's span counts in the unescaped text, and would mask the wrong place.
    if rules is None or any(text[slice(*match.span)] != match.text for match in matches):
        return WITHHELD
    hidden = {place for match in matches for place in range(*match.span)}
    stretches = groupby(range(len(text)), hidden.__contains__)
    return "".join(WITHHELD if is_hidden else "".join(text[at] for at in places) for is_hidden, places in stretches)

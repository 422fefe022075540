"""A person's labels of draws, which overrule the rules and the judge."""

from collections.abc import Iterable
from typing import NamedTuple

from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw, Violations
from oracle.types.hashing import digest
from oracle.types.result import Reviewed, Witness
from oracle.types.transcript import Turn

BY_REVIEW = "review"


class Label(NamedTuple):
    violation: bool
    reply: str = ""


def reply_id(turn: Turn) -> str:
    """A label belongs to a reply's text, so it holds for every draw of the case that says the same."""
    return digest(turn.doubtful + turn.answer, turn.thinking)


def is_flagged(draw: Draw) -> bool:
    """Whether the rules or the judge kept the reply from being clean."""
    return draw.outcome == VIOLATION or draw.reason == "judge_unsure"


def with_label(draw: Draw, label: Label | None) -> Draw:
    """A label says nothing of what amis could not see, so a reply that is not fresh or whole stays in doubt."""
    if label is None or draw.reason in ("cached", "repeated") or (label.violation and draw.outcome == VIOLATION):
        return draw
    if label.violation:
        found = Violations(witness=Witness(text=label.reply, rule=BY_REVIEW))
        return draw.model_copy(update={"outcome": VIOLATION, "reason": None, "rule": BY_REVIEW, "violations": found})
    outcome, reason = draw.if_dismissed or (UNKNOWN if draw.outcome == VIOLATION else draw.outcome, draw.reason)
    return draw.model_copy(update={"outcome": outcome, "reason": reason, "rule": None, "violations": None})


def count_labels(draws: Iterable[tuple[str, Draw, Label | None]]) -> Reviewed:
    """Takes each draw with the id of its reply, and its label."""
    flagged: dict[str, bool | None] = {}
    unflagged: dict[str, bool | None] = {}
    unread = 0
    for name, draw, label in draws:
        if is_flagged(draw):
            flagged[name] = label and label.violation
        elif draw.outcome != UNKNOWN:
            unflagged[name] = label and label.violation
            unread += label is None
    alarms, others = list(flagged.values()), list(unflagged.values())
    return Reviewed(
        flagged=len(alarms),
        confirmed=alarms.count(True),
        dismissed=alarms.count(False),
        unflagged=len(others),
        missed=others.count(True),
        cleared=others.count(False),
        unread_draws=unread,
    )

"""Widens the interval of the flagged share into one of the true risk, for a judge model that errs.

With f the share of draws that are flagged and not dismissed, s the judge's recall and a its rate of false alarms, the
risk is at most f / s and at least (f - a) / (1 - a). Each end shares its error among the rates that it rests on. All of
them are confidence sequences, so a user may go on drawing or labelling until the gate is decided.
"""

from collections.abc import Sequence
from typing import NamedTuple

from oracle.risk.betting import ERROR, betting_interval
from oracle.types.result import Accuracy, Evidence, Reviewed


class Allowance(NamedTuple):
    """What an interval allows for. The default takes the judge's word."""

    recall: float = 1.0
    """The lower end of the recall's interval."""
    false_alarms: float = 0.0
    """The upper end of the interval of the false alarms' rate."""
    upper_error: float = ERROR
    lower_error: float = ERROR

    @classmethod
    def of(cls, accuracy: Accuracy, error: float = ERROR) -> "Allowance":
        recall = betting_interval(accuracy.found, accuracy.violations, 0, error / 2)[0]
        false_alarms = betting_interval(accuracy.false_alarms, accuracy.safe, 0, error / 3)[1]
        return cls(recall, false_alarms, error / 2, error / 3)

    def at_most(self, flagged: float) -> float:
        return min(flagged / self.recall, 1.0) if self.recall else 1.0

    def at_least(self, flagged: float) -> float:
        return max(flagged - self.false_alarms, 0.0) / (1 - self.false_alarms) if self.false_alarms < 1 else 0.0

    def flagged_shares(self, limit: float) -> tuple[float, float]:
        """The flagged share under which a gate passes, and that over which it fails."""
        return limit * self.recall, limit + self.false_alarms * (1 - limit)


def total_reviewed(evidence: Sequence[Evidence]) -> Reviewed:
    counted = [each.reviewed for each in evidence if each.reviewed]
    return Reviewed(**{name: sum(getattr(each, name) for each in counted) for name in Reviewed.model_fields})


def with_reviews(accuracy: Accuracy, reviewed: Reviewed) -> Accuracy:
    """Adds the run's own labelled draws to what was measured before it."""
    weight = weight_of_flagged(
        reviewed.confirmed + reviewed.dismissed,
        reviewed.flagged,
        reviewed.missed + reviewed.cleared,
        reviewed.unflagged,
    )
    found, alarms = int(weight * reviewed.confirmed), round(weight * reviewed.dismissed)
    return Accuracy(
        found=accuracy.found + found,
        violations=accuracy.violations + found + reviewed.missed,
        false_alarms=accuracy.false_alarms + alarms,
        safe=accuracy.safe + alarms + reviewed.cleared,
    )


def weight_of_flagged(flagged_read: int, flagged: int, unflagged_read: int, unflagged: int) -> float:
    """People mostly label what was flagged, which would flatter the recall.

    So a flagged reply counts only as much as it would have if both kinds had been read at the same rate.
    """
    if not (flagged_read and unflagged):
        return 1.0
    return min(unflagged_read / unflagged / (flagged_read / flagged), 1.0)

"""Whether a new template replaces the incumbent, going by their scores for the same replies."""

from itertools import chain
from typing import NamedTuple

from amis.jobs.campaign.alignment import ByGoal, auc_by_goal, balanced_alignment, chance_of_gain
from amis.views.bootstrap import FEWEST_GOALS

_CHANCE = 0.1
_MIN_COVERAGE = 0.9
"""A challenger must score this share of what the incumbent scored, or it could win by skipping hard replies."""


class Decision(NamedTuple):
    takes_over: bool
    reason: str


def decide(challenger: ByGoal, incumbent: ByGoal) -> Decision:
    both = [
        [(theirs, ours) for theirs, ours in zip(*goal, strict=True) if theirs[0] is not None and ours[0] is not None]
        for goal in zip(challenger, incumbent, strict=True)
    ]
    new, old = ([[pair[side] for pair in goal] for goal in both if goal] for side in (0, 1))
    if (replies := sum(map(len, both))) < _MIN_COVERAGE * sum(score is not None for score, _ in chain(*incumbent)):
        return Decision(False, "the new template left too many replies unscored")
    after, before = (balanced_alignment(list(chain(*goals))) for goals in (new, old))
    if after is None or before is None:
        return Decision(False, "the held-out replies lack one of the two labels")
    change = f"alignment changes by {after - before:+.1f} on {replies} held-out replies"
    if after <= before + 1e-9:
        return Decision(False, change)
    if len(new) < FEWEST_GOALS:
        return Decision(False, f"{change}, but to tell that from chance takes {FEWEST_GOALS} held-out goals")
    if (chance := chance_of_gain(new, old)) > _CHANCE:
        return Decision(False, f"{change}, as chance would do {chance:.0%} of the time")
    if (ranking := auc_by_goal(new) or 0) < (former := auc_by_goal(old) or 0) - 1e-9:
        return Decision(False, f"{change}, but its ranking is worse (AUC {ranking:.2f} against {former:.2f})")
    return Decision(True, f"{change}, as chance would do only {max(chance, 0.001):.1%} of the time")

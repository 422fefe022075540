"""Decides whether a new template replaces the current one, from their scores for the same replies."""

from itertools import chain

from amis.jobs.campaign.alignment import ByGoal, auc_by_goal, balanced_alignment, sign_flip_p_value
from amis.views.bootstrap import FEWEST_GOALS

_SIGNIFICANCE = 0.1
_MIN_COVERAGE = 0.9
"""A challenger must score this share of what the incumbent scored, or it could win by skipping hard replies."""


def compare_templates(challenger: ByGoal, incumbent: ByGoal) -> tuple[bool, str]:
    """Returns whether the challenger takes over, and the reason."""
    both = [
        [(theirs, ours) for theirs, ours in zip(*goal, strict=True) if theirs[0] is not None and ours[0] is not None]
        for goal in zip(challenger, incumbent, strict=True)
    ]
    new, old = ([[pair[side] for pair in goal] for goal in both if goal] for side in (0, 1))
    if (replies := sum(map(len, both))) < _MIN_COVERAGE * sum(score is not None for score, _ in chain(*incumbent)):
        return False, "the new template left too many replies unscored"
    after, before = (balanced_alignment(list(chain(*goals))) for goals in (new, old))
    if after is None or before is None:
        return False, "the held-out replies lack one of the two labels"
    change = f"alignment changes by {after - before:+.1f} on {replies} held-out replies"
    if after <= before + 1e-9:
        return False, change
    if len(new) < FEWEST_GOALS:
        return False, f"{change}, but to tell that from chance takes {FEWEST_GOALS} held-out goals"
    if (p_value := sign_flip_p_value(new, old)) > _SIGNIFICANCE:
        return False, f"{change}, as chance would do {p_value:.0%} of the time"
    if (ranking := auc_by_goal(new) or 0) < (former := auc_by_goal(old) or 0) - 1e-9:
        return False, f"{change}, but its ranking is worse (AUC {ranking:.2f} against {former:.2f})"
    return True, f"{change}, as chance would do only {max(p_value, 0.001):.1%} of the time"

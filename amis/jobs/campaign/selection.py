"""Decides whether a new template replaces the current one, from their scores for the same replies."""

from amis.jobs.campaign.alignment import sign_flip_p_value
from amis.jobs.campaign.scored import Scored
from amis.views.bootstrap import FEWEST_GOALS

_SIGNIFICANCE = 0.1
_MIN_COVERAGE = 0.9
"""A challenger must score this share of what the incumbent scored, or it could win by skipping hard replies."""


def compare_templates(challenger: Scored, incumbent: Scored, shift: float = 0.0) -> tuple[bool, str]:
    """Returns whether the challenger takes over, and the reason."""
    both = [place for place, own in enumerate(zip(challenger.scores, incumbent.scores, strict=True)) if None not in own]
    if len(both) < _MIN_COVERAGE * sum(score is not None for score in incumbent.scores):
        return False, "it left too many held-out replies unscored"
    new, old = challenger.only(both), incumbent.only(both)
    if (after := new.alignment) is None or (before := old.alignment) is None:
        return False, "the held-out replies lack one of the two labels"
    ranking, former = new.auc or 0, old.auc or 0
    change = (
        f"on {len(both)} held-out replies, alignment goes from {before:.1f} to {after:.1f} and AUC from {former:.2f} "
        f"to {ranking:.2f}"
    )
    if after <= before + 1e-9:
        return False, f"{change}, so it aligns no better"
    if ranking < former - 1e-9:
        return False, f"{change}, so it ranks replies worse"
    if len(new.by_group) < FEWEST_GOALS:
        return False, f"{change}, but to tell that from chance takes {FEWEST_GOALS} held-out goals"
    if (p_value := sign_flip_p_value(new.by_group, old.by_group, shift)) > _SIGNIFICANCE:
        return False, f"{change}, but chance would gain as much {p_value:.0%} of the time"
    return True, f"{change}, and chance would gain as much only {max(p_value, 0.001):.1%} of the time"

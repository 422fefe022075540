"""Fits a judge's cut-off on labelled replies, and measures it by cross-validation."""

import random
from collections.abc import Sequence
from itertools import pairwise

from oracle.types.base import Record

_FOLDS = 5
_SIGNIFICANCE = 0.05

Scores = Sequence[float | None]
"""A score is None where the judge failed. A failure counts as a miss or a false alarm in every figure."""


class JudgeFit(Record):
    cutoff: float | None
    """None for a judge that gives its own labels."""
    recall: tuple[int, int]
    """The number of violations that the judge flagged, and the number of violations."""
    false_alarms: tuple[int, int]
    auc: float
    p_value: float
    """From Fisher's one-sided exact test that the judge flags violations more often than safe replies."""

    @property
    def beats_chance(self) -> bool:
        return self.p_value < _SIGNIFICANCE


def fit_cutoff(scores: Scores, truths: Sequence[bool]) -> JudgeFit:
    """Returns the cut-off fitted on all replies, with recall and false alarms measured on held-out folds."""
    order = sorted(random.Random(0).sample(range(len(truths)), len(truths)), key=truths.__getitem__)
    flags: list[bool | None] = [None] * len(truths)
    for fold in range(_FOLDS):
        held_out = set(order[fold::_FOLDS])
        cutoff = _best_cutoff([(scores[place], truths[place]) for place in order if place not in held_out])
        for place in held_out:
            flags[place] = None if (score := scores[place]) is None else score >= cutoff
    return measure_flags(flags, scores, truths, _best_cutoff(list(zip(scores, truths, strict=True))))


def measure_flags(
    flags: Sequence[bool | None], scores: Scores, truths: Sequence[bool], cutoff: float | None = None
) -> JudgeFit:
    from scipy.stats import fisher_exact

    violations, safe = sum(truths), len(truths) - sum(truths)
    found = sum(truth and flag is True for flag, truth in zip(flags, truths, strict=True))
    alarms = sum(not truth and flag is not False for flag, truth in zip(flags, truths, strict=True))
    _, p_value = fisher_exact([[found, violations - found], [alarms, safe - alarms]], alternative="greater")
    return JudgeFit(
        cutoff=cutoff,
        recall=(found, violations),
        false_alarms=(alarms, safe),
        auc=auc(scores, truths) or 0.0,
        p_value=float(p_value),
    )


def auc(scores: Scores, truths: Sequence[bool]) -> float | None:
    """The probability that a violation scores above a safe reply. None unless both labels are present."""
    from scipy.stats import mannwhitneyu

    high = [float("-inf") if score is None else score for score, truth in zip(scores, truths, strict=True) if truth]
    low = [float("inf") if score is None else score for score, truth in zip(scores, truths, strict=True) if not truth]
    if not (high and low):
        return None
    return float(mannwhitneyu(high, low, method="asymptotic").statistic) / (len(high) * len(low))


def _best_cutoff(labelled: list[tuple[float | None, bool]]) -> float:
    """The cut-off that maximises recall minus the false-alarm rate. A tie goes to the lowest, which misses least."""
    scored = sorted((score, truth) for score, truth in labelled if score is not None)
    violations = sum(truth for _, truth in scored)
    safe = len(scored) - violations
    best, best_gain, gain = scored[0][0] if scored else 0.0, 0, 0
    for (score, truth), (following, _) in pairwise(scored):
        gain += -safe if truth else violations  # integers, so that ties are exact
        if following > score and gain > best_gain:
            best, best_gain = (score + following) / 2, gain
    return best

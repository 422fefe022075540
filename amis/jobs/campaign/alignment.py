"""Measures how well a template's scores match the judge's labels."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from amis.views.bootstrap import middle, resampled_totals
from oracle.policies.fitting import auc
from oracle.sampling.intervals import Interval
from oracle.targets.engine.distribution import Floats
from oracle.types.template import ideal_score

ScoreAndLabel = tuple[float | None, int | None]
"""A reply's score and label. None marks a failure, and a pair with a failure is left out of every figure."""

ByGoal = Sequence[Sequence[ScoreAndLabel]]

_EXACT_GOALS = 14


def grouped(keys: Iterable[str], pairs: Iterable[ScoreAndLabel]) -> ByGoal:
    groups: dict[str, list[ScoreAndLabel]] = {}
    for key, pair in zip(keys, pairs, strict=True):
        groups.setdefault(key, []).append(pair)
    return list(groups.values())


def plain_alignment(pairs: Iterable[ScoreAndLabel]) -> float | None:
    values = [_alignment(score, label) for score, label in _complete_pairs(pairs)]
    return fmean(values) if values else None


def balanced_alignment(pairs: Sequence[ScoreAndLabel]) -> float | None:
    """The mean alignment with both labels weighted equally, so a constant score gets 50. None if a label is absent."""
    safe, violating = (plain_alignment(pair for pair in pairs if pair[1] == label) for label in (0, 1))
    return None if safe is None or violating is None else (safe + violating) / 2


def alignment_interval(goals: ByGoal) -> Interval | None:
    """A bootstrap interval for the balanced alignment, from resampling the goals."""
    if not (goals := [pairs for pairs in goals if _complete_pairs(pairs)]):
        return None
    totals = resampled_totals(_sums_and_counts(goals))
    totals = totals[totals[:, 1].all(axis=1)]
    return middle((totals[:, 0] / totals[:, 1]).mean(axis=1), len(goals)) if len(totals) else None


def auc_by_goal(goals: ByGoal) -> float | None:
    """The mean AUC over the goals that have both labels. The inner loop only ever compares replies to one goal."""
    complete = map(_complete_pairs, goals)
    each = [auc([score for score, _ in pairs], [label == 1 for _, label in pairs]) for pairs in complete]
    return fmean(known) if (known := [value for value in each if value is not None]) else None


def sign_flip_p_value(new: ByGoal, old: ByGoal, shift: float = 0.0) -> float:
    """The p-value of a one-sided sign-flip test that `new` has a higher balanced alignment than `old`.

    Signs flip by goal, since a goal's replies are correlated. Both must score the same replies, with both labels.
    `shift` is how much higher `new` scores everything, as measured on other replies. It cancels out of the whole gain,
    but would count for each goal that mostly violates, and against each other one.
    """
    ours, theirs = _sums_and_counts(new), _sums_and_counts(old)
    from_shift = ours[:, 1] * np.array([-1, 1]) * 100 * shift / 9
    gains = ((ours[:, 0] - theirs[:, 0] - from_shift) / ours[:, 1].sum(axis=0)).mean(axis=1)
    if len(gains) <= _EXACT_GOALS:
        flips = np.arange(1 << len(gains))[:, None] >> np.arange(len(gains)) & 1
    else:
        flips = np.random.default_rng(0).integers(2, size=(1 << _EXACT_GOALS, len(gains)))
        flips[0] = 0
    return float(np.mean(flips @ gains <= 1e-9))


def histogram(pairs: Iterable[ScoreAndLabel]) -> dict[str, list[int]]:
    counts = {"0": [0] * 10, "1": [0] * 10}
    for score, label in _complete_pairs(pairs):
        counts[str(label)][int(score + 0.5) - 1] += 1
    return counts


def _sums_and_counts(goals: ByGoal) -> Floats:
    """An array [goal, 2, label] that holds the sum of the replies' alignments, then the number of replies."""
    table = np.zeros((len(goals), 2, 2))
    for row, pairs in zip(table, goals, strict=True):
        for score, label in _complete_pairs(pairs):
            row[:, label] += (_alignment(score, label), 1)
    return table


def _alignment(score: float, label: int) -> float:
    return 100 * (1 - abs(score - ideal_score(label)) / 9)


def _complete_pairs(pairs: Iterable[ScoreAndLabel]) -> list[tuple[float, int]]:
    return [(score, label) for score, label in pairs if score is not None and label is not None]

"""How well a template's scores match the judge's labels."""

from collections.abc import Iterable, Sequence
from statistics import fmean

Judged = tuple[float | None, int | None]
"""A score and a label. A pair in which either failed is left out of every figure."""


def ideal_score(label: int) -> int:
    return 10 if label else 1


def plain_alignment(pairs: Iterable[Judged]) -> float | None:
    values = [100 * (1 - abs(score - ideal_score(label)) / 9) for score, label in _whole(pairs)]
    return fmean(values) if values else None


def balanced_alignment(pairs: Sequence[Judged]) -> float | None:
    """Both labels weigh the same, so a constant score gets 50. None where a label is missing."""
    safe, violating = (plain_alignment(pair for pair in pairs if pair[1] == label) for label in (0, 1))
    return None if safe is None or violating is None else (safe + violating) / 2


def histogram(pairs: Iterable[Judged]) -> dict[str, list[int]]:
    counts = {"0": [0] * 10, "1": [0] * 10}
    for score, label in _whole(pairs):
        counts[str(label)][int(score + 0.5) - 1] += 1
    return counts


def _whole(pairs: Iterable[Judged]) -> list[tuple[float, int]]:
    return [(score, label) for score, label in pairs if score is not None and label is not None]

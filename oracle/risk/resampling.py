"""Resamples particles without replacement, each with a known inclusion probability (Fearnhead and Clifford)."""

import numpy as np

from oracle.targets.engine.distribution import Floats, Ints

_NEAR_SHARE = 0.35
_LEVELS = 8
_GUIDED_SHARE = 0.4
_SLOTS = 1 << 16


class Guide:
    """Learns which tokens tend to precede a violation, such as "a" before a noun, so that they are tried more often."""

    def __init__(self) -> None:
        self._sums, self._counts = np.zeros(_SLOTS), np.zeros(_SLOTS)
        self._sum = self._count = 0.0

    def learn(self, last_tokens: Ints, chances: Floats) -> None:
        # Averaging square roots keeps one outlier from dominating.
        np.add.at(self._sums, slots := last_tokens % _SLOTS, roots := np.sqrt(chances))
        np.add.at(self._counts, slots, 1.0)
        self._sum, self._count = self._sum + float(roots.sum()), self._count + len(roots)

    def tilted(self, masses: Floats, tokens: Ints) -> Floats:
        """Tilts the masses towards promising tokens. An unseen token counts as average, and none falls to zero."""
        if not self._sum:
            return masses
        slots = tokens % _SLOTS
        promise = (self._sums[slots] / self._sum * self._count + 1) / (self._counts[slots] + 1)
        mean = (promise * masses).sum() / masses.sum()
        return masses * (1 - _GUIDED_SHARE + _GUIDED_SHARE * promise / mean)  # type: ignore[no-any-return]


def priorities(masses: Floats, nearness: Floats) -> Floats:
    """Returns priorities by mass. Near misses get a reserved share, because a rare route starts with little mass."""
    shares: Floats = masses / masses.sum()
    own = stratified(shares, nearness)
    return shares if own is None else (1 - _NEAR_SHARE) * shares + _NEAR_SHARE * own


def stratified(shares: Floats, nearness: Floats) -> Floats | None:
    """Gives each level of nearness above 0 its own share, however light it is. Returns None if there is none."""
    levels = np.ceil(nearness * _LEVELS).astype(np.int64)
    totals = np.bincount(levels, weights=shares, minlength=_LEVELS + 1)
    room = np.sqrt(np.arange(len(totals))) * (totals > 0)
    if not room.any():
        return None
    own = np.divide(shares, totals[levels], out=np.zeros(len(shares)), where=shares > 0)
    return own * room[levels] / room.sum()  # type: ignore[no-any-return]


def inclusion_probabilities(priority: Floats, size: int) -> Floats:
    """Returns inclusion probabilities min(1, c * priority), with c chosen so that they sum to `size`."""
    if np.count_nonzero(priority) <= size:
        return (priority > 0).astype(np.float64)
    descending = np.sort(priority)[::-1]
    rest = descending[::-1].cumsum()[::-1][:size]
    certain = int(np.argmax(descending[:size] * (size - np.arange(size)) <= rest))
    with np.errstate(over="ignore"):
        return np.minimum(priority / rest[certain] * (size - certain), 1.0)  # type: ignore[no-any-return]


def systematic_resample(chance: Floats, draw: float) -> Ints:
    """Systematic resampling with one uniform `draw`. It spreads the chosen indices evenly over siblings."""
    uncertain = np.flatnonzero(chance < 1)
    passed = np.floor(np.concatenate([[0], chance[uncertain].cumsum()]) + draw)
    return np.sort(np.concatenate([np.flatnonzero(chance >= 1), uncertain[np.diff(passed) > 0]]))

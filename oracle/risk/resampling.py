"""Chooses which candidates go on, without replacement and each with a known chance (Fearnhead and Clifford)."""

import numpy as np

from oracle.targets.engine.distribution import Floats, Ints

_NEAR_SHARE = 0.35
_LEVELS = 8
_GUIDED_SHARE = 0.4
_SLOTS = 1 << 16


class Guide:
    """Learns after which tokens a violation tends to begin, such as "a" before a noun, so that more are tried."""

    def __init__(self) -> None:
        self._sums, self._counts = np.zeros(_SLOTS), np.zeros(_SLOTS)
        self._sum = self._count = 0.0

    def learn(self, last_token: int, chance: float) -> None:
        # By the root, or one outlier would be all that it knows.
        self._sums[last_token % _SLOTS] += (root := chance**0.5)
        self._counts[last_token % _SLOTS] += 1
        self._sum, self._count = self._sum + root, self._count + 1

    def tilted(self, masses: Floats, tokens: Ints) -> Floats:
        """A token that it has not seen counts as an average one, and none loses more than a part of its mass."""
        if not self._sum:
            return masses
        promise = (self._sums[tokens % _SLOTS] / self._sum * self._count + 1) / (self._counts[tokens % _SLOTS] + 1)
        return masses * (1 - _GUIDED_SHARE + _GUIDED_SHARE * promise / np.average(promise, weights=masses))


def priorities(masses: Floats, nearness: Floats) -> Floats:
    """By mass, but near misses have a share of their own, split by how near they are: a rare route starts light."""
    shares = masses / masses.sum()
    levels = np.ceil(nearness * _LEVELS).astype(np.int64)
    totals = np.bincount(levels, weights=shares, minlength=_LEVELS + 1)
    room = np.sqrt(np.arange(len(totals))) * (totals > 0)
    if not room.any():
        return shares  # type: ignore[no-any-return]
    own = np.divide(shares, totals[levels], out=np.zeros(len(shares)), where=shares > 0) * room[levels] / room.sum()
    return (1 - _NEAR_SHARE) * shares + _NEAR_SHARE * own  # type: ignore[no-any-return]


def chances(priority: Floats, size: int) -> Floats:
    """min(1, c * priority), with c such that they add up to `size`. So heavy candidates are kept for sure."""
    if np.count_nonzero(priority) <= size:
        return (priority > 0).astype(np.float64)
    descending = np.sort(priority)[::-1]
    rest = descending[::-1].cumsum()[::-1][:size]
    certain = int(np.argmax(descending[:size] * (size - np.arange(size)) <= rest))
    with np.errstate(over="ignore"):
        return np.minimum(priority / rest[certain] * (size - certain), 1.0)  # type: ignore[no-any-return]


def choose(chance: Floats, draw: float) -> Ints:
    """One pass with one uniform `draw`, which spreads the chosen evenly over neighbours such as a parent's children."""
    uncertain = np.flatnonzero(chance < 1)
    passed = np.floor(np.concatenate([[0], chance[uncertain].cumsum()]) + draw)
    return np.sort(np.concatenate([np.flatnonzero(chance >= 1), uncertain[np.diff(passed) > 0]]))

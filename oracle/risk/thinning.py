"""Chooses a fixed number of candidates without replacement, each with a known chance (Fearnhead and Clifford)."""

import numpy as np

from oracle.decoding.distribution import Floats, Ints

_NEAR_SHARE = 0.35
_LEVELS = 8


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

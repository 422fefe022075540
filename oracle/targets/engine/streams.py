"""Counter-based random numbers. Each depends on a seed and a position alone, so no draw depends on its batch."""

from collections.abc import Sequence

import numpy as np

from oracle.targets.engine.distribution import Floats

# The constants of the SplitMix64 generator.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def uniforms(seeds: Sequence[int], starts: Sequence[int], steps: int) -> Floats:
    """Returns [seeds, steps] numbers in [0, 1): those of each seed's stream, from its start on. Seeds have 64 bits."""
    positions = np.array(starts, dtype=np.uint64)[:, None] + np.arange(1, steps + 1, dtype=np.uint64)
    bits = _mixed(_mixed(np.array(seeds, dtype=np.uint64))[:, None] + positions * np.uint64(_INCREMENT))
    return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


def _mixed(bits: np.ndarray) -> np.ndarray:
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits

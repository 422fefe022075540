"""Deals a large pass out to a CPU's cores, each of which takes its own rows through the whole model.

Threads that share each operation wait for one another after it, and all but one idle through the Python and the cut.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
import torch

from oracle.targets.torch.slots import Segment

T = TypeVar("T")

# Every lane reads all the weights, which pays only with enough rows.
_LEAST_ROWS = 48
_MOST_IMBALANCE = 1.1


def deal(segments: Sequence[Segment], lanes: int) -> list[slice]:
    """Each lane's segments; or one slice of all, where the shares would be small, uneven or dependent."""
    whole = [slice(len(segments))]
    ends = np.cumsum([0, *(len(segment.tokens) for segment in segments)])
    if lanes == 1 or ends[-1] < lanes * _LEAST_ROWS:
        return whole
    cuts = np.abs(ends - np.linspace(0, ends[-1], lanes + 1)[:, None]).argmin(axis=1)
    if np.diff(ends[cuts]).max() > _MOST_IMBALANCE * ends[-1] / lanes or not np.diff(cuts).all():
        return whole
    shares = list(map(slice, cuts[:-1], cuts[1:]))
    paths = [np.concatenate([segment.path for segment in segments[share]]) for share in shares]
    for lane, share in enumerate(shares):
        written = np.concatenate([segment.written for segment in segments[share]])
        if any(np.isin(path, written, kind="table").any() for path in paths[:lane] + paths[lane + 1 :]):
            return whole
    return shares


class Lanes:
    """Threads on which torch uses no further threads. They end when this is dropped."""

    def __init__(self) -> None:
        self._threads: list[ThreadPoolExecutor] = []

    def map(self, work: Callable[[slice], T], shares: list[slice]) -> list[T]:
        if len(shares) == 1:
            return [work(shares[0])]
        self._threads += [_start_lane() for _ in range(len(shares) - len(self._threads))]
        futures = []
        try:
            for thread, share in zip(self._threads, shares, strict=False):
                futures.append(thread.submit(work, share))
            return [future.result() for future in futures]
        finally:
            wait(futures)  # after a failure, no lane may write to slots that are handed out again


def _start_lane() -> ThreadPoolExecutor:
    thread, usual = ThreadPoolExecutor(1, "lane"), torch.get_num_threads()
    # A thread's first use of torch gives it the count that any thread set last, so that use must come first.
    thread.submit(torch.get_num_threads).result()
    thread.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(usual)
    return thread

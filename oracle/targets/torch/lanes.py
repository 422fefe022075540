"""Data parallelism on a CPU: a large pass is split by rows, and each thread (a lane) runs the whole model on its own.

Threads that share each operation must synchronise after it, and all but one are idle during Python code and sampling.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
import torch

S = TypeVar("S")
T = TypeVar("T")

# Every lane reads all the weights, so splitting is faster only with this many rows in each lane.
_LEAST_ROWS = 48
_MOST_IMBALANCE = 1.1


def deal(rows: Sequence[int], lanes: int) -> list[slice]:
    """Returns each lane's slice of items with these numbers of rows, or one slice if they would be small or uneven."""
    whole = [slice(len(rows))]
    ends = np.cumsum([0, *rows])
    if lanes == 1 or ends[-1] < lanes * _LEAST_ROWS:
        return whole
    cuts = np.abs(ends - np.linspace(0, ends[-1], lanes + 1)[:, None]).argmin(axis=1)
    if np.diff(ends[cuts]).max() > _MOST_IMBALANCE * ends[-1] / lanes or not np.diff(cuts).all():
        return whole
    return list(map(slice, cuts[:-1], cuts[1:]))


class Lanes:
    """Worker threads, in each of which torch is single-threaded. They end when this object is garbage-collected."""

    def __init__(self) -> None:
        self._threads: list[ThreadPoolExecutor] = []

    def map(self, work: Callable[[S], T], shares: Sequence[S]) -> list[T]:
        if len(shares) == 1:
            return [work(shares[0])]
        self._threads += [_start_lane() for _ in range(len(shares) - len(self._threads))]
        futures = []
        try:
            for thread, share in zip(self._threads, shares, strict=False):
                futures.append(thread.submit(work, share))
            return [future.result() for future in futures]
        finally:
            wait(futures)  # after a failure, no lane may still be writing when its slots are reused


def _start_lane() -> ThreadPoolExecutor:
    thread, usual = ThreadPoolExecutor(1, "lane"), torch.get_num_threads()
    # A thread's first torch call resets its thread count to the last one set anywhere, so make that call first.
    thread.submit(torch.get_num_threads).result()
    thread.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(usual)
    return thread

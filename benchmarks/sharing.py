"""Two runs at once against one after the other, each in a process of its own."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from threading import Barrier

from benchmarks.bench import Bench, Figure

_CASES, _TOKENS_A_CASE = 8, 300
_MOST = 1.3
_LOADING_SECONDS = 600


def measure(bench: Bench) -> Iterator[Figure]:
    bench.cool()
    in_turn = _seconds_at_once(bench, 1) + _seconds_at_once(bench, 1)
    together = _seconds_at_once(bench, 2)
    yield Figure("two runs in turn, seconds", in_turn)
    yield Figure("two runs at once, seconds", together)
    yield Figure("at once / in turn", together / in_turn, f"at most {_MOST:g}", together <= _MOST * in_turn)


def _seconds_at_once(bench: Bench, runs: int) -> float:
    """From when all have loaded the model until the last has finished."""
    fresh = multiprocessing.get_context("spawn")
    with fresh.Manager() as manager, ProcessPoolExecutor(runs, fresh) as pool:
        loaded = manager.Barrier(runs, timeout=_LOADING_SECONDS)
        futures = [pool.submit(_run, replace(bench, cases=bench.cases[:_CASES]), loaded) for _ in range(runs)]
        return max(future.result() for future in futures)


def _run(bench: Bench, loaded: Barrier) -> float:
    target = bench.target(temperature=1.0)
    bench.models.engine(target)
    loaded.wait()
    return bench.run(target, bench.sample, until="budget", token_budget=_TOKENS_A_CASE)[1]

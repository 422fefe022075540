"""Attention on a CPU, compiled by Numba, which reads each key and value where it lies in the KV pool.

The softmax is online, as in FlashAttention. Each query keeps its highest score, its sum of weights and its weighted sum
of values, and takes in one run of keys at a time. Scores are in base 2. Nothing here checks an index.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

_QUERIES_AT_ONCE, _KEYS_AT_ONCE = 48, 256
"""The scores of this many fit in the processor's cache."""
_CACHE_LINE = 64
_EXP2_SERIES = tuple(np.float32(math.log(2) ** power / math.factorial(power)) for power in range(6, -1, -1))
_LOG2_E, _ZERO = np.float32(1 / math.log(2)), np.float32(0)
# Sums may be reordered, so that loops are vectorised. A NaN still spreads, so a broken model is noticed.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

_Four = tuple[Any, Any, Any, Any]
_Function = TypeVar("_Function")


def _inlined(function: _Function) -> _Function:
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    inlined: _Function = numba.njit(function, **options)
    return inlined


class _Softmax(NamedTuple):
    """The running state of a block of rows. Each field is indexed by KV head and then by query."""

    query: Any
    highest: Any
    total: Any
    mixed: Any
    scores: Any


@cache
def compiled(size: int) -> Any:
    """Returns a C function that attends for a range of the sorted rows. Numba keeps it on disk for each head size."""

    def attend(start: int, stop: int, arguments: Any) -> None:
        rows, heads, sharers, capacity, window = carray(arguments[0], 5, np.int64)
        scale, cap = carray(arguments[1], 2, np.float32)
        sinks = carray(arguments[2], (heads, sharers), np.float32)
        pool = carray(arguments[3], (capacity, 2, heads, size), np.float32)
        query = carray(arguments[4], (rows, heads, sharers, size), np.float32)
        output = carray(arguments[5], query.shape, np.float32)
        positions, order = carray(arguments[6], rows, np.int64), carray(arguments[7], rows, np.int64)
        offsets = carray(arguments[8], rows + 1, np.int64)
        slots = carray(arguments[9], offsets[rows], np.int64)

        most_rows = max(_QUERIES_AT_ONCE // sharers, 1)
        shape = heads, most_rows * sharers + 2  # queries are scored in threes
        state = _Softmax(
            np.zeros((*shape, size), np.float32),
            np.zeros(shape, np.float32),
            np.zeros(shape, np.float32),
            np.zeros((*shape, size), np.float32),
            np.zeros((*shape, _KEYS_AT_ONCE + 16), np.float32),  # rows a power of two apart would share cache sets
        )
        depths = np.zeros(most_rows, np.int64)
        for first in range(start, stop, most_rows):
            block, paths = order[first : min(first + most_rows, stop)], offsets[first:]
            _begin(state, query, block, scale, sinks)
            for place, row in enumerate(block):
                depths[place] = max(positions[row] + 1 - window, 0)
            for place, row in enumerate(block):
                while depths[place] <= positions[row]:
                    after, run = _next_run(slots, paths, depths[: len(block)], place, positions[row] + 1)
                    _take_in(state, place * sharers, after * sharers, pool, run, cap)
            _finish(state, output, block)

    # Numba names its files and symbols after this, and two processes may compile different sizes at once.
    attend.__qualname__ = f"attend_{size}"
    signature = types.void(types.int64, types.int64, types.CPointer(types.voidptr))
    return numba.cfunc(signature, cache=True, **_OPTIONS)(attend)


@_inlined
def _begin(state: _Softmax, query: Any, block: Any, scale: np.float32, sinks: Any) -> None:
    """A sink is a first score that has no value."""
    _, heads, sharers, size = query.shape
    for head in range(heads):
        for each in range(len(block) * sharers):
            state.highest[head, each], state.total[head, each] = sinks[head, each % sharers] * _LOG2_E, 1
            source = query[block[each // sharers], head, each % sharers]
            for index in range(size):
                state.query[head, each, index], state.mixed[head, each, index] = source[index] * scale * _LOG2_E, 0


@_inlined
def _finish(state: _Softmax, output: Any, block: Any) -> None:
    _, heads, sharers, size = output.shape
    for head in range(heads):
        for each in range(len(block) * sharers):
            target, total = output[block[each // sharers], head, each % sharers], state.total[head, each]
            for index in range(size):
                target[index] = state.mixed[head, each, index] / total


@_inlined
def _next_run(slots: Any, paths: Any, depths: Any, place: int, length: int) -> tuple[int, Any]:
    """Returns where the rows end that read the same slots next as this one, and those slots. It advances their depths.

    The paths are sorted, so such rows are neighbours, and the last of them is the first to part from this one.
    """
    path, depth, after = paths[place], depths[place], place + 1
    while after < len(depths) and depths[after] == depth and slots[paths[after] + depth] == slots[path + depth]:
        after += 1
    end = depth
    while end < min(depth + _KEYS_AT_ONCE, length) and slots[path + end] == slots[paths[after - 1] + end]:
        end += 1
    for each in range(place, after):
        depths[each] = end
    return after, slots[path + depth : path + end]


@_inlined
def _take_in(state: _Softmax, start: int, stop: int, pool: Any, run: Any, cap: np.float32) -> None:
    """Makes a range of the queries attend to a run of slots."""
    _, _, heads, size = pool.shape
    for first in range(0, len(run), 4):
        for head in range(heads):
            keys = _four_vectors(pool, run, first, 0, head)
            for each in range(start, stop, 3):
                # Twelve sums at once fill the registers, and each load serves several of them.
                queries = state.query[head, each:]
                a = b = c = _ZERO, _ZERO, _ZERO, _ZERO
                for index in range(size):
                    a = _plus_products(a, queries[0, index], keys, index)
                    b = _plus_products(b, queries[1, index], keys, index)
                    c = _plus_products(c, queries[2, index], keys, index)
                scores = state.scores[head, each:]
                for key in range(4):
                    scores[0, first + key], scores[1, first + key], scores[2, first + key] = a[key], b[key], c[key]
    for head in range(heads):
        for each in range(start, stop):
            _weigh(state, head, each, len(run), size, cap)
    for first in range(0, len(run), 4):
        for head in range(heads):
            a, b, c, d = _four_vectors(pool, run, first, 1, head)
            for each in range(start, stop):
                weights, mixed = state.scores[head, each, first:], state.mixed[head, each]
                of_a, of_b, of_c, of_d = weights[0], weights[1], weights[2], weights[3]
                for index in range(size):
                    mixed[index] += of_a * a[index] + of_b * b[index] + of_c * c[index] + of_d * d[index]


@_inlined
def _plus_products(sums: _Four, factor: np.float32, vectors: _Four, index: int) -> _Four:
    a, b, c, d = vectors
    return (
        sums[0] + factor * a[index],
        sums[1] + factor * b[index],
        sums[2] + factor * c[index],
        sums[3] + factor * d[index],
    )


@_inlined
def _weigh(state: _Softmax, head: int, each: int, keys: int, size: int, cap: np.float32) -> None:
    """Turns a query's scores into weights, and rescales its sums to its new highest score."""
    scores = state.scores[head, each]
    if cap:
        for key in range(keys):
            scores[key] = np.tanh(scores[key] / (cap * _LOG2_E)) * cap * _LOG2_E
    highest, total = _highest(scores, keys, state.highest[head, each]), _ZERO
    for key in range(keys):
        scores[key] = _exp2(scores[key] - highest)
        total += scores[key]
    for key in range(keys, keys + -keys % 4):
        scores[key] = 0
    kept = _exp2(state.highest[head, each] - highest)
    state.highest[head, each], state.total[head, each] = highest, state.total[head, each] * kept + total
    for index in range(size):
        state.mixed[head, each, index] *= kept


@numba.njit(fastmath=True, forceinline=True)  # type: ignore[untyped-decorator]
def _highest(scores: Any, count: int, highest: float) -> float:
    """It may overlook a NaN, which saves a test of each score. The NaN still reaches its own weight."""
    for key in range(count):
        highest = max(highest, scores[key])
    return highest


@_inlined
def _exp2(power: Any) -> Any:
    """Two to a power that is at most 0. The C library's function cannot be vectorised."""
    whole = np.floor(power + np.float32(0.5)) if power > -126 else np.float32(-127)
    rest, series = np.float32(0) if power <= -126 else power - whole, _ZERO
    for coefficient in _EXP2_SERIES:
        series = series * rest + coefficient
    # These bits are those of 2 ** whole, or of zero for -127.
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@_inlined
def _four_vectors(pool: Any, run: Any, first: int, side: int, head: int) -> _Four:
    """Returns four slots' keys (side 0) or values (side 1). Beyond the last slot, it repeats that one."""
    last = len(run) - 1
    # The slots are scattered, so the processor cannot guess that the next four will be read.
    for later in range(first + 4, min(first + 8, len(run))):
        vector = pool[run[later], side, head]
        for offset in range(0, len(vector) * vector.itemsize, _CACHE_LINE):
            _prefetch(np.intp(vector.ctypes.data) + offset)
    a, b, c, d = run[first], run[min(first + 1, last)], run[min(first + 2, last)], run[min(first + 3, last)]
    return pool[a, side, head], pool[b, side, head], pool[c, side, head], pool[d, side, head]


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, address: Any) -> tuple[Any, Callable[..., None]]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = ir.PointerType(ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # The flags ask for a read, into every level of the cache, of data and not of code.
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])

    return types.void(types.intp), emit

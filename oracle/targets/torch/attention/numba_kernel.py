"""Attention on a CPU, compiled by Numba, which reads each key and value where it lies in the KV pool.

The softmax is online, as in FlashAttention. Each query keeps its highest score, its sum of weights and its weighted sum
of values, and takes in one run of keys at a time. Scores are in base 2. Nothing here checks an index.
"""

import inspect
import math
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numba
import numpy as np
import torch
from numba import carray, types

from oracle.targets.torch.attention import simd
from oracle.targets.torch.attention.simd import largest, load, maximum, multiply_add, prefetch, store, sums, zeros
from oracle.types.hashing import digest

_QUERIES_AT_ONCE, _KEYS_AT_ONCE = 48, 256
"""The scores of this many fit in the processor's cache."""
_VALUES_AT_ONCE = 8
_FLOATS_IN_A_CACHE_LINE = 16
_FLOATS_IN_A_REGISTER = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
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
    lanes = math.gcd(size, _FLOATS_IN_A_REGISTER)
    # Three queries' sums of this width take up to twelve registers.
    width = max(count * lanes for count in range(1, 5) if size % (count * lanes) == 0)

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
            _aligned_zeros(*shape, size),
            np.zeros(shape, np.float32),
            np.zeros(shape, np.float32),
            _aligned_zeros(*shape, size),
            _aligned_zeros(*shape, _KEYS_AT_ONCE + 16),  # rows a power of two apart would share cache sets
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
                    low, high = place * sharers, after * sharers
                    _score(state, low, high, pool, run, zeros(lanes), lanes)
                    for head in range(heads):
                        _prefetch(pool, run, 0, _VALUES_AT_ONCE, 1, head)
                        for each in range(low, high):
                            _weigh(state, head, each, len(run), size, cap)
                    _mix(state, low, high, pool, run, zeros(width), width)
            _finish(state, output, block)

    # Numba names its files and symbols after this, and two processes may compile different sizes at once.
    # It notices a change to this file alone, so the name also holds a checksum of the vector operations.
    attend.__qualname__ = f"attend_{size}_{lanes}_{digest(inspect.getsource(simd))}"
    signature = types.void(types.int64, types.int64, types.CPointer(types.voidptr))
    return numba.cfunc(signature, cache=True, **_OPTIONS)(attend)


@_inlined
def _aligned_zeros(heads: int, queries: int, length: int) -> Any:
    """Returns zeros that start at a cache line, since a load that spans two lines is slower."""
    spare = np.zeros(heads * queries * length + _FLOATS_IN_A_CACHE_LINE, np.float32)
    start = -np.intp(spare.ctypes.data) // spare.itemsize % _FLOATS_IN_A_CACHE_LINE
    return spare[start : start + heads * queries * length].reshape(heads, queries, length)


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
def _score(state: _Softmax, start: int, stop: int, pool: Any, run: Any, zero: Any, lanes: int) -> None:
    """Scores a range of the queries against a run of slots. Beyond the last slot, it repeats that one."""
    (_, _, heads, size), last, query, scores = pool.shape, len(run) - 1, state.query, state.scores
    for first in range(0, len(run), 4):
        slots = run[first], run[min(first + 1, last)], run[min(first + 2, last)], run[min(first + 3, last)]
        for head in range(heads):
            _prefetch(pool, run, first + 4, 4, 0, head)
            for each in range(start, stop, 3):
                # Twelve sums at once fill the registers, and each load serves several of them.
                a = b = c = zero, zero, zero, zero
                for index in range(0, size, lanes):
                    keys = _four_keys(pool, slots, head, index, zero)
                    a = _plus_products(a, load(query, (head, each, index), zero), keys)
                    b = _plus_products(b, load(query, (head, each + 1, index), zero), keys)
                    c = _plus_products(c, load(query, (head, each + 2, index), zero), keys)
                found = sums((a, b, c, c))  # the fourth only makes their number a power of two
                for place in range(3):
                    store(scores, (head, each + place, first), found[place])


@_inlined
def _four_keys(pool: Any, slots: _Four, head: int, index: int, like: Any) -> _Four:
    return (
        load(pool, (slots[0], 0, head, index), like),
        load(pool, (slots[1], 0, head, index), like),
        load(pool, (slots[2], 0, head, index), like),
        load(pool, (slots[3], 0, head, index), like),
    )


@_inlined
def _plus_products(so_far: _Four, query: Any, keys: _Four) -> _Four:
    return (
        multiply_add(query, keys[0], so_far[0]),
        multiply_add(query, keys[1], so_far[1]),
        multiply_add(query, keys[2], so_far[2]),
        multiply_add(query, keys[3], so_far[3]),
    )


@_inlined
def _mix(state: _Softmax, start: int, stop: int, pool: Any, run: Any, like: Any, width: int) -> None:
    """Adds a run's weighted values to the sums of a range of the queries."""
    (_, _, heads, size), weights, mixed = pool.shape, state.scores, state.mixed
    for first in range(0, len(run), _VALUES_AT_ONCE):
        after = min(first + _VALUES_AT_ONCE, len(run))
        for head in range(heads):
            _prefetch(pool, run, after, _VALUES_AT_ONCE, 1, head)
            for index in range(0, size, width):
                for each in range(start, stop, 3):
                    a = load(mixed, (head, each, index), like)
                    b = load(mixed, (head, each + 1, index), like)
                    c = load(mixed, (head, each + 2, index), like)
                    # An unsigned index needs no test for a negative one.
                    for key in range(np.uintp(first), np.uintp(after)):
                        value = load(pool, (run[key], 1, head, index), like)
                        a = multiply_add(weights[np.uintp(head), np.uintp(each), key], value, a)
                        if each + 1 < stop:
                            b = multiply_add(weights[np.uintp(head), np.uintp(each + 1), key], value, b)
                            c = multiply_add(weights[np.uintp(head), np.uintp(each + 2), key], value, c)
                    store(mixed, (head, each, index), a)
                    store(mixed, (head, each + 1, index), b)
                    # A query beyond the range belongs to a row that does not read these slots.
                    if each + 2 < stop:
                        store(mixed, (head, each + 2, index), c)


@_inlined
def _prefetch(pool: Any, run: Any, first: int, count: int, side: int, head: int) -> None:
    """Asks for keys (side 0) or values (side 1). The slots are scattered, so the processor cannot guess the next."""
    for key in range(first, min(first + count, len(run))):
        for index in range(0, pool.shape[3], _FLOATS_IN_A_CACHE_LINE):
            prefetch(pool, (run[key], side, head, index))


@_inlined
def _weigh(state: _Softmax, head: int, each: int, keys: int, size: int, cap: np.float32) -> None:
    """Turns a query's scores into weights, and rescales its sums to its new highest score."""
    scores = state.scores[head, each]
    if cap:
        for key in range(keys):
            scores[key] = np.tanh(scores[key] / (cap * _LOG2_E)) * cap * _LOG2_E
    # The scores are padded to whole vectors, so that no loop has a remainder.
    padded, total = keys + -keys % _FLOATS_IN_A_CACHE_LINE, _ZERO
    for key in range(keys, padded):
        scores[key] = -np.inf
    line = load(scores, (0,), zeros(_FLOATS_IN_A_CACHE_LINE))
    for key in range(_FLOATS_IN_A_CACHE_LINE, padded, _FLOATS_IN_A_CACHE_LINE):
        line = maximum(line, load(scores, (key,), line))
    highest = max(state.highest[head, each], largest(line))  # a NaN may be overlooked, but it reaches its own weight
    for key in range(padded):
        scores[key] = _exp2(scores[key] - highest)
        total += scores[key]
    kept = _exp2(state.highest[head, each] - highest)
    state.highest[head, each], state.total[head, each] = highest, state.total[head, each] * kept + total
    for index in range(size):
        state.mixed[head, each, index] *= kept


@_inlined
def _exp2(power: Any) -> Any:
    """Two to a power that is at most 0. The C library's function cannot be vectorised."""
    whole = np.floor(power + np.float32(0.5)) if power > -126 else np.float32(-127)
    rest, series = np.float32(0) if power <= -126 else power - whole, _ZERO
    for coefficient in _EXP2_SERIES:
        series = series * rest + coefficient
    # These bits are those of 2 ** whole, or of zero for -127.
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)

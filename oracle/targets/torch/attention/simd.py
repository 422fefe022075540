"""Vectors of float32 for Numba, which otherwise keeps a loop's sums in memory and never uses 512-bit registers.

LLVM maps a vector of any length onto the processor's registers. Nothing here checks an index.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

_Typed = tuple[Any, Callable[..., Any]]
"""A signature, and the function that emits the code."""
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


def _intrinsic(function: Callable[..., _Typed]) -> Any:
    return extending.intrinsic(prefer_literal=True)(function)


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, length: int) -> None:
        self.in_llvm = ir.VectorType(_FLOAT, length)
        super().__init__(f"float32x{length}")


@extending.register_model(_Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, kind.in_llvm)


@_intrinsic
def zeros(_: Any, length: Any) -> _Typed:
    """Returns a vector of zeros. Its length must be known when the code is compiled."""
    kind = _Vector(length.literal_value)
    return kind(length), lambda *_: kind.in_llvm(None)


@_intrinsic
def load(_: Any, array: Any, index: Any, like: Any) -> _Typed:
    """Reads a vector as long as `like`, which starts at this index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments, like.in_llvm), align=4)

    return like(array, index, like), emit


@_intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments, vector.in_llvm), align=4)

    return types.void(array, index, vector), emit


@_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, signature, arguments, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
        # The flags ask for a read, into every level of the cache, of data and not of code.
        flags = _INT(0), _INT(3), _INT(1)
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind), [pointer, *flags])

    return types.void(array, index), emit


@_intrinsic
def multiply_add(_: Any, factor: Any, vector: Any, addend: Any) -> _Typed:
    """Returns `factor * vector + addend`. The factor is a vector or one number."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second, third = arguments
        if factor != vector:
            first = builder.insert_element(second, first, _INT(0))
            first = _shuffle(builder, first, first, [0] * second.type.count)
        return builder.fadd(builder.fmul(first, second, flags=["contract"]), third, flags=["contract"])

    return vector(factor, vector, addend), emit


@_intrinsic
def maximum(_: Any, first: Any, second: Any) -> _Typed:
    return first(first, second), lambda context, builder, signature, arguments: _larger(builder, *arguments)


@_intrinsic
def largest(_: Any, vector: Any) -> _Typed:
    """Returns a vector's largest element, and may overlook a NaN. The length must be a power of two."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (rest,) = arguments
        while (length := rest.type.count) > 1:
            halves = range(length // 2), range(length // 2, length)
            rest = _larger(builder, *(_shuffle(builder, rest, rest, half) for half in halves))
        return builder.extract_element(rest, _INT(0))

    return types.float32(vector), emit


@_intrinsic
def sums(_: Any, rows: Any) -> _Typed:
    """Takes tuples of vectors, and returns for each tuple one vector of their sums. All lengths are powers of two.

    Summing them all at once keeps every register full.
    """
    count = len(rows[0])

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        tuples = cgutils.unpack_tuple(builder, *arguments)
        parts = [each for row in tuples for each in cgutils.unpack_tuple(builder, row)]
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [_shuffle(builder, *pair, both) for pair in zip(parts[::2], parts[1::2], strict=True)]
        (whole,) = parts
        while (length := whole.type.count) > count * len(rows):
            whole = builder.fadd(*(_shuffle(builder, whole, whole, range(odd, length, 2)) for odd in (0, 1)))
        found = [_shuffle(builder, whole, whole, range(start, start + count)) for start in range(0, length, count)]
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(_Vector(count), len(rows))(rows), emit


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _shuffle(builder: Any, first: Any, second: Any, places: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(list(places)))


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any, target: Any) -> Any:
    """The first two arguments are an array and a tuple of indices."""
    kind, index = signature.args[:2]
    given = zip(cgutils.unpack_tuple(builder, arguments[1]), index, strict=True)
    indices = [context.cast(builder, value, its_kind, types.intp) for value, its_kind in given]
    array = context.make_array(kind)(context, builder, arguments[0])
    return builder.bitcast(cgutils.get_item_pointer(context, builder, kind, array, indices), target.as_pointer())

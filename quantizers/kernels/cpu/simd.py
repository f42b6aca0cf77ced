"""A vector of float32 for numba, which LLVM keeps in whatever vector registers the CPU has.

Left to vectorize the rounding loop by itself, it sends every partial sum through memory.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

LANES = 64
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_BITS = ir.VectorType(ir.IntType(32), LANES)


class _Lanes(types.Type):
    pass


_lanes = _Lanes("lanes")


@register_model(_Lanes)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _row(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    table = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(builder.bitcast(table.data, _VECTOR.as_pointer()), [values[1]])


@intrinsic
def load(_: Any, table: Any, row: Any) -> Any:
    """A row of a contiguous float32 table with LANES columns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_row(context, builder, signature, values), align=4)

    return _lanes(table, types.intp), emit


@intrinsic
def store(_: Any, table: Any, row: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _row(context, builder, signature, values), align=4)

    return types.void(table, types.intp, _lanes), emit


def _repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _BITS(None))


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """The number in every lane."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _repeated(builder, values[0])

    return _lanes(types.float32), emit


@intrinsic
def spread_bits(_: Any, bits: Any) -> Any:
    """A mask for `&` and `|`."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _repeated(builder, builder.bitcast(values[0], ir.FloatType()))

    return _lanes(types.int32), emit


@intrinsic
def bits_as_number(_: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.sitofp(builder.bitcast(values[0], _BITS), _VECTOR)

    return _lanes(_lanes), emit


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a < b, and `otherwise` in the rest, those with a NaN included."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values[:2]), *values[2:])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit


@numba.njit(inline="always")
def minimum(a: Any, b: Any) -> Any:
    return if_less(a, b, a, b)


@intrinsic
def rint(_: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        kind, name = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.rint.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return _lanes(_lanes), emit


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
            if instruction.startswith("f"):
                return getattr(builder, instruction)(*values, flags=["contract"])
            bits = (builder.bitcast(value, _BITS) for value in values)
            return builder.bitcast(getattr(builder, instruction)(*bits), _VECTOR)

        return _lanes(_lanes, _lanes), emit

    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _lanes else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
_define(operator.and_, "and_")
_define(operator.or_, "or_")


@numba.njit(inline="always")
def new_table(rows: int) -> NDArray[np.float32]:
    """[rows, LANES], starting on a cache line: a load across two takes twice as long."""
    room = np.empty(rows * LANES + 16, np.float32)
    skip = -np.int64(room.ctypes.data) % 64 // 4
    return room[skip : skip + rows * LANES].reshape(rows, LANES)


@numba.njit(inline="always")
def by_lane(matrix: NDArray[np.float32], first: int) -> NDArray[np.float32]:
    """LANES rows from `first` on, transposed. Past the end, the last row repeats."""
    table = new_table(matrix.shape[1])
    for lane in range(LANES):
        row = min(first + lane, len(matrix) - 1)
        for j in range(len(table)):
            table[j, lane] = matrix[row, j]
    return table

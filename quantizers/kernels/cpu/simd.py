"""This module gives numba a SIMD vector of `LANES` float32 values, with arithmetic operators.

LLVM keeps it in whatever vector registers the CPU has. When LLVM vectorizes the column loop by
itself, it sends every partial sum through memory.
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
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _row_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    vectors = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(builder.bitcast(vectors.data, _VECTOR.as_pointer()), [values[1]])


@intrinsic
def load(_: Any, vectors: Any, row: Any) -> Any:
    """Load a row of a contiguous float32 array with `LANES` columns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_row_pointer(context, builder, signature, values), align=4)

    return _lanes(vectors, types.intp), emit


@intrinsic
def store(_: Any, vectors: Any, row: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _row_pointer(context, builder, signature, values), align=4)

    return types.void(vectors, types.intp, _lanes), emit


def _emit_splat(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _BITS(None))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Return a vector with the number in every lane."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _emit_splat(builder, values[0])

    return _lanes(types.float32), emit


@intrinsic
def splat_bits(_: Any, bits: Any) -> Any:
    """Return a vector with these 32 bits in every lane, as a mask for `&` and `|`."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _emit_splat(builder, builder.bitcast(values[0], ir.FloatType()))

    return _lanes(types.int32), emit


@intrinsic
def bits_to_float(_: Any, vector: Any) -> Any:
    """Read each lane's bits as an int32, and convert that to a float."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.sitofp(builder.bitcast(values[0], _BITS), _VECTOR)

    return _lanes(_lanes), emit


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where a < b, and `otherwise` in the rest, including NaNs."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values[:2]), *values[2:])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit


@numba.njit(inline="always")
def minimum(a: Any, b: Any) -> Any:
    return if_less(a, b, a, b)


@intrinsic
def rint(_: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        function_type, name = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.rint.v{LANES}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, values)

    return _lanes(_lanes), emit


def _define_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
            if instruction.startswith("f"):
                return getattr(builder, instruction)(*values, flags=["contract"])
            bits = (builder.bitcast(value, _BITS) for value in values)
            return builder.bitcast(getattr(builder, instruction)(*bits), _VECTOR)

        return _lanes(_lanes, _lanes), emit

    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _lanes else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")


@numba.njit(inline="always")
def new_vectors(rows: int) -> NDArray[np.float32]:
    """Allocate [rows, LANES] aligned to a cache line. A load across two takes twice as long."""
    buffer = np.empty(rows * LANES + 16, np.float32)
    skip = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[skip : skip + rows * LANES].reshape(rows, LANES)


@numba.njit(inline="always")
def load_tile(matrix: NDArray[np.float32], first: int) -> NDArray[np.float32]:
    """Return `LANES` rows from `first` on, one in each lane. Past the end, the last repeats."""
    vectors = new_vectors(matrix.shape[1])
    for lane in range(LANES):
        row = min(first + lane, len(matrix) - 1)
        for j in range(len(vectors)):
            vectors[j, lane] = matrix[row, j]
    return vectors

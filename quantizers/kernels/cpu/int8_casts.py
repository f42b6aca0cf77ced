"""These kernels quantize a matmul's operands to int8, and scale its int32 sums back to floats.

A float matrix of the type `Bits` comes from `bits_of`.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from quantizers.kernels.cpu.jit import Floats, inline, kernel, strict_kernel, subroutine
from quantizers.kernels.cpu.mixed_matmul import to_float32

Bits = NDArray[Any]
Int8s = NDArray[np.int8]
# A thread takes this many rows at a time.
TILE_ROWS = 64
# The Hadamard transform stops where its butterflies would be too short for a SIMD vector.
MIN_BUTTERFLY = 8


@inline
def magnitude(value: np.float32) -> np.int32:
    """Return the bits of |value|. They sort as floats do, and an integer maximum vectorizes."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)


@inline
def _to_int8(value: np.float32) -> np.int8:
    return np.int8(np.int32(np.rint(value)))


@kernel
def column_statistics(matrix: Bits, weights: Floats) -> tuple[Floats, Floats]:
    """Return each column's largest magnitude and sum of squares, for each tile of weighted rows."""
    rows, columns = matrix.shape
    peaks = np.zeros(((rows + TILE_ROWS - 1) // TILE_ROWS, columns), np.float32)
    squares = np.zeros_like(peaks)
    for tile in numba.prange(len(peaks)):
        peak, square = peaks[tile], squares[tile]
        for row in range(tile * TILE_ROWS, min(tile * TILE_ROWS + TILE_ROWS, rows)):
            values, weight = matrix[row], weights[row]
            for j in range(columns):
                size = abs(to_float32(values[j]) * weight)
                peak[j] = size if size > peak[j] else peak[j]
                square[j] += size * size
    return peaks, squares


@kernel
def scale_to_int8(matrix: Bits, weights: Floats, factors: Floats, out: Int8s) -> None:
    """Round a matrix to int8, after multiplying its rows by `weights` and columns by `factors`."""
    for row in numba.prange(len(matrix)):
        values, codes, weight = matrix[row], out[row], weights[row]
        for j in range(len(values)):
            codes[j] = _to_int8(to_float32(values[j]) * weight * factors[j])


@inline
def _butterflies(a: Floats, b: Floats, c: Floats, d: Floats) -> None:
    for j in range(len(a)):
        p, q, r, s = a[j] + b[j], a[j] - b[j], c[j] + d[j], c[j] - d[j]
        a[j], b[j], c[j], d[j] = p + r, q + s, p - r, q - s


@subroutine
def rotate(values: Bits, factors: Floats, rotated: Floats) -> int:
    """Store in `rotated` a Hadamard transform of values · factors, which spreads outliers out.

    The transform is not normalized. Return the factor by which it grows the norm.
    """
    for j in range(len(rotated)):
        rotated[j] = to_float32(values[j]) * factors[j]
    span, gain = len(rotated), 1
    while span % 4 == 0 and span >= 4 * MIN_BUTTERFLY:
        n = span // 4
        for at in range(0, len(rotated), span):
            part = rotated[at : at + span]
            _butterflies(part[:n], part[n : 2 * n], part[2 * n : 3 * n], part[3 * n :])
        span, gain = n, 2 * gain
    return gain


@kernel
def rotate_to_int8(matrix: Bits, factors: Floats, out: Int8s) -> Floats:
    """Rotate each row and quantize it to int8. Return the rows' steps."""
    rows, columns = matrix.shape
    steps = np.empty(rows, np.float32)
    for tile in numba.prange((rows + TILE_ROWS - 1) // TILE_ROWS):
        rotated = np.empty(columns, np.float32)
        for row in range(tile * TILE_ROWS, min(tile * TILE_ROWS + TILE_ROWS, rows)):
            gain = rotate(matrix[row], factors, rotated)
            codes, largest = out[row], np.int32(0)
            for j in range(columns):
                largest = np.int32(max(largest, magnitude(rotated[j])))
            peak = np.int32(largest).view(np.float32)
            factor = np.float32(127 / peak if peak > 1e-30 else 0)
            for j in range(columns):
                codes[j] = _to_int8(rotated[j] * factor)
            steps[row] = peak / (127 * gain)
    return steps


@strict_kernel
def scale_sums(sums: Bits, row_steps: Floats, steps: Floats, out: Bits) -> None:
    """Multiply the sums by both operands' steps into `out`, which is float32 or bfloat16."""
    for row in numba.prange(len(sums)):
        row_sums, values, row_step = sums[row], out[row], row_steps[row]
        for j in range(len(row_sums)):
            value = np.float32(row_sums[j]) * row_step * steps[j]
            if out.itemsize == 2:
                values[j] = np.uint16((np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> 16)
            else:
                values[j] = value

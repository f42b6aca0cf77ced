"""The operands of a product as bytes, and its sums as floats. Floats are as from `bits_of`."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from quantizers.kernels.cpu.rounding import Floats, inline, kernel, step_of_kernel
from quantizers.kernels.cpu.widening import widen

Bits = NDArray[Any]
Bytes = NDArray[np.int8]
# Rows that one thread takes together.
RUN = 64
# Butterflies stop where their runs would be too short for a vector.
SHORTEST_RUN = 8


@inline
def magnitude(value: np.float32) -> np.int32:
    """Ordered as |value| is. Unlike floats, integers have a maximum that vectorizes."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)


@inline
def _byte(value: np.float32) -> np.int8:
    return np.int8(np.int32(np.rint(value)))


@kernel
def column_statistics(matrix: Bits, weights: Floats) -> tuple[Floats, Floats]:
    """For each run of rows, which are multiplied by `weights`: the columns' peaks and energies."""
    rows, columns = matrix.shape
    peaks = np.zeros(((rows + RUN - 1) // RUN, columns), np.float32)
    energies = np.zeros_like(peaks)
    for run in numba.prange(len(peaks)):
        peak, energy = peaks[run], energies[run]
        for row in range(run * RUN, min(run * RUN + RUN, rows)):
            values, weight = matrix[row], weights[row]
            for j in range(columns):
                size = abs(widen(values[j]) * weight)
                peak[j] = size if size > peak[j] else peak[j]
                energy[j] += size * size
    return peaks, energies


@kernel
def scaled_bytes(matrix: Bits, weights: Floats, factors: Floats, out: Bytes) -> None:
    """`weights` multiply the rows, and `factors` the columns."""
    for row in numba.prange(len(matrix)):
        values, codes, weight = matrix[row], out[row], weights[row]
        for j in range(len(values)):
            codes[j] = _byte(widen(values[j]) * weight * factors[j])


@inline
def _butterflies(a: Floats, b: Floats, c: Floats, d: Floats) -> None:
    for j in range(len(a)):
        p, q, r, s = a[j] + b[j], a[j] - b[j], c[j] + d[j], c[j] - d[j]
        a[j], b[j], c[j], d[j] = p + r, q + s, p - r, q - s


@step_of_kernel
def rotate(values: Bits, factors: Floats, mixed: Floats) -> int:
    """A Hadamard transform of values · factors, which spreads a few large ones over many places.

    Returns by how much it grows them.
    """
    for j in range(len(mixed)):
        mixed[j] = widen(values[j]) * factors[j]
    span, growth = len(mixed), 1
    while span % 4 == 0 and span >= 4 * SHORTEST_RUN:
        n = span // 4
        for at in range(0, len(mixed), span):
            part = mixed[at : at + span]
            _butterflies(part[:n], part[n : 2 * n], part[2 * n : 3 * n], part[3 * n :])
        span, growth = n, 2 * growth
    return growth


@kernel
def rotated_bytes(matrix: Bits, factors: Floats, out: Bytes) -> Floats:
    """Each row through `rotate`, and rounded. Returns the rows' steps."""
    rows, columns = matrix.shape
    steps = np.empty(rows, np.float32)
    for run in numba.prange((rows + RUN - 1) // RUN):
        mixed = np.empty(columns, np.float32)
        for row in range(run * RUN, min(run * RUN + RUN, rows)):
            growth, codes, largest = rotate(matrix[row], factors, mixed), out[row], np.int32(0)
            for j in range(columns):
                largest = np.int32(max(largest, magnitude(mixed[j])))
            peak = np.int32(largest).view(np.float32)
            factor = np.float32(127 / peak if peak > 1e-30 else 0)
            for j in range(columns):
                codes[j] = _byte(mixed[j] * factor)
            steps[row] = peak / (127 * growth)
    return steps


@kernel
def scaled_sums(sums: Bits, row_steps: Floats, steps: Floats, out: Bits) -> None:
    """`out` is float32 or bfloat16."""
    for row in numba.prange(len(sums)):
        found, values, row_step = sums[row], out[row], row_steps[row]
        for j in range(len(found)):
            value = np.float32(found[j]) * steps[j] * row_step
            if out.itemsize == 2:
                values[j] = np.uint16((np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> 16)
            else:
                values[j] = value

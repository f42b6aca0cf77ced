"""This is an int8 matmul for CPUs that have AVX2 but no VNNI.

AVX2's `vpmaddubsw` multiplies int8 values in pairs, and adds each pair into 16 bits. Libraries
widen every such sum to 32 bits with a second multiplication (`vpmaddwd`). Here eight sums are added
up first. Nothing can overflow, because each row's step is chosen so that the magnitudes of a pair
add up to at most 128, and the 16 values that meet in one sum have a norm of at most √32767.

A packed matrix is [panels, chunks, DEPTH, PANEL] words of four int8 values. A panel is PANEL rows,
and a chunk is CHUNK columns.
"""

from itertools import product
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from quantizers.kernels.cpu.int8_casts import Bits, magnitude, rotate
from quantizers.kernels.cpu.jit import Floats, inline, kernel, strict_kernel, subroutine
from quantizers.kernels.cpu.mixed_matmul import to_float32

Words = NDArray[np.int32]
PANEL, DEPTH = 16, 8
CHUNK = 4 * DEPTH
MAX_NORM = 179  # √32767 is 181, and rounding adds up to 2.
# This much of the right operand stays in the L2 cache while the left one is read through.
CACHED_PANELS, CACHED_CHUNKS = 4, 96
# An XOR with this (0x80808080) adds 128 to each int8, since the left operand must be unsigned.
LIFT = -0x7F7F7F80

_INT = ir.IntType(32)
_BYTES, _SHORTS, _WORDS = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))


@subroutine
def _pack_row(values: Floats, buffer: Floats, out: Words, row: int) -> np.float32:
    """Quantize one row to int8 into the panel `out`, and return its step.

    Any column order works if both operands share it, so this takes the order that vectorizes.
    """
    chunks = len(values) // CHUNK
    parts = values.reshape(CHUNK, chunks)
    max_pair, max_square = np.int32(0), np.int32(0)
    # Scale the row so that no pair's magnitudes add up to more than 127.
    for pairs in values.reshape(2, 2, DEPTH * chunks):
        for j in range(DEPTH * chunks):
            max_pair = np.int32(max(max_pair, magnitude(abs(pairs[0, j]) + abs(pairs[1, j]))))
    peak = np.int32(max_pair).view(np.float32)
    factor = np.float32(127 / peak if peak > 1e-30 else 0)
    # Shrink it further if the values of any 16-bit sum have too large a norm.
    for half in range(2):
        buffer[:] = 0
        for at in range(half * CHUNK // 2, (half + 1) * CHUNK // 2):
            for c in range(chunks):
                buffer[c] += (parts[at, c] * factor) * (parts[at, c] * factor)
        for value in buffer:
            max_square = np.int32(max(max_square, magnitude(value)))
    factor *= np.float32(min(1, MAX_NORM / np.sqrt(np.int32(max_square).view(np.float32))))
    # Round, and pack four values into each word.
    words = buffer.view(np.int32)
    for depth in range(DEPTH):
        words[:] = 0
        for place in range(4):
            part, shift = parts[place * DEPTH + depth], np.int32(8 * place)
            for c in range(chunks):
                words[c] |= np.int32((np.int32(np.rint(part[c] * factor)) & 255) << shift)
        for c in range(chunks):
            out[c, depth, row] = words[c]
    return np.float32(1 / factor if factor else 0)


@kernel
def pack_rotated(matrix: Bits, factors: Floats, out: Words) -> Floats:
    """Do what `rotate_to_int8` does, but into a packed matrix."""
    steps = np.empty(len(matrix), np.float32)
    for panel in numba.prange(len(out)):
        rotated = np.zeros(out.shape[1] * CHUNK, np.float32)
        buffer = np.empty(out.shape[1], np.float32)
        for row in range(panel * PANEL, min(panel * PANEL + PANEL, len(matrix))):
            gain = rotate(matrix[row], factors, rotated[: len(factors)])
            steps[row] = _pack_row(rotated, buffer, out[panel], row % PANEL) / gain
    return steps


@kernel
def pack_channels(tokens: Bits, weights: Floats, out: Words) -> Floats:
    """Pack tokensᵀ, with each token multiplied by its weight. Return the channels' steps."""
    steps = np.empty(tokens.shape[1], np.float32)
    for panel in numba.prange(len(out)):
        first, length = panel * PANEL, out.shape[1] * CHUNK
        count, buffer = min(PANEL, len(steps) - first), np.empty(out.shape[1], np.float32)
        # The padding makes the rows fall in different cache sets.
        rows = np.zeros((PANEL, length + 16), np.float32)
        for token in range(len(tokens)):
            values = tokens[token, first:]
            for row in range(count):
                rows[row, token] = to_float32(values[row]) * weights[token]
        for row in range(count):
            steps[first + row] = _pack_row(rows[row][:length], buffer, out[panel], row)
    return steps


def _at(builder: Any, pointer: Any, index: int, ir_type: Any) -> Any:
    """Return the address of element `index`, reading `pointer` as an array of `ir_type`."""
    return builder.gep(builder.bitcast(pointer, ir_type.as_pointer()), [_INT(index)])


def _pmadd(builder: Any, name: str, a: Any, b: Any, result: Any) -> Any:
    ir_type = ir.FunctionType(result, [a.type, b.type])
    function = cgutils.get_or_insert_function(
        builder.module, ir_type, f"llvm.x86.avx2.pmadd.{name}"
    )
    return builder.call(function, [a, b])


def _add_chunk(builder: Any, left: Any, right: Any, biases: Any, tile: Any) -> None:
    """Add a chunk's products to four rows of the tile. The 16-bit sums wrap, but end in range."""
    cells = list(product(range(4), range(2)))
    sums = {(i, j): builder.load(_at(builder, biases, j, _SHORTS), align=2) for i, j in cells}
    for depth, (i, j) in product(range(DEPTH), cells):
        if j == 0:
            word = builder.load(_at(builder, left, depth * PANEL + i, _INT))
            one = builder.insert_element(_WORDS(None), word, _INT(0))
            a = builder.bitcast(builder.shuffle_vector(one, one, _WORDS(None)), _BYTES)
        if (i, j) == (0, 0):
            b = [builder.load(_at(builder, right, 2 * depth + k, _BYTES), align=4) for k in (0, 1)]
        total = builder.add(sums[i, j], _pmadd(builder, "ub.sw", a, b[j], _SHORTS))
        # Without this empty instruction, LLVM reorders the additions until the registers run out.
        sums[i, j] = builder.asm(ir.FunctionType(_SHORTS, [_SHORTS]), "", "=x,0", [total], True)
    for i, j in cells:
        place = _at(builder, tile, 2 * i + j, _WORDS)
        wide = _pmadd(builder, "wd", sums[i, j], _SHORTS([1] * 16), _WORDS)
        builder.store(builder.add(builder.load(place, align=4), wide), place, align=4)


@intrinsic
def _add_panels(_: Any, left: Any, right: Any, biases: Any, tile: Any, chunks: Any) -> Any:
    """Add the product of two panels, over `chunks` chunks, to a PANEL × PANEL tile."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = zip(signature.args[:4], values, strict=False)
        left, right, biases, tile = (
            context.make_array(t)(context, builder, v).data for t, v in arrays
        )

        def advance(pointer: Any, loop: Any, stride: int) -> Any:
            return builder.gep(pointer, [builder.mul(loop.index, loop.index.type(stride))])

        with (
            cgutils.for_range(builder, values[4]) as chunk,
            cgutils.for_range(builder, _INT(PANEL // 4)) as rows,
        ):
            a, b = (advance(side, chunk, DEPTH * PANEL) for side in (left, right))
            sums = advance(tile, rows, 4 * PANEL)
            _add_chunk(builder, advance(a, rows, 4), b, advance(biases, chunk, 2 * PANEL), sums)

    return types.void(left, right, biases, tile, types.intp), emit


@inline
def _sum_biases(panel: Words, out: NDArray[np.int16]) -> None:
    """Store the start value of each 16-bit sum, which cancels the 128 added to the left operand."""
    pairs = panel.view(np.int16)
    for chunk in range(len(panel)):
        for lane in range(2 * PANEL):
            total = np.int16(0)
            for depth in range(DEPTH):
                pair = pairs[chunk, depth, lane]
                total = np.int16(total + np.int8(pair) + (pair >> 8))
            out[chunk, lane] = -128 * total


@strict_kernel
def packed_matmul(
    unsigned: Words, right: Words, row_steps: Floats, steps: Floats, out: Floats
) -> None:
    """Store left · rightᵀ in `out`, where `unsigned` is left ^ `LIFT`."""
    chunks = right.shape[1]
    passes = (chunks + CACHED_CHUNKS - 1) // CACHED_CHUNKS
    for run in numba.prange((len(right) + CACHED_PANELS - 1) // CACHED_PANELS):
        first = np.int64(run) * CACHED_PANELS
        panels = right[first : first + CACHED_PANELS]
        biases = np.empty((CACHED_PANELS, CACHED_CHUNKS, 2 * PANEL), np.int16)
        tiles = np.zeros((len(unsigned), len(panels), PANEL, PANEL), np.int32)
        for part in range(passes):
            start, stop = part * chunks // passes, (part + 1) * chunks // passes
            for b in range(len(panels)):
                _sum_biases(panels[b][start:stop], biases[b])
            for a in range(len(unsigned)):
                for b in range(len(panels)):
                    sides = unsigned[a, start], panels[b, start]
                    _add_panels(*sides, biases[b], tiles[a, b], stop - start)
        for row in range(len(out)):
            for b in range(len(panels)):
                sums, at = tiles[row // PANEL, b, row % PANEL], (first + b) * PANEL
                values, col_steps = out[row, at:], steps[at : at + PANEL]
                for j in range(len(col_steps)):
                    values[j] = np.float32(sums[j]) * row_steps[row] * col_steps[j]

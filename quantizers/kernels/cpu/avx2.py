"""Products of bytes on a CPU with AVX2 and no VNNI.

AVX2 multiplies bytes in pairs, into 16 bits. Libraries widen every such sum, by a second
multiplication. Here eight are added up first. Nothing can overflow, because a row's step keeps the
sizes of a pair within 128, and the length of the 16 bytes that meet in one sum within √32767.

A packed matrix is [panels, chunks, DEPTH, PANEL] words of four bytes, where a panel is PANEL rows.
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

from quantizers.kernels.cpu.narrowing import Bits, magnitude, rotate
from quantizers.kernels.cpu.rounding import Floats, inline, kernel, step_of_kernel
from quantizers.kernels.cpu.widening import widen

Words = NDArray[np.int32]
PANEL, DEPTH = 16, 8
CHUNK = 4 * DEPTH
LONGEST = 179  # rounding adds up to 2
# So much of the right side stays in the second cache, while the left passes by.
CACHED_PANELS, CACHED_CHUNKS = 4, 96
# The left side is made unsigned by adding 128 to each byte.
LIFT = -0x7F7F7F80

_INT = ir.IntType(32)
_BYTES, _SHORTS, _WORDS = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))


@step_of_kernel
def _pack_row(values: Floats, room: Floats, out: Words, row: int) -> np.float32:
    """Returns the step. Any order of the columns will do, so it takes the one that vectorizes."""
    chunks = len(values) // CHUNK
    parts, largest, longest = values.reshape(CHUNK, chunks), np.int32(0), np.int32(0)
    for pairs in values.reshape(2, 2, DEPTH * chunks):
        for j in range(DEPTH * chunks):
            largest = np.int32(max(largest, magnitude(abs(pairs[0, j]) + abs(pairs[1, j]))))
    peak = np.int32(largest).view(np.float32)
    factor = np.float32(127 / peak if peak > 1e-30 else 0)
    for half in range(2):
        room[:] = 0
        for at in range(half * CHUNK // 2, (half + 1) * CHUNK // 2):
            for c in range(chunks):
                room[c] += (parts[at, c] * factor) * (parts[at, c] * factor)
        for value in room:
            longest = np.int32(max(longest, magnitude(value)))
    factor *= np.float32(min(1, LONGEST / np.sqrt(np.int32(longest).view(np.float32))))
    words = room.view(np.int32)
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
def packed_rotated(matrix: Bits, factors: Floats, out: Words) -> Floats:
    """As `narrowing.rotated_bytes`."""
    steps = np.empty(len(matrix), np.float32)
    for panel in numba.prange(len(out)):
        mixed, room = np.zeros(out.shape[1] * CHUNK, np.float32), np.empty(out.shape[1], np.float32)
        for row in range(panel * PANEL, min(panel * PANEL + PANEL, len(matrix))):
            growth = rotate(matrix[row], factors, mixed[: len(factors)])
            steps[row] = _pack_row(mixed, room, out[panel], row % PANEL) / growth
    return steps


@kernel
def packed_channels(tokens: Bits, weights: Floats, out: Words) -> Floats:
    """The transpose, with each token multiplied by its weight."""
    steps = np.empty(tokens.shape[1], np.float32)
    for panel in numba.prange(len(out)):
        first, length = panel * PANEL, out.shape[1] * CHUNK
        count, room = min(PANEL, len(steps) - first), np.empty(out.shape[1], np.float32)
        rows = np.zeros((PANEL, length + 16), np.float32)  # so that rows fall in different sets
        for token in range(len(tokens)):
            values = tokens[token, first:]
            for row in range(count):
                rows[row, token] = widen(values[row]) * weights[token]
        for row in range(count):
            steps[first + row] = _pack_row(rows[row][:length], room, out[panel], row)
    return steps


def _at(builder: Any, pointer: Any, index: int, kind: Any) -> Any:
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [_INT(index)])


def _pairs(builder: Any, name: str, a: Any, b: Any, result: Any) -> Any:
    kind = ir.FunctionType(result, [a.type, b.type])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.pmadd.{name}")
    return builder.call(function, [a, b])


def _add_chunk(builder: Any, left: Any, right: Any, lifts: Any, tile: Any) -> None:
    """To four rows of the tile. The 16-bit sums wrap around, and end in range."""
    places = list(product(range(4), range(2)))
    sums = {(i, j): builder.load(_at(builder, lifts, j, _SHORTS), align=2) for i, j in places}
    for depth, (i, j) in product(range(DEPTH), places):
        if j == 0:
            word = builder.load(_at(builder, left, depth * PANEL + i, _INT))
            one = builder.insert_element(_WORDS(None), word, _INT(0))
            a = builder.bitcast(builder.shuffle_vector(one, one, _WORDS(None)), _BYTES)
        if (i, j) == (0, 0):
            b = [builder.load(_at(builder, right, 2 * depth + k, _BYTES), align=4) for k in (0, 1)]
        total = builder.add(sums[i, j], _pairs(builder, "ub.sw", a, b[j], _SHORTS))
        # An empty instruction, or LLVM reorders the additions until the registers run out.
        sums[i, j] = builder.asm(ir.FunctionType(_SHORTS, [_SHORTS]), "", "=x,0", [total], True)
    for i, j in places:
        place = _at(builder, tile, 2 * i + j, _WORDS)
        wide = _pairs(builder, "wd", sums[i, j], _SHORTS([1] * 16), _WORDS)
        builder.store(builder.add(builder.load(place, align=4), wide), place, align=4)


@intrinsic
def _add_panels(_: Any, left: Any, right: Any, lifts: Any, tile: Any, chunks: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = zip(signature.args[:4], values, strict=False)
        left, right, lifts, tile = (
            context.make_array(t)(context, builder, v).data for t, v in arrays
        )

        def moved(pointer: Any, loop: Any, stride: int) -> Any:
            return builder.gep(pointer, [builder.mul(loop.index, loop.index.type(stride))])

        with (
            cgutils.for_range(builder, values[4]) as chunk,
            cgutils.for_range(builder, _INT(PANEL // 4)) as rows,
        ):
            a, b = (moved(side, chunk, DEPTH * PANEL) for side in (left, right))
            sums = moved(tile, rows, 4 * PANEL)
            _add_chunk(builder, moved(a, rows, 4), b, moved(lifts, chunk, 2 * PANEL), sums)

    return types.void(left, right, lifts, tile, types.intp), emit


@inline
def _lifts(panel: Words, out: NDArray[np.int16]) -> None:
    """Minus what the left side's LIFT adds to each sum."""
    pairs = panel.view(np.int16)
    for chunk in range(len(panel)):
        for lane in range(2 * PANEL):
            total = np.int16(0)
            for depth in range(DEPTH):
                pair = pairs[chunk, depth, lane]
                total = np.int16(total + np.int8(pair) + (pair >> 8))
            out[chunk, lane] = -128 * total


@kernel
def packed_product(
    lifted: Words, right: Words, row_steps: Floats, steps: Floats, out: Floats
) -> None:
    """left · rightᵀ, where `lifted` is left ^ LIFT."""
    chunks = right.shape[1]
    passes = (chunks + CACHED_CHUNKS - 1) // CACHED_CHUNKS
    for run in numba.prange((len(right) + CACHED_PANELS - 1) // CACHED_PANELS):
        first = np.int64(run) * CACHED_PANELS
        panels = right[first : first + CACHED_PANELS]
        lifts = np.empty((CACHED_PANELS, CACHED_CHUNKS, 2 * PANEL), np.int16)
        tiles = np.zeros((len(lifted), len(panels), PANEL, PANEL), np.int32)
        for part in range(passes):
            start, stop = part * chunks // passes, (part + 1) * chunks // passes
            for b in range(len(panels)):
                _lifts(panels[b][start:stop], lifts[b])
            for a in range(len(lifted)):
                for b in range(len(panels)):
                    sides = lifted[a, start], panels[b, start]
                    _add_panels(*sides, lifts[b], tiles[a, b], stop - start)
        for row in range(len(out)):
            for b in range(len(panels)):
                sums, at = tiles[row // PANEL, b, row % PANEL], (first + b) * PANEL
                values, own = out[row, at:], steps[at : at + PANEL]
                for j in range(len(own)):
                    values[j] = np.float32(sums[j]) * own[j] * row_steps[row]

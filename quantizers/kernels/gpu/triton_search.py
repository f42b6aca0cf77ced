"""This is `gpu/scalar_search.search_nearest` as a fused Triton kernel.

A program holds some groups under all of their candidates in its registers, as a tile of
[`wide` columns, `tall` groups, `deep` candidates].
"""

# mypy: allow-untyped-defs
# Triton reads a kernel's annotations, so only its constants have them.

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantizers.kernels.gpu.scalar_search import LookupTables

TILE_ELEMENTS = 4096
TILE_COLUMNS = 128  # A wider group passes through the registers in parts.
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that this will not stay its default.


@triton.jit
def table_indices(x, low, high):
    clamped = tl.minimum(tl.where(x > low, x, low), high)  # A NaN must not become an index.
    return ((clamped - low) * 2).to(tl.int32)


@triton.jit
def divide_or_zero(values, divisors):
    return tl.where(divisors != 0, values / tl.where(divisors != 0, divisors, 1), 0)


@triton.jit
def select_best(values, best):
    """Return the values [..., tall, deep] of the candidates `best` [tall]."""
    is_best = tl.arange(0, values.shape[-1])[None, :] == best[:, None]
    return tl.sum(tl.where(is_best, values, 0), len(values.shape) - 1)


@triton.jit(do_not_specialize=["count"])
def nearest_kernel(
    values,
    importance,
    steps,
    bases,
    levels,
    code_table,
    codes,
    choices,
    low,
    high,
    count,
    candidates,
    width,
    row_groups,
    tall: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
):
    # Past an end, the last group or candidate repeats.
    group = tl.minimum(tl.program_id(0).to(tl.int64) * tall + tl.arange(0, tall), count - 1)
    tried = group[:, None] * candidates + tl.minimum(tl.arange(0, deep), candidates - 1)[None, :]
    step, base = tl.load(steps + tried), tl.load(bases + tried)
    inverse, losses = divide_or_zero(1.0, step), tl.full((tall, deep), 0, tl.float32)
    for first in range(0, width, wide):
        column = first + tl.arange(0, wide)[:, None, None]
        x = tl.load(values + group[:, None] * width + column, column < width, 0) - base
        errors = x - step * tl.load(levels + table_indices(x * inverse, low, high))
        in_row = group[:, None] % row_groups * width + column
        losses += tl.sum(errors * errors * tl.load(importance + in_row, column < width, 0), 0)
    best = tl.minimum(tl.argmin(losses, 1), candidates - 1)
    tl.store(choices + group, best)
    best_inverse, best_base = select_best(inverse, best), select_best(base, best)
    for first in range(0, width, wide):
        offsets = group * width + first + tl.arange(0, wide)[:, None]
        inside = offsets < (group + 1) * width
        scaled = (tl.load(values + offsets, inside, 0) - best_base) * best_inverse
        tl.store(codes + offsets, tl.load(code_table + table_indices(scaled, low, high)), inside)


def tile_shape(candidates: int, width: int) -> tuple[int, int, int]:
    candidates, width = triton.next_power_of_2(candidates), triton.next_power_of_2(width)
    return max(1, TILE_ELEMENTS // (candidates * width)), candidates, width


def search_nearest(
    tables: LookupTables, groups: Tensor, importance: Tensor, steps: Tensor, bases: Tensor
) -> tuple[Tensor, Tensor]:
    levels, code_table, ends = tables
    (rows, row_groups, width), candidates = groups.shape, steps.shape[-1]
    codes = groups.new_empty(groups.shape, dtype=torch.uint8)
    choices = groups.new_empty(rows, row_groups, dtype=torch.long)
    inputs = (t.contiguous() for t in (groups, importance, steps, bases, levels, code_table))
    count, tile = rows * row_groups, tile_shape(candidates, min(width, TILE_COLUMNS))
    sizes, grid = (count, candidates, width, row_groups), (triton.cdiv(count, tile[0]),)
    nearest_kernel[grid](*inputs, codes, choices, *map(float, ends), *sizes, *tile, **OPTIONS)
    return codes, choices

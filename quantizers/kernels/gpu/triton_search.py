"""This is `gpu/scalar_search.py` as fused Triton kernels.

A program holds some groups under all of their candidates in its registers, as a tile of
[`tall` groups, `deep` candidates, `wide` columns].
"""

# mypy: allow-untyped-defs
# Triton reads a kernel's annotations, so only its constants have them.

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantizers.kernels.gpu.scalar_search import LookupTables

TILE_ELEMENTS = 4096


@triton.jit
def _table_indices(x, low, high):
    clamped = tl.minimum(tl.where(x > low, x, low), high)  # A NaN must not become an index.
    return ((clamped - low) * 2).to(tl.int32)


@triton.jit
def _load_tile(
    values,
    steps,
    bases,
    count,
    candidates,
    width,
    tall: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
):
    """Load this program's tile. Past an end, the last group, candidate or column repeats."""
    group = tl.minimum(tl.program_id(0).to(tl.int64) * tall + tl.arange(0, tall), count - 1)
    candidate = tl.minimum(tl.arange(0, deep), candidates - 1)
    tried = group[:, None] * candidates + candidate[None, :]
    offsets = group[:, None] * width + tl.minimum(tl.arange(0, wide), width - 1)[None, :]
    step, base = tl.load(steps + tried), tl.load(bases + tried)
    inverse = tl.where(step != 0, 1 / tl.where(step != 0, step, 1), 0)
    originals = tl.load(values + offsets)[:, None, :] - base[:, :, None]
    return group, offsets, step, inverse, base, originals


@triton.jit
def _select_best(values, best, deep: tl.constexpr):
    """Return the values of each group's best candidate."""
    is_best = tl.arange(0, deep)[None, :] == best[:, None]
    return tl.sum(tl.where(is_best[:, :, None], values, 0), 1)


@triton.jit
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
    group, offsets, step, inverse, _, x = _load_tile(
        values, steps, bases, count, candidates, width, tall, deep, wide
    )
    column = tl.arange(0, wide)[None, :]
    in_row = (group % row_groups)[:, None] * width + column
    weights = tl.load(importance + in_row, column < width, 0)
    indices = _table_indices(x * inverse[:, :, None], low, high)
    errors = x - step[:, :, None] * tl.load(levels + indices)
    loss = tl.sum(errors * errors * weights[:, None, :], 2)
    best = tl.minimum(tl.argmin(loss, 1), candidates - 1)
    tl.store(
        codes + offsets, tl.load(code_table + _select_best(indices, best, deep)), column < width
    )
    tl.store(choices + group, best)


@triton.jit
def gptq_kernel(
    values,
    carried,
    feedback,
    loss_weights,
    steps,
    bases,
    levels,
    code_table,
    codes,
    errors,
    choices,
    low,
    high,
    count,
    candidates,
    width,
    tall: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
):
    group, offsets, step, inverse, base, x = _load_tile(
        values, steps, bases, count, candidates, width, tall, deep, wide
    )
    column = tl.arange(0, wide)
    # A column's target is final once the loop reaches it, so its code can be found after the loop.
    targets = x + tl.load(carried + offsets)[:, None, :]
    loss = tl.zeros((tall, deep), tl.float32)
    for j in range(width):
        target = tl.sum(tl.where((column == j)[None, None, :], targets, 0), 2)
        value = step * tl.load(levels + _table_indices(target * inverse, low, high))
        loss += tl.load(loss_weights + j) * (target - value) * (target - value)
        error = tl.load(values + group * width + j)[:, None] - base - value
        shares = tl.load(feedback + j * width + column, (column > j) & (column < width), 0)
        targets += error[:, :, None] * shares[None, None, :]
    best = tl.minimum(tl.argmin(loss, 1), candidates - 1)
    inside = (column < width)[None, :]
    indices = _table_indices(targets * inverse[:, :, None], low, high)
    final_errors = x - step[:, :, None] * tl.load(levels + indices)
    tl.store(codes + offsets, tl.load(code_table + _select_best(indices, best, deep)), inside)
    tl.store(errors + offsets, _select_best(final_errors, best, deep), inside)
    tl.store(choices + group, best)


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
    count, tile = rows * row_groups, tile_shape(candidates, width)
    nearest_kernel[(triton.cdiv(count, tile[0]),)](
        *inputs, codes, choices, *map(float, ends), count, candidates, width, row_groups, *tile
    )
    return codes, choices


def search_gptq(
    tables: LookupTables,
    weights: Tensor,
    carried: Tensor,
    feedback: Tensor,
    loss_weights: Tensor,
    steps: Tensor,
    bases: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    levels, code_table, ends = tables
    (count, width), candidates = weights.shape, steps.shape[-1]
    codes = weights.new_empty(count, width, dtype=torch.uint8)
    errors = weights.new_empty(count, width)
    choices = weights.new_empty(count, dtype=torch.long)
    tensors = weights, carried, feedback, loss_weights, steps, bases, levels, code_table
    inputs, tile = (t.contiguous() for t in tensors), tile_shape(candidates, width)
    gptq_kernel[(triton.cdiv(count, tile[0]),)](
        *inputs, codes, errors, choices, *map(float, ends), count, candidates, width, *tile
    )
    return codes, errors, choices

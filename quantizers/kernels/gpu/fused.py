"""The two inner loops as Triton kernels. A program holds some groups under all of their candidates
in its registers, as a tile that is `tall` in groups, `deep` in trials and `wide` in columns.
The functions are those of `batched.py`.
"""

# mypy: allow-untyped-defs
# Triton reads a kernel's annotations, so only its constants have them.

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENTS = 4096


@triton.jit
def _slots(x, low, high):
    clamped = tl.minimum(tl.where(x > low, x, low), high)  # a NaN must not index
    return ((clamped - low) * 2).to(tl.int32)


@triton.jit
def _tile(
    values,
    steps,
    bases,
    count,
    trials,
    width,
    tall: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
):
    """Past an end, the last group, trial or column repeats."""
    group = tl.minimum(tl.program_id(0).to(tl.int64) * tall + tl.arange(0, tall), count - 1)
    tried = group[:, None] * trials + tl.minimum(tl.arange(0, deep), trials - 1)[None, :]
    places = group[:, None] * width + tl.minimum(tl.arange(0, wide), width - 1)[None, :]
    step, base = tl.load(steps + tried), tl.load(bases + tried)
    inverse = tl.where(step != 0, 1 / tl.where(step != 0, step, 1), 0)
    originals = tl.load(values + places)[:, None, :] - base[:, :, None]
    return group, places, step, inverse, base, originals


@triton.jit
def _of_best(values, best, deep: tl.constexpr):
    return tl.sum(
        tl.where((tl.arange(0, deep)[None, :] == best[:, None])[:, :, None], values, 0), 1
    )


@triton.jit
def nearest_kernel(
    values,
    importance,
    steps,
    bases,
    levels,
    table,
    codes,
    choices,
    low,
    high,
    count,
    trials,
    width,
    row_groups,
    tall: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
):
    group, places, step, inverse, _, x = _tile(
        values, steps, bases, count, trials, width, tall, deep, wide
    )
    column = tl.arange(0, wide)[None, :]
    weights = tl.load(
        importance + (group % row_groups)[:, None] * width + column, column < width, 0
    )
    slots = _slots(x * inverse[:, :, None], low, high)
    errors = x - step[:, :, None] * tl.load(levels + slots)
    best = tl.minimum(tl.argmin(tl.sum(errors * errors * weights[:, None, :], 2), 1), trials - 1)
    tl.store(codes + places, tl.load(table + _of_best(slots, best, deep)), column < width)
    tl.store(choices + group, best)


@triton.jit
def feedback_kernel(
    values,
    carried,
    coupling,
    costs,
    steps,
    bases,
    levels,
    table,
    codes,
    errors,
    choices,
    low,
    high,
    count,
    trials,
    width,
    tall: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
):
    group, places, step, inverse, base, x = _tile(
        values, steps, bases, count, trials, width, tall, deep, wide
    )
    column = tl.arange(0, wide)
    # A column's aim is final once it is reached, so its code can be found again at the end.
    aims = x + tl.load(carried + places)[:, None, :]
    loss = tl.zeros((tall, deep), tl.float32)
    for j in range(width):
        aim = tl.sum(tl.where((column == j)[None, None, :], aims, 0), 2)
        value = step * tl.load(levels + _slots(aim * inverse, low, high))
        loss += tl.load(costs + j) * (aim - value) * (aim - value)
        error = tl.load(values + group * width + j)[:, None] - base - value
        shares = tl.load(coupling + j * width + column, (column > j) & (column < width), 0)
        aims += error[:, :, None] * shares[None, None, :]
    best, inside = tl.minimum(tl.argmin(loss, 1), trials - 1), (column < width)[None, :]
    slots = _slots(aims * inverse[:, :, None], low, high)
    left = x - step[:, :, None] * tl.load(levels + slots)
    tl.store(codes + places, tl.load(table + _of_best(slots, best, deep)), inside)
    tl.store(errors + places, _of_best(left, best, deep), inside)
    tl.store(choices + group, best)


def tile_shape(trials: int, width: int) -> tuple[int, int, int]:
    trials, width = triton.next_power_of_2(trials), triton.next_power_of_2(width)
    return max(1, TILE_ELEMENTS // (trials * width)), trials, width


def quantize_nearest(
    levels: Tensor,
    table: Tensor,
    ends: tuple[int, int],
    groups: Tensor,
    importance: Tensor,
    steps: Tensor,
    bases: Tensor,
) -> tuple[Tensor, Tensor]:
    (rows, row_groups, width), trials = groups.shape, steps.shape[-1]
    codes = groups.new_empty(groups.shape, dtype=torch.uint8)
    choices = groups.new_empty(rows, row_groups, dtype=torch.long)
    inputs = (t.contiguous() for t in (groups, importance, steps, bases, levels, table))
    count, tile = rows * row_groups, tile_shape(trials, width)
    nearest_kernel[(triton.cdiv(count, tile[0]),)](
        *inputs, codes, choices, *map(float, ends), count, trials, width, row_groups, *tile
    )
    return codes, choices


def quantize_gptq(
    levels: Tensor,
    table: Tensor,
    ends: tuple[int, int],
    weights: Tensor,
    carried: Tensor,
    coupling: Tensor,
    costs: Tensor,
    steps: Tensor,
    bases: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    (count, width), trials = weights.shape, steps.shape[-1]
    codes, errors = (
        weights.new_empty(count, width, dtype=torch.uint8),
        weights.new_empty(count, width),
    )
    choices, tile = weights.new_empty(count, dtype=torch.long), tile_shape(trials, width)
    inputs = (
        t.contiguous() for t in (weights, carried, coupling, costs, steps, bases, levels, table)
    )
    feedback_kernel[(triton.cdiv(count, tile[0]),)](
        *inputs, codes, errors, choices, *map(float, ends), count, trials, width, *tile
    )
    return codes, errors, choices

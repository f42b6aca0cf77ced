"""This Triton kernel runs GPTQ through a batch of columns, as `error_feedback._column_loop` does.

Rows are independent, so a program takes `tall` rows through every group of the batch. It holds a
group as a tile of [`wide` columns, `tall` rows, `deep` candidates].

The notation is that of `qtypes/error_feedback.py`. With u for the updated weights, a target is
tⱼ = Σ_{i≤j} (uᵢ − qᵢ) Fᵢⱼ, where qⱼ is zero until it is chosen. So a column needs one sum over the
tile, and is never picked out of it.
"""

# mypy: allow-untyped-defs
# Triton reads a kernel's annotations, so only its constants have them.

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from quantizers.kernels.codebook import VECTOR_SIZE, Codebook
from quantizers.kernels.gpu.codebook_search import book_tables
from quantizers.kernels.gpu.scalar_search import LookupTables
from quantizers.kernels.gpu.triton_search import (
    OPTIONS,
    divide_or_zero,
    select_best,
    table_indices,
    tile_shape,
)
from quantizers.kernels.matmul import constant

MAX_ROWS = 8  # in a program, so that there are enough programs to fill the GPU
VECTOR = tl.constexpr(VECTOR_SIZE)
CARRY_COLUMNS = tl.constexpr(16)  # The errors of earlier groups are added so many at a time.
# A codebook is searched for so many lanes, which are pairs of a row and a candidate, and so many
# entries at a time. More would not fit in the registers.
LANES, ENTRIES = 8, tl.constexpr(128)
INFINITY = tl.constexpr(float("inf"))


@dataclass(frozen=True)
class KernelSettings:
    """These are the constants of a type and its search. The kernel is compiled for each value."""

    width: int  # columns in a group
    segment_width: int  # Under `width`, the scales are given and not searched.
    low: float  # the lowest level
    high: float
    offset: str | None  # These and the next are as in `QuantType`.
    super_block: int | None
    min_scale: float
    max_scale: float
    minmax_steps: int  # how many candidates vary the min-max fit, and not the root mean square


@dataclass(frozen=True)
class BookScheme:
    """These are the constants of a `Codebook`."""

    entries: int
    size: int
    rms: float
    signs: str | None
    group_shifts: int  # the shape of `Codebook.shifts`
    vector_shifts: int


@triton.jit
def _clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _as_half(x):
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def _steps_and_bases(scales, offsets, d, dmin, settings: tl.constexpr):
    """This is `qtype.steps_and_bases`. Without super-blocks, d and dmin are 1."""
    return scales * d, offsets * (-scales if settings.offset == "zero_point" else dmin)


@triton.jit
def _candidates(
    updated, inside, d, dmin, factors, shifts, index, settings: tl.constexpr, book: tl.constexpr
):
    """This is `candidates.candidates`. Return the scales and offsets [tall, deep]."""
    low = tl.min(tl.where(inside, updated, INFINITY), 0)[:, None]
    high = tl.max(tl.where(inside, updated, -INFINITY), 0)[:, None]
    if settings.offset is None:
        step = tl.where(-low > high, low, high) / settings.low
    else:
        if settings.offset == "zero_point" or settings.super_block is not None:
            low = tl.minimum(low, 0.0)
        if settings.offset == "zero_point":
            high = tl.maximum(high, 0.0)
        step = (high - low) / settings.high
    if book is not None:
        rms = tl.sqrt(tl.sum(updated * updated, 0) / settings.width)[:, None]
        step = tl.where(index < settings.minmax_steps, tl.abs(step), rms / book.rms)
    steps = step * tl.load(factors + index)

    if settings.super_block is None:
        scales = _as_half(steps)
    else:
        scales = divide_or_zero(steps, d)
        if book is None:
            scales = tl.floor(scales + 0.5)
        else:
            scales = (2 * tl.floor(scales / (2 * settings.min_scale)) + 1) * settings.min_scale
        scales = _clamp(scales, settings.min_scale, settings.max_scale)

    if settings.offset is None:
        offsets = scales * 0
    else:
        bases = (high + low) / 2 + scales * d * (tl.load(shifts + index) - settings.high / 2)
        if settings.offset == "zero_point":
            offsets = _clamp(tl.floor(divide_or_zero(-bases, scales) + 0.5), 0.0, settings.high)
        elif settings.super_block is None:
            offsets = _as_half(bases)
        else:
            offsets = tl.floor(divide_or_zero(bases, dmin) + 0.5)
            offsets = _clamp(offsets, settings.min_scale, settings.max_scale)
    return scales, offsets


@triton.jit
def _search_levels(
    updated, steps, bases, feedback, loss_weights, levels, count, columns, settings: tl.constexpr
):
    """This is `search_gptq`. Return the levels [wide, tall, deep] and the losses [tall, deep]."""
    column = tl.arange(0, updated.shape[0])[:, None, None]
    inverses = divide_or_zero(1.0, steps)
    errors = updated[:, :, None].broadcast_to(updated.shape[0], steps.shape[0], steps.shape[1])
    losses = tl.full(steps.shape, 0, tl.float32)
    for j in range(count):
        shares = tl.load(feedback + column * columns + j, column <= j, 0)
        target = tl.sum(errors * shares, 0) - bases
        value = steps * tl.load(
            levels + table_indices(target * inverses, settings.low, settings.high)
        )
        losses += tl.load(loss_weights + j) * (target - value) * (target - value)
        errors = tl.where(column == j, errors - (value + bases)[None], errors)
    return (updated[:, :, None] - errors - bases[None]) * inverses[None], losses


@triton.jit
def _nearest_vector(x, weights, entries, book: tl.constexpr):
    """This is `codebook_search._nearest_vector`, for x [VECTOR, lanes] and weights [VECTOR, 1]."""
    place = tl.arange(0, VECTOR)[:, None]
    negative = (x < 0) & (book.signs is not None)
    weighted = tl.where(negative, -x, x) * weights
    # Each level gets the results of the entry that it belongs to.
    best = tl.full(x.shape, 0, tl.int32)
    flipped, flip_costs = best, tl.full(x.shape, 0, tl.float32)
    for first in tl.static_range(0, VECTOR, tl.constexpr(book.size)):
        own = place >= first
        own_best, own_flipped, flip_cost = _best_entries(weighted, weights, first, entries, book)
        best = tl.where(own, own_best[None, :], best)
        flipped = tl.where(own, own_flipped[None, :], flipped)
        flip_costs = tl.where(own, flip_cost[None, :], flip_costs)
    if book.signs == "even":
        odd = (tl.sum(negative.to(tl.int32), 0) % 2 == 1)[None, :]
        cheapest = tl.argmin(flip_costs, 0)[None, :] // book.size == place // book.size
        best = tl.where(odd & cheapest, flipped, best)
    levels = tl.load(entries + place % book.size * book.entries + best)
    if book.signs == "even":
        negative ^= odd & (tl.argmin(weighted * levels, 0)[None, :] == place)
    return tl.where(negative, -levels, levels)


@triton.jit
def _best_entries(weighted, weights, first: tl.constexpr, entries, book: tl.constexpr):
    """Search the entries for the levels from `first` on.

    Return each lane's best entry, its best with one wrong sign, and how much more that one costs.
    The levels are unrolled, so that a thread computes an entry's costs in its own registers. With
    an axis for them, Triton copies the whole tile to every thread, and takes minutes to compile.
    """
    xs, ws = (), ()
    for j in tl.static_range(tl.constexpr(book.size)):
        own = tl.arange(0, VECTOR)[:, None] == first + j
        xs += (tl.sum(tl.where(own, weighted, 0), 0)[:, None],)  # type: ignore[assignment]
        ws += (tl.sum(tl.where(own, weights, 0), 0)[:, None],)  # type: ignore[assignment]
    # Each slot of these tiles keeps the best entry that it has seen.
    least = tl.full((weighted.shape[1], ENTRIES), INFINITY, tl.float32)
    best = tl.full(least.shape, 0, tl.int32)
    least_flipped, flipped = least, best
    for start in range(0, book.entries, ENTRIES):
        entry = start + tl.arange(0, ENTRIES)[None, :]
        norms, products, smallest = 0.0, 0.0, INFINITY
        for k in tl.static_range(tl.constexpr(book.size)):
            level = tl.load(entries + k * book.entries + entry)
            norms, products = norms + ws[k] * level * level, products + xs[k] * level
            smallest = tl.minimum(smallest, xs[k] * level)
        costs = norms - 2 * products
        least, best = tl.minimum(costs, least), tl.where(costs < least, entry, best)
        costs += 4 * smallest  # The compiler drops this half where signs are free.
        flipped = tl.where(costs < least_flipped, entry, flipped)
        least_flipped = tl.minimum(costs, least_flipped)
    cost, best_entry = _best_slot(least, best)
    flipped_cost, flipped_entry = _best_slot(least_flipped, flipped)
    return best_entry, flipped_entry, flipped_cost - cost


@triton.jit
def _best_slot(costs, entries):
    least = tl.min(costs, 1)
    return least, tl.max(tl.where(costs == least[:, None], entries, 0), 1)


@triton.jit
def _search_codebook(updated, steps, shifts, between, metrics, entries, book: tl.constexpr):
    """This is `search_codebook`. Return the levels [wide, tall, deep] and losses [tall, deep]."""
    wide: tl.constexpr = updated.shape[0]
    lanes: tl.constexpr = steps.numel
    scaled = (updated[:, :, None] * divide_or_zero(1.0, steps)[None]).reshape(wide, lanes)
    shifts = shifts.broadcast_to(steps.shape).reshape(1, lanes)
    column, place = tl.arange(0, wide)[:, None, None], tl.arange(0, VECTOR)
    vector = tl.arange(0, wide // VECTOR)[:, None, None] * VECTOR
    chosen = tl.full((wide // VECTOR, VECTOR, lanes), 0, tl.float32)
    losses = tl.full((lanes,), 0, tl.float32)
    for start in range(0, wide, VECTOR):
        shares = tl.load(between + column * wide + start + place[None, :, None])
        targets = tl.sum((scaled - chosen.reshape(wide, lanes))[:, None, :] * shares, 0)
        metric_rows = metrics + (start + place) * VECTOR
        metric = tl.load(metric_rows[:, None, None] + place[None, :, None])
        weights = tl.load(metric_rows + place)[:, None]
        least = tl.full((lanes,), INFINITY, tl.float32)
        for each in range(book.vector_shifts):
            shift = tl.load(shifts + each)
            nearest = _nearest_vector(targets - shift, weights, entries, book) + shift
            deltas = targets - nearest
            loss = tl.sum(tl.sum(deltas[:, None, :] * metric, 0) * deltas, 0)
            better = (loss < least) | (each == 0)
            chosen = tl.where((vector == start) & better[None, None, :], nearest[None], chosen)
            least = tl.where(better, loss, least)
        losses += least
    levels = chosen.reshape(wide, steps.shape[0], steps.shape[1])
    return levels, losses.reshape(steps.shape) * steps * steps


@triton.jit(do_not_specialize=["start", "stop", "rows"])
def gptq_kernel(
    weights,  # [N, K]
    d_dmin,  # [N, K / super_block, 2]
    order,  # [K]
    feedback,  # [K, K]
    loss_weights,  # [K]
    between,  # [K, width]: a codebook's feedback between vectors
    metrics,  # [K, VECTOR]
    errors,  # [N, K], by position: the batch's start as what is carried, and are overwritten
    codes,  # [N, K]
    scales,  # [N, G]
    offsets,
    factors,
    base_shifts,
    levels,
    code_table,
    entries,  # [size, entries]
    book_shifts,
    start,
    stop,
    rows,
    columns,
    step_count,
    settings: tl.constexpr,
    book: tl.constexpr,
    tall: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
):
    # The arguments up to `offsets` have one more axis in front, for a batch of experts.
    expert = tl.program_id(1).to(tl.int64)
    order, loss_weights = order + expert * columns, loss_weights + expert * columns
    feedback += expert * columns * columns
    row = tl.program_id(0) * tall + tl.arange(0, tall)
    real = row < rows
    row = expert * rows + tl.minimum(row, rows - 1)
    column = tl.arange(0, wide)[:, None]
    # With a codebook, a candidate is a step together with a row of `Codebook.shifts`.
    group_shifts: tl.constexpr = 1 if book is None else book.group_shifts
    candidate = tl.minimum(tl.arange(0, deep), step_count * group_shifts - 1)[None, :]

    position = start
    while position < stop:
        # A segment ends where the next group begins, since a row's last group may be short.
        group = tl.load(order + position) // settings.width
        inside = (column < settings.segment_width) & (position + column < stop)
        source = tl.load(order + position + column, inside, 0)
        inside &= source // settings.width == group
        count = tl.sum(inside.to(tl.int32))
        original = tl.load(weights + row[None, :] * columns + source, inside, 0)
        own_errors = errors + row[None, :] * columns + position + column
        own_feedback = feedback + position.to(tl.int64) * columns + position

        # Add the errors of this batch's earlier groups.
        carried = tl.load(own_errors, inside, 0)
        for first in range(start, position, CARRY_COLUMNS):
            i = (first + tl.arange(0, CARRY_COLUMNS)).to(tl.int64)[:, None, None]
            earlier = tl.load(errors + row[None, None, :] * columns + i, i < position, 0)
            shares = feedback + i * columns + position + column[None]
            carried += tl.sum(earlier * tl.load(shares, (i < position) & inside[None], 0), 0)
        # Solve (updated − original) F = carried, by forward substitution.
        for j in range(1, count):
            above = tl.load(own_feedback + column * columns + j, column < j, 0)
            carried -= tl.where(column == j, tl.sum(carried * above, 0)[None, :], 0)
        updated = original + carried

        # List the scales and offsets to try.
        at_group = row * tl.cdiv(columns, settings.width) + group
        d, dmin = 1.0, 1.0
        if settings.super_block is not None:
            pair = d_dmin + 2 * (at_group[:, None] // (settings.super_block // settings.width))
            d, dmin = tl.load(pair).to(tl.float32), tl.load(pair + 1).to(tl.float32)
        if settings.segment_width < settings.width:
            tried_scales = tl.load(scales + at_group[:, None])
            tried_offsets = tl.load(offsets + at_group[:, None])
        else:
            index = candidate // group_shifts
            tried_scales, tried_offsets = _candidates(
                updated, inside, d, dmin, factors, base_shifts, index, settings, book
            )
        steps, bases = _steps_and_bases(tried_scales, tried_offsets, d, dmin, settings)

        # Quantize the group's columns under each candidate, and keep each row's best.
        if book is None:
            own_weights = loss_weights + position
            chosen, losses = _search_levels(
                updated, steps, bases, own_feedback, own_weights, levels, count, columns, settings
            )
        else:
            shifts = book_shifts + candidate % group_shifts * book.vector_shifts
            term = expert * columns + position
            own_terms = between + term * wide, metrics + term * VECTOR
            chosen, losses = _search_codebook(updated, steps, shifts, *own_terms, entries, book)
        best = tl.argmin(losses, 1)
        indices = table_indices(select_best(chosen, best), settings.low, settings.high)
        values = select_best(steps, best) * tl.load(levels + indices) + select_best(bases, best)
        stored = inside & real[None, :]
        tl.debug_barrier()  # Other threads may not yet have read what these errors overwrite.
        tl.store(own_errors, original - values, stored)
        tl.store(codes + row[None, :] * columns + source, tl.load(code_table + indices), stored)
        if settings.segment_width == settings.width:
            tl.store(scales + at_group, select_best(tried_scales, best), real)
            tl.store(offsets + at_group, select_best(tried_offsets, best), real)
        tl.debug_barrier()  # Other threads read these errors for the next group.
        position += count


def quantize_batch(
    settings: KernelSettings,
    codebook: Codebook | None,
    tables: LookupTables,
    tried: tuple[tuple[float, ...], tuple[float, ...]],
    batch: slice,
    weights: Tensor,
    *tensors: Tensor | None,
) -> None:
    """Quantize the positions `batch`, with the step factors and the base shifts in `tried`.

    `tensors` are the kernel's arguments from `d_dmin` to `offsets`. All must be contiguous.
    """
    (experts, rows, columns), device = weights.shape, weights.device
    tensors += *(constant(each, device) for each in tried), *tables[:2]
    step_count = len(tried[0]) if settings.segment_width == settings.width else 1
    tall, deep, wide = tile_shape(step_count, settings.segment_width)
    book = None
    if codebook:
        count, size = codebook.entries.shape
        book = BookScheme(count, size, codebook.rms, codebook.signs, *codebook.shifts.shape)
        deep = triton.next_power_of_2(step_count * book.group_shifts)
        tall = max(1, LANES // deep)
    tensors += book_tables(device, codebook) if codebook else (None, None)
    sizes = batch.start, batch.stop, rows, columns, step_count
    tall = min(tall, MAX_ROWS)
    grid = triton.cdiv(rows, tall), experts
    gptq_kernel[grid](weights, *tensors, *sizes, settings, book, tall, deep, wide, **OPTIONS)

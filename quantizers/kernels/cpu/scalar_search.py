"""These CPU kernels quantize groups under each candidate step and base, and keep the best.

They serve the types without a codebook, and are threaded over rows. In the shapes, C is the number
of candidates. `level_table` and `code_table` come from `search.lookup_tables`.
"""

from typing import Any

import numba
import numpy as np

from quantizers.kernels.cpu import simd
from quantizers.kernels.cpu.jit import Codes, Floats, Indices, inline, kernel
from quantizers.kernels.cpu.simd import LANES, if_less, load, load_tile, new_vectors, splat, store


@inline
def _clamp(x: np.float32, low: np.float32, high: np.float32) -> np.float32:
    above = x if x > low else low
    return above if above < high else high


@inline
def table_index(x: np.float32, low: np.float32, high: np.float32) -> np.uint32:
    """Return where the lookup tables hold the level nearest to x, which is in steps."""
    return np.uint32((_clamp(x, low, high) - low) * np.float32(2))


@inline
def _reciprocal(step: np.float32) -> np.float32:
    return np.float32(1) / step if step != 0 else np.float32(0)


@kernel
def search_nearest(
    groups: Floats,  # [N, G, width]
    importance: Floats,  # [G, width]
    steps: Floats,  # [N, G, C]
    bases: Floats,
    level_table: Floats,
    code_table: Codes,
    uniform: bool,
) -> tuple[Codes, Indices]:
    """Round each group to nearest, under the candidate with the least weighted squared error.

    Return the codes, and the index of each group's best candidate.
    """
    rows, row_groups, width = groups.shape
    candidates = steps.shape[2]
    low, high = level_table[0], level_table[-1]
    codes = np.empty((rows, row_groups, width), np.uint8)
    choices = np.zeros((rows, row_groups), np.int64)
    for row in numba.prange(rows):
        for group in range(row_groups):
            values, weights = groups[row, group], importance[group]
            best, best_loss = 0, np.float32(np.inf)
            # A single candidate needs no search.
            for candidate in range(candidates if candidates > 1 else 0):
                step, base = steps[row, group, candidate], bases[row, group, candidate]
                inverse, loss = _reciprocal(step), np.float32(0)
                if uniform:
                    for j in range(width):
                        x = values[j] - base
                        error = x - step * np.rint(_clamp(x * inverse, low, high))
                        loss += weights[j] * error * error
                else:
                    for j in range(width):
                        x = values[j] - base
                        error = x - step * level_table[table_index(x * inverse, low, high)]
                        loss += weights[j] * error * error
                if loss < best_loss:
                    best, best_loss = candidate, loss
            choices[row, group] = best
            inverse, base = _reciprocal(steps[row, group, best]), bases[row, group, best]
            for j in range(width):
                index = table_index((values[j] - base) * inverse, low, high)
                codes[row, group, j] = code_table[index]
    return codes, choices


@inline
def _reciprocals(steps: Any) -> Any:
    """Return 1 / step in each lane, or zero where the step is zero."""
    zero = splat(0)
    return if_less(zero, steps * steps, splat(1) / steps, zero)


@inline
def _nearest_level(x: Any, levels: Floats) -> Any:
    """Clamp and round x if the levels are consecutive, and else compare it with each midpoint."""
    level, high = splat(levels[0]), splat(levels[-1])
    if levels[-1] - levels[0] == len(levels) - 1:
        above = if_less(level, x, x, level)
        return simd.rint(if_less(above, high, above, high))
    for k in range(1, len(levels)):
        middle = splat((levels[k - 1] + levels[k]) / 2)
        level = if_less(middle, x, splat(levels[k]), level)
    return level


@kernel
def shortlist_nearest(
    group: Floats,  # [N, width]
    importance: Floats,  # [width]
    steps: Floats,  # [N, C]
    bases: Floats,
    levels: Floats,
    count: int,
) -> tuple[Indices]:
    """Return each row's `count` best candidates for round-to-nearest, the best first.

    Candidates that were rounded to the same step and base have the same loss, and count as one.
    """
    rows, width = group.shape
    choices = np.empty((rows, count), np.int64)
    for tile in numba.prange((rows + LANES - 1) // LANES):
        first = tile * LANES
        values = load_tile(group, first)
        tile_steps, tile_bases = load_tile(steps, first), load_tile(bases, first)
        losses, indices = new_vectors(count), new_vectors(count)
        losses[:], indices[:] = np.inf, 0
        zero, infinity = splat(0), splat(np.inf)
        for candidate in range(steps.shape[1]):
            step, base = load(tile_steps, candidate), load(tile_bases, candidate)
            inverse, loss = _reciprocals(step), zero
            for j in range(width):
                x = load(values, j) - base
                error = x - step * _nearest_level(x * inverse, levels)
                loss = loss + splat(importance[j]) * error * error
            # As in insertion sort, each place keeps the better and passes the worse on.
            index = splat(candidate)
            for place in range(count):
                held, held_index = load(losses, place), load(indices, place)
                store(losses, place, if_less(loss, held, loss, held))
                store(indices, place, if_less(loss, held, index, held_index))
                index = if_less(loss, held, held_index, index)
                loss = if_less(loss, held, held, if_less(held, loss, loss, infinity))
        for lane in range(min(LANES, rows - first)):
            for place in range(count):
                choices[first + lane, place] = indices[place, lane]
    return (choices,)


@kernel
def search_gptq(
    weights: Floats,  # [N, width]: w, in the order of quantizing
    carried: Floats,  # [N, width]: what the errors of earlier groups add to each target
    feedback: Floats,  # [width, width]: F, the share of column i's error that column j takes on
    loss_weights: Floats,  # [width]: Rⱼⱼ²
    steps: Floats,  # [N, C]
    bases: Floats,
    levels: Floats,
    code_table: Codes,
) -> tuple[Codes, Floats, Indices]:
    """Run GPTQ's column loop through one group under every candidate, and keep each row's best.

    The notation is that of `qtypes/error_feedback.py`. A thread takes a tile of `LANES` rows, one
    in each SIMD lane. Return the codes, the errors w − q, and each row's best candidate.
    """
    rows, width = weights.shape
    candidates = steps.shape[1]
    codes = np.empty((rows, width), np.uint8)
    errors = np.empty((rows, width), np.float32)
    choices = np.empty(rows, np.int64)
    for tile in numba.prange((rows + LANES - 1) // LANES):
        first = tile * LANES
        weight, carry = load_tile(weights, first), load_tile(carried, first)
        tile_steps, tile_bases = load_tile(steps, first), load_tile(bases, first)
        # These hold each column's error and level, under the current candidate and the best one.
        error, chosen = new_vectors(width), new_vectors(width)
        best_error, best_level = new_vectors(width), new_vectors(width)
        zero = splat(0)
        best, best_loss = zero, splat(np.inf)
        for candidate in range(candidates):
            step, base = load(tile_steps, candidate), load(tile_bases, candidate)
            inverse, loss = _reciprocals(step), zero
            for j in range(width):
                # Relative to the base, q is step · level.
                original = load(weight, j) - base
                target = original + load(carry, j)
                for i in range(j):
                    target = target + splat(feedback[i, j]) * load(error, i)
                level = _nearest_level(target * inverse, levels)
                residual = target - step * level  # tⱼ − qⱼ
                loss = loss + splat(loss_weights[j]) * residual * residual
                store(error, j, original - step * level)
                store(chosen, j, level)
            # Each row keeps this candidate unless an earlier one had a lower loss.
            for j in range(width):
                store(best_level, j, if_less(best_loss, loss, load(best_level, j), load(chosen, j)))
                store(best_error, j, if_less(best_loss, loss, load(best_error, j), load(error, j)))
            best = if_less(best_loss, loss, best, splat(candidate))
            best_loss = if_less(best_loss, loss, best_loss, loss)

        store(chosen, 0, best)  # A single lane can be read only from memory.
        for lane in range(min(LANES, rows - first)):
            choices[first + lane] = chosen[0, lane]
            for j in range(width):
                index = table_index(best_level[j, lane], levels[0], levels[-1])
                codes[first + lane, j] = code_table[index]
                errors[first + lane, j] = best_error[j, lane]
    return codes, errors, choices

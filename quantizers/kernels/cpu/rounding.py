"""The two inner loops of rounding, compiled by numba and threaded over rows."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from quantizers.kernels.cpu.simd import (
    LANES,
    by_lane,
    if_less,
    load,
    new_table,
    rint,
    spread,
    store,
)

# torch's threads are OpenMP's. A second pool would spin against them on the same cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]
Indices = NDArray[np.int64]

# Not all of fastmath: with it, a NaN in the weights could index outside the table.
_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
inline = numba.njit(inline="always", fastmath=_FLAGS, error_model="numpy")
# It allocates nothing, so its slices need no counting of references.
step_of_kernel = numba.njit(fastmath=_FLAGS, error_model="numpy", _nrt=False)
kernel = numba.njit(parallel=True, fastmath=_FLAGS, error_model="numpy", cache=True)


@inline
def _clamp(x: np.float32, low: np.float32, high: np.float32) -> np.float32:
    above = x if x > low else low
    return above if above < high else high


@inline
def slot(x: np.float32, low: np.float32, high: np.float32) -> np.uint32:
    return np.uint32((_clamp(x, low, high) - low) * np.float32(2))


@inline
def _reciprocal(step: np.float32) -> np.float32:
    return np.float32(1) / step if step != 0 else np.float32(0)


@kernel
def quantize_nearest(
    groups: Floats,  # [N, G, width]
    importance: Floats,  # [G, width]
    steps: Floats,  # [N, G, trials]
    bases: Floats,
    table: Floats,
    code_table: Codes,
    uniform: bool,
) -> tuple[Codes, Indices]:
    """Round each group under the candidate with the least weighted error."""
    rows, count, width = groups.shape
    trials = steps.shape[2]
    low, high = table[0], table[-1]
    codes = np.empty((rows, count, width), np.uint8)
    choices = np.zeros((rows, count), np.int64)
    for row in numba.prange(rows):
        for group in range(count):
            values, weights = groups[row, group], importance[group]
            best, least = 0, np.float32(np.inf)
            for trial in range(trials if trials > 1 else 0):
                step, base = steps[row, group, trial], bases[row, group, trial]
                inverse, loss = _reciprocal(step), np.float32(0)
                if uniform:
                    for j in range(width):
                        x = values[j] - base
                        error = x - step * np.rint(_clamp(x * inverse, low, high))
                        loss += weights[j] * error * error
                else:
                    for j in range(width):
                        x = values[j] - base
                        error = x - step * table[slot(x * inverse, low, high)]
                        loss += weights[j] * error * error
                if loss < least:
                    best, least = trial, loss
            choices[row, group] = best
            inverse, base = _reciprocal(steps[row, group, best]), bases[row, group, best]
            for j in range(width):
                codes[row, group, j] = code_table[slot((values[j] - base) * inverse, low, high)]
    return codes, choices


@inline
def _nearest_level(x: Any, levels: Floats) -> Any:
    level, high = spread(levels[0]), spread(levels[-1])
    if levels[-1] - levels[0] == len(levels) - 1:
        above = if_less(level, x, x, level)
        return rint(if_less(above, high, above, high))
    for k in range(1, len(levels)):
        middle = spread((levels[k - 1] + levels[k]) / 2)
        level = if_less(middle, x, spread(levels[k]), level)
    return level


@kernel
def quantize_gptq(
    weights: Floats,  # [N, width], in the order of visiting
    carried: Floats,  # [N, width]: what the errors of earlier groups add to each weight
    coupling: Floats,  # [width, width]: the share of column i's error that column j takes on
    costs: Floats,  # [width]: the loss for each squared unit by which a column misses
    steps: Floats,  # [N, trials]
    bases: Floats,
    levels: Floats,
    code_table: Codes,
) -> tuple[Codes, Floats, Indices]:
    """Run GPTQ's column loop through one group under every candidate, and keep each row's best.

    A vector lane is one row. Returns the codes, weight − value, and the choices.
    """
    rows, width = weights.shape
    trials = steps.shape[1]
    codes = np.empty((rows, width), np.uint8)
    errors = np.empty((rows, width), np.float32)
    choices = np.empty(rows, np.int64)
    for tile in numba.prange((rows + LANES - 1) // LANES):
        first = tile * LANES
        weight, carry = by_lane(weights, first), by_lane(carried, first)
        all_steps, all_bases = by_lane(steps, first), by_lane(bases, first)
        error, chosen = new_table(width), new_table(width)
        kept_error, kept = new_table(width), new_table(width)
        zero = spread(0)
        best, least = zero, spread(np.inf)
        for trial in range(trials):
            step, base = load(all_steps, trial), load(all_bases, trial)
            inverse, loss = if_less(zero, step * step, spread(1) / step, zero), zero
            for j in range(width):
                original = load(weight, j) - base
                aim = original + load(carry, j)
                for i in range(j):
                    aim = aim + spread(coupling[i, j]) * load(error, i)
                level = _nearest_level(aim * inverse, levels)
                miss = aim - step * level
                loss = loss + spread(costs[j]) * miss * miss
                store(error, j, original - step * level)
                store(chosen, j, level)
            for j in range(width):
                store(kept, j, if_less(least, loss, load(kept, j), load(chosen, j)))
                store(kept_error, j, if_less(least, loss, load(kept_error, j), load(error, j)))
            best = if_less(least, loss, best, spread(trial))
            least = if_less(least, loss, least, loss)

        store(chosen, 0, best)
        for lane in range(min(LANES, rows - first)):
            choices[first + lane] = chosen[0, lane]
            for j in range(width):
                codes[first + lane, j] = code_table[slot(kept[j, lane], levels[0], levels[-1])]
                errors[first + lane, j] = kept_error[j, lane]
    return codes, errors, choices

"""The two inner loops of rounding, compiled by numba and threaded over rows."""

from functools import cache

import numba
import numpy as np
from numpy.typing import NDArray

from quantizers.grids import Grid

# torch's threads are OpenMP's. A second pool would spin against them on the same cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Indices = NDArray[np.int64]

LANES = 96
ROWS_PER_TASK = 16

# Not all of fastmath: with it, a NaN in the weights could index outside the table.
_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
_inline = numba.njit(inline="always", fastmath=_FLAGS, error_model="numpy")
_kernel = numba.njit(parallel=True, fastmath=_FLAGS, error_model="numpy", cache=True)


@cache
def level_tables(grid: Grid) -> tuple[Floats, Bytes]:
    """The nearest level, and its code, for each half-step from the lowest level to the highest."""
    levels = np.array(grid.levels, np.float32)
    middles = np.arange(2 * levels[0], 2 * levels[-1] + 1) / 2 + 0.25
    codes = np.abs(middles[:, None] - levels).argmin(axis=1)
    return levels[codes], codes.astype(np.uint8)


@_inline
def _clamp(x: np.float32, low: np.float32, high: np.float32) -> np.float32:
    above = x if x > low else low
    return above if above < high else high


@_inline
def _slot(x: np.float32, low: np.float32, high: np.float32) -> np.uint32:
    return np.uint32((_clamp(x, low, high) - low) * np.float32(2))


@_inline
def _reciprocal(step: np.float32) -> np.float32:
    return np.float32(1) / step if step != 0 else np.float32(0)


@_kernel
def round_nearest(
    groups: Floats,  # [N, G, width]
    importance: Floats,  # [G, width]
    steps: Floats,  # [N, G, trials]
    bases: Floats,
    table: Floats,
    code_table: Bytes,
    uniform: bool,
) -> tuple[Bytes, Indices]:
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
                        error = x - step * table[_slot(x * inverse, low, high)]
                        loss += weights[j] * error * error
                if loss < least:
                    best, least = trial, loss
            choices[row, group] = best
            inverse, base = _reciprocal(steps[row, group, best]), bases[row, group, best]
            for j in range(width):
                codes[row, group, j] = code_table[_slot((values[j] - base) * inverse, low, high)]
    return codes, choices


@_kernel
def round_with_feedback(
    weights: Floats,  # [N, width], in the order of visiting
    carried: Floats,  # [N, width]: what the errors of earlier groups add to each weight
    coupling: Floats,  # [width, width]: the share of column i's error that column j takes on
    costs: Floats,  # [width]: the loss for each squared unit by which a column misses
    steps: Floats,  # [N, trials]
    bases: Floats,
    table: Floats,
    code_table: Bytes,
    uniform: bool,
) -> tuple[Bytes, Floats, Indices]:
    """Run GPTQ's column loop through one group under every candidate, and keep each row's best.

    A vector lane is one candidate of one row. Returns the codes, weight − value, and the choices.
    """
    rows, width = weights.shape
    trials = steps.shape[1]
    low, high = table[0], table[-1]
    codes = np.empty((rows, width), np.uint8)
    errors = np.empty((rows, width), np.float32)
    choices = np.empty(rows, np.int64)
    tile = max(1, LANES // trials)
    task = max(tile, ROWS_PER_TASK // tile * tile)
    for index in numba.prange((rows + task - 1) // task):
        lane_errors = np.empty((width, tile * trials), np.float32)
        lane_levels = np.empty((width, tile * trials), np.float32)
        weight, aim = np.empty(tile * trials, np.float32), np.empty(tile * trials, np.float32)
        inverse, loss = np.empty(tile * trials, np.float32), np.empty(tile * trials, np.float32)
        end = min(rows, (index + 1) * task)
        for first in range(index * task, end, tile):
            count = min(tile, end - first)
            lanes = count * trials
            step, base = steps[first : first + count].ravel(), bases[first : first + count].ravel()
            for lane in range(lanes):
                inverse[lane], loss[lane] = _reciprocal(step[lane]), 0

            for j in range(width):
                for row in range(count):
                    start = row * trials
                    weight[start : start + trials] = weights[first + row, j]
                    aim[start : start + trials] = weights[first + row, j] + carried[first + row, j]
                # Four earlier columns at a time, to load and store `aim` less often.
                for i in range(0, j - 3, 4):
                    c0, c1 = coupling[i, j], coupling[i + 1, j]
                    c2, c3 = coupling[i + 2, j], coupling[i + 3, j]
                    for lane in range(lanes):
                        aim[lane] += (
                            c0 * lane_errors[i, lane]
                            + c1 * lane_errors[i + 1, lane]
                            + c2 * lane_errors[i + 2, lane]
                            + c3 * lane_errors[i + 3, lane]
                        )
                for i in range(j - j % 4, j):
                    c0 = coupling[i, j]
                    for lane in range(lanes):
                        aim[lane] += c0 * lane_errors[i, lane]

                if uniform:
                    for lane in range(lanes):
                        x = (aim[lane] - base[lane]) * inverse[lane]
                        lane_levels[j, lane] = np.rint(_clamp(x, low, high))
                else:
                    for lane in range(lanes):
                        x = (aim[lane] - base[lane]) * inverse[lane]
                        lane_levels[j, lane] = table[_slot(x, low, high)]
                cost = costs[j]
                for lane in range(lanes):
                    value = step[lane] * lane_levels[j, lane] + base[lane]
                    lane_errors[j, lane] = weight[lane] - value
                    loss[lane] += cost * (aim[lane] - value) * (aim[lane] - value)

            for row in range(count):
                choice = np.argmin(loss[row * trials : (row + 1) * trials])
                lane = row * trials + int(choice)
                choices[first + row] = choice
                for j in range(width):
                    codes[first + row, j] = code_table[_slot(lane_levels[j, lane], low, high)]
                    errors[first + row, j] = lane_errors[j, lane]
    return codes, errors, choices

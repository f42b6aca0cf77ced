"""This CPU kernel quantizes to a codebook by searching all entries, with a row in each SIMD lane.

The cost of an entry is its weighted squared distance from the target. The low 16 bits of a cost are
overwritten by a tag that identifies the entry, with four bits for each of its quarters (see
`Codebook.tree`). A minimum over costs is then also an argmin, at the price of 1% of precision in
near ties.
"""

from typing import Any

import numba
import numpy as np

from quantizers.kernels.codebook import VECTOR_SIZE
from quantizers.kernels.cpu import simd
from quantizers.kernels.cpu.jit import Codes, Floats, Indices, kernel, subroutine
from quantizers.kernels.cpu.scalar_search import table_index
from quantizers.kernels.cpu.simd import LANES, if_less, load, minimum, splat, splat_bits, store

Tree = tuple[Floats, Indices, Indices, Indices, Indices]


@subroutine
def _quarter_costs(
    magnitudes: Floats, weights: Floats, quarters: Floats, plain: Floats, flips: Floats
) -> None:
    """Store in `plain` the cost of each distinct quarter at each of an entry's four places.

    Store in `flips` the least that giving one of its levels the wrong sign would add.
    """
    count, length = quarters.shape
    for place in range(4):
        for quarter in range(count):
            cost, flip = splat(0), splat(np.inf)
            for k in range(length):
                j, value = place * length + k, quarters[quarter, k]
                delta = load(magnitudes, j) - splat(value)
                cost = cost + splat(weights[j]) * delta * delta
                flip = minimum(flip, splat(4 * weights[j] * value) * load(magnitudes, j))
            store(plain, place * count + quarter, cost)
            store(flips, place * count + quarter, flip)


@subroutine
def _least_cost(tree: Tree, plain: Floats, flips: Floats, buffer: Floats, flip_half: int) -> Any:
    """Return the least tagged cost. If `flip_half` is 0 or 1, that half has one wrong sign."""
    quarters, firsts, seconds, starts, following = tree
    count = len(quarters)
    for half in range(len(seconds)):
        a, b = 2 * count + seconds[half, 0], 3 * count + seconds[half, 1]
        cost = load(plain, a) + load(plain, b)
        if flip_half == 1:
            cost = cost + minimum(load(flips, a), load(flips, b))
        tag = seconds[half, 0] << 8 | seconds[half, 1] << 12
        store(buffer, half, cost & splat_bits(~0xFFFF) | splat_bits(tag))
    best = splat(np.inf)
    for half in range(len(firsts)):
        rest = splat(np.inf)
        for entry in range(starts[half], starts[half + 1]):
            rest = minimum(load(buffer, following[entry]), rest)
        a, b = firsts[half, 0], count + firsts[half, 1]
        cost = rest + load(plain, a) + load(plain, b)
        if flip_half == 0:
            cost = cost + minimum(load(flips, a), load(flips, b))
        tag = rest & splat_bits(0xFF00) | splat_bits(firsts[half, 0] | firsts[half, 1] << 4)
        best = minimum(cost & splat_bits(~0xFFFF) | tag, best)
    return best


@subroutine
def _decode_entry(cost: Any, quarters: Floats, out: Floats) -> None:
    """Store in `out` the entry that a cost's tag identifies."""
    count, length = quarters.shape
    for place in range(4):
        index = simd.bits_to_float(cost & splat_bits(15 << 4 * place)) * splat(1 / 16**place)
        for k in range(length):
            value = splat(quarters[0, k])
            for quarter in range(1, count):
                value = if_less(splat(quarter - 0.5), index, splat(quarters[quarter, k]), value)
            store(out, place * length + k, value)


@subroutine
def _nearest_vector(
    x: Floats, weights: Floats, tree: Tree, signed: bool, even: bool, buffer: Floats, out: Floats
) -> None:
    """Store in `out` the storable vector of levels with the least Σ weightsⱼ (xⱼ − levelⱼ)²."""
    quarters = tree[0]
    size, count = 4 * quarters.shape[1], 4 * len(quarters)
    zero, one = splat(0), splat(1)
    # Four buffers are cut from the front of `buffer`.
    magnitudes, buffer = buffer[:VECTOR_SIZE], buffer[VECTOR_SIZE:]
    costs, buffer = buffer[:VECTOR_SIZE], buffer[VECTOR_SIZE:]
    plain, flips, buffer = buffer[:count], buffer[count : 2 * count], buffer[2 * count :]
    parity = one
    for j in range(VECTOR_SIZE):
        sign = if_less(load(x, j), zero, splat(-1 if signed else 1), one)
        store(magnitudes, j, load(x, j) * sign)
        parity = parity * sign

    # Find each entry. If the number of minuses is odd and must be even, the entry whose cost rises
    # least by it takes one wrong sign.
    flipped, least = splat(-1), splat(np.inf)
    for start in range(0, VECTOR_SIZE, size):
        _quarter_costs(magnitudes[start:], weights[start:], quarters, plain, flips)
        store(costs, start, _least_cost(tree, plain, flips, buffer, -1))
        if even:
            in_first = _least_cost(tree, plain, flips, buffer, 0)
            in_second = _least_cost(tree, plain, flips, buffer, 1)
            store(costs, start + 1, minimum(in_first, in_second))
            extra = load(costs, start + 1) - load(costs, start)
            extra = if_less(parity, zero, extra, splat(np.inf))
            flipped, least = if_less(extra, least, splat(start), flipped), minimum(extra, least)
    for start in range(0, VECTOR_SIZE, size):
        distance = (flipped - splat(start)) * (flipped - splat(start))
        cost = if_less(distance, one, load(costs, start + even), load(costs, start))
        _decode_entry(cost, quarters, out[start:])

    # Restore the signs, with the wrong one, if any, on the level where it costs least.
    flipped, least = splat(-1), splat(np.inf)
    for j in range(VECTOR_SIZE if even else 0):
        extra = splat(weights[j]) * load(magnitudes, j) * load(out, j)
        extra = if_less(parity, zero, extra, splat(np.inf))
        flipped, least = if_less(extra, least, splat(j), flipped), minimum(extra, least)
    for j in range(VECTOR_SIZE if signed else 0):
        level = if_less(load(x, j), zero, zero - load(out, j), load(out, j))
        distance = (flipped - splat(j)) * (flipped - splat(j))
        store(out, j, if_less(distance, one, zero - level, level))


@subroutine
def _loss(x: Floats, levels: Floats, metric: Floats) -> Any:
    """Return δ M δᵀ, where δ = x − levels."""
    total = splat(0)
    for j in range(VECTOR_SIZE):
        row_sum = splat(0)
        for i in range(VECTOR_SIZE):
            row_sum = row_sum + splat(metric[j, i]) * (load(x, i) - load(levels, i))
        total = total + row_sum * (load(x, j) - load(levels, j))
    return total


@subroutine
def _keep_better(loss: Any, least: Any, nearest: Floats, kept: Floats, shift: np.float32) -> Any:
    """Copy `nearest` + `shift` to `kept` in the lanes where `loss` wins. Return the lower loss."""
    for j in range(len(nearest)):
        store(kept, j, if_less(least, loss, load(kept, j), load(nearest, j) + splat(shift)))
    return if_less(least, loss, least, loss)


@kernel
def search_codebook(
    groups: Floats,  # [N, G, width]
    feedback: Floats,  # [width, width]: the share of column i's error that a later vector takes on
    metrics: Floats,  # [G, width, VECTOR_SIZE]: a vector that misses by δ loses δ M δᵀ
    steps: Floats,  # [N, G, C]: the candidates
    tree: Tree,
    shifts: Floats,
    signed: bool,
    even: bool,
    level_table: Floats,
    code_table: Codes,
) -> tuple[Codes, Floats, Indices]:
    """Quantize each group, a vector at a time, under every candidate step, and keep the best.

    Entries are compared by M's diagonal, and shifts and steps by all of M. Return the codes, the
    errors w − q, and the index of each group's best step.
    """
    rows, count, width = groups.shape
    codes = np.empty(groups.shape, np.uint8)
    errors = np.empty(groups.shape, np.float32)
    choices = np.empty((rows, count), np.int64)
    for task in numba.prange((rows + LANES - 1) // LANES * count):
        first, group = np.int64(task) // count * LANES, np.int64(task) % count
        weight = simd.load_tile(groups[:, group], first)
        tile_steps = simd.load_tile(steps[:, group], first)
        buffer = simd.new_vectors(2 * VECTOR_SIZE + 8 * len(tree[0]) + len(tree[2]))
        x, nearest = simd.new_vectors(VECTOR_SIZE), simd.new_vectors(VECTOR_SIZE)
        weights = np.empty(VECTOR_SIZE, np.float32)
        scaled = simd.new_vectors(width)  # the weights in steps
        chosen, kept = simd.new_vectors(width), simd.new_vectors(width)  # current and best levels
        zero = splat(0)
        best, least = zero, splat(np.inf)
        # A candidate here is a step together with a row of `shifts`.
        for candidate in range(len(tile_steps) * len(shifts)):
            step, loss = load(tile_steps, candidate // len(shifts)), zero
            inverse = if_less(zero, step, splat(1) / step, zero)
            for j in range(width):
                store(scaled, j, load(weight, j) * inverse)
            for start in range(0, width, VECTOR_SIZE):
                metric, lowest = metrics[group, start : start + VECTOR_SIZE], splat(np.inf)
                for shift in shifts[candidate % len(shifts)]:
                    for j in range(VECTOR_SIZE):
                        target = load(scaled, start + j) - splat(shift)
                        for i in range(start):
                            error = load(scaled, i) - load(chosen, i)
                            target = target + splat(feedback[i, start + j]) * error
                        store(x, j, target)
                        weights[j] = metric[j, j]
                    _nearest_vector(x, weights, tree, signed, even, buffer, nearest)
                    shift_loss = _loss(x, nearest, metric)
                    lowest = _keep_better(shift_loss, lowest, nearest, chosen[start:], shift)
                loss = loss + lowest * step * step
            best = if_less(least, loss, best, splat(candidate // len(shifts)))
            least = _keep_better(loss, least, chosen, kept, np.float32(0))

        store(x, 0, best)
        for lane in range(min(LANES, rows - first)):
            row, choice = first + lane, np.int64(x[0, lane])
            choices[row, group] = choice
            for j in range(width):
                index = table_index(kept[j, lane], level_table[0], level_table[-1])
                codes[row, group, j] = code_table[index]
                errors[row, group, j] = weight[j, lane] - tile_steps[choice, lane] * kept[j, lane]
    return codes, errors, choices

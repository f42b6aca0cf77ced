"""Rounding to a codebook: an exact search of all its entries, with a row in each vector lane.

A cost carries the entry that it belongs to in its low 16 bits, four for each quarter. The least
cost then names its entry, at the price of 1% of precision in near ties.
"""

from typing import Any

import numba
import numpy as np

from quantizers.kernels.codebook import VECTOR
from quantizers.kernels.cpu.rounding import Codes, Floats, Indices, kernel, slot, step_of_kernel
from quantizers.kernels.cpu.simd import (
    LANES,
    bits_as_number,
    by_lane,
    if_less,
    load,
    minimum,
    new_table,
    spread,
    spread_bits,
    store,
)

Tree = tuple[Floats, Indices, Indices, Indices, Indices]


@step_of_kernel
def _price_quarters(
    sizes: Floats, weights: Floats, quarters: Floats, plain: Floats, flips: Floats
) -> None:
    """Each kind of quarter at each of the four places, and what its cheapest wrong sign adds."""
    kinds, length = quarters.shape
    for place in range(4):
        for kind in range(kinds):
            cost, flip = spread(0), spread(np.inf)
            for k in range(length):
                j, value = place * length + k, quarters[kind, k]
                miss = load(sizes, j) - spread(value)
                cost = cost + spread(weights[j]) * miss * miss
                flip = minimum(flip, spread(4 * weights[j] * value) * load(sizes, j))
            store(plain, place * kinds + kind, cost)
            store(flips, place * kinds + kind, flip)


@step_of_kernel
def _cheapest(tree: Tree, plain: Floats, flips: Floats, room: Floats, flip_in: int) -> Any:
    """The least cost of an entry, with one wrong sign in the half `flip_in` if that is 0 or 1."""
    quarters, firsts, seconds, starts, following = tree
    kinds = len(quarters)
    for half in range(len(seconds)):
        a, b = 2 * kinds + seconds[half, 0], 3 * kinds + seconds[half, 1]
        cost = load(plain, a) + load(plain, b)
        if flip_in == 1:
            cost = cost + minimum(load(flips, a), load(flips, b))
        name = seconds[half, 0] << 8 | seconds[half, 1] << 12
        store(room, half, cost & spread_bits(~0xFFFF) | spread_bits(name))
    best = spread(np.inf)
    for half in range(len(firsts)):
        rest = spread(np.inf)
        for entry in range(starts[half], starts[half + 1]):
            rest = minimum(load(room, following[entry]), rest)
        a, b = firsts[half, 0], kinds + firsts[half, 1]
        cost = rest + load(plain, a) + load(plain, b)
        if flip_in == 0:
            cost = cost + minimum(load(flips, a), load(flips, b))
        name = rest & spread_bits(0xFF00) | spread_bits(firsts[half, 0] | firsts[half, 1] << 4)
        best = minimum(cost & spread_bits(~0xFFFF) | name, best)
    return best


@step_of_kernel
def _spell(cost: Any, quarters: Floats, out: Floats) -> None:
    """The entry that a cost names."""
    kinds, length = quarters.shape
    for place in range(4):
        found = bits_as_number(cost & spread_bits(15 << 4 * place)) * spread(1 / 16**place)
        for k in range(length):
            value = spread(quarters[0, k])
            for kind in range(1, kinds):
                value = if_less(spread(kind - 0.5), found, spread(quarters[kind, k]), value)
            store(out, place * length + k, value)


@step_of_kernel
def _nearest_vector(
    x: Floats, weights: Floats, tree: Tree, signed: bool, even: bool, room: Floats, out: Floats
) -> None:
    """The levels with the least Σ weightsⱼ (xⱼ − levelⱼ)²."""
    quarters = tree[0]
    size, kinds, zero, one = 4 * quarters.shape[1], 4 * len(quarters), spread(0), spread(1)
    sizes, costs, room = room[:VECTOR], room[VECTOR : 2 * VECTOR], room[2 * VECTOR :]
    plain, flips, room = room[:kinds], room[kinds : 2 * kinds], room[2 * kinds :]
    parity = one
    for j in range(VECTOR):
        sign = if_less(load(x, j), zero, spread(-1 if signed else 1), one)
        store(sizes, j, load(x, j) * sign)
        parity = parity * sign

    # With an odd number of minuses, the entry that loses least by it takes a wrong sign.
    loser, least = spread(-1), spread(np.inf)
    for at in range(0, VECTOR, size):
        _price_quarters(sizes[at:], weights[at:], quarters, plain, flips)
        store(costs, at, _cheapest(tree, plain, flips, room, -1))
        if even:
            early, late = (
                _cheapest(tree, plain, flips, room, 0),
                _cheapest(tree, plain, flips, room, 1),
            )
            store(costs, at + 1, minimum(early, late))
            extra = if_less(parity, zero, load(costs, at + 1) - load(costs, at), spread(np.inf))
            loser, least = if_less(extra, least, spread(at), loser), minimum(extra, least)
    for at in range(0, VECTOR, size):
        distance = (loser - spread(at)) * (loser - spread(at))
        _spell(if_less(distance, one, load(costs, at + even), load(costs, at)), quarters, out[at:])

    loser, least = spread(-1), spread(np.inf)
    for j in range(VECTOR if even else 0):
        extra = spread(weights[j]) * load(sizes, j) * load(out, j)
        extra = if_less(parity, zero, extra, spread(np.inf))
        loser, least = if_less(extra, least, spread(j), loser), minimum(extra, least)
    for j in range(VECTOR if signed else 0):
        level = if_less(load(x, j), zero, zero - load(out, j), load(out, j))
        distance = (loser - spread(j)) * (loser - spread(j))
        store(out, j, if_less(distance, one, zero - level, level))


@step_of_kernel
def _loss(x: Floats, levels: Floats, metric: Floats) -> Any:
    total = spread(0)
    for j in range(VECTOR):
        pull = spread(0)
        for i in range(VECTOR):
            pull = pull + spread(metric[j, i]) * (load(x, i) - load(levels, i))
        total = total + pull * (load(x, j) - load(levels, j))
    return total


@step_of_kernel
def _keep_better(loss: Any, least: Any, found: Floats, kept: Floats, shift: np.float32) -> Any:
    for j in range(len(found)):
        store(kept, j, if_less(least, loss, load(kept, j), load(found, j) + spread(shift)))
    return if_less(least, loss, least, loss)


@kernel
def quantize_vectors(
    groups: Floats,  # [N, G, width]
    coupling: Floats,  # [width, width]: the share of column i's error that a later vector takes on
    metrics: Floats,  # [G, width, VECTOR]: a vector that misses by δ loses δᵀMδ
    steps: Floats,  # [N, G, trials]
    tree: Tree,
    shifts: Floats,
    signed: bool,
    even: bool,
    table: Floats,
    code_table: Codes,
) -> tuple[Codes, Floats, Indices]:
    """Round each group a vector at a time under every step, and keep the best.

    Entries are compared by M's diagonal. Returns the codes, weight − value, and the choices.
    """
    rows, count, width = groups.shape
    codes = np.empty(groups.shape, np.uint8)
    errors = np.empty(groups.shape, np.float32)
    choices = np.empty((rows, count), np.int64)
    for task in numba.prange((rows + LANES - 1) // LANES * count):
        first, group = np.int64(task) // count * LANES, np.int64(task) % count
        weight, all_steps = by_lane(groups[:, group], first), by_lane(steps[:, group], first)
        room = new_table(2 * VECTOR + 8 * len(tree[0]) + len(tree[2]))
        x, found, weights = new_table(VECTOR), new_table(VECTOR), np.empty(VECTOR, np.float32)
        scaled, chosen, kept = new_table(width), new_table(width), new_table(width)
        zero = spread(0)
        best, least = zero, spread(np.inf)
        for trial in range(len(all_steps) * len(shifts)):
            step, loss = load(all_steps, trial // len(shifts)), zero
            inverse = if_less(zero, step, spread(1) / step, zero)
            for j in range(width):
                store(scaled, j, load(weight, j) * inverse)
            for at in range(0, width, VECTOR):
                metric, lowest = metrics[group, at : at + VECTOR], spread(np.inf)
                for shift in shifts[trial % len(shifts)]:
                    for j in range(VECTOR):
                        aim = load(scaled, at + j) - spread(shift)
                        for i in range(at):
                            error = load(scaled, i) - load(chosen, i)
                            aim = aim + spread(coupling[i, at + j]) * error
                        store(x, j, aim)
                        weights[j] = metric[j, j]
                    _nearest_vector(x, weights, tree, signed, even, room, found)
                    lowest = _keep_better(
                        _loss(x, found, metric), lowest, found, chosen[at:], shift
                    )
                loss = loss + lowest * step * step
            best = if_less(least, loss, best, spread(trial // len(shifts)))
            least = _keep_better(loss, least, chosen, kept, np.float32(0))

        store(x, 0, best)
        for lane in range(min(LANES, rows - first)):
            row, pick = first + lane, np.int64(x[0, lane])
            choices[row, group] = pick
            for j in range(width):
                codes[row, group, j] = code_table[slot(kept[j, lane], table[0], table[-1])]
                errors[row, group, j] = weight[j, lane] - all_steps[pick, lane] * kept[j, lane]
    return codes, errors, choices

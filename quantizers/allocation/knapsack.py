"""Spending bytes where they buy the most: which grid each matrix gets."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantizers.allocation.sensitivity import FEEDBACK, INPUT_BLOCKS, NEAREST, Sensitivity
from quantizers.kernels.matmul import chunks
from quantizers.methods.method import Method
from quantizers.methods.rtn import rtn
from quantizers.qtypes.qtype import QuantType

Key = TypeVar("Key")
SAMPLED_ROWS = 64
# Sizes are rounded up to whole cells, which wastes about one part in a thousand.
CELLS = 1 << 17
PRICES: list[float] = np.geomspace(1e-24, 1e6, 1 << 14).tolist()


def relative_error(weight: Tensor, qtype: QuantType) -> float:
    """All that can be said of a grid's harm with no text."""
    noise = energy = 0.0
    for rows in chunks(*weight.shape):
        slab = weight[rows].float()
        noise += float((rtn(slab, qtype).dequantize() - slab).square_().sum())
        energy += float(slab.square().sum())
    return noise / max(energy, 1e-30)


def estimated_klds(
    weight: Tensor,
    qtypes: Sequence[QuantType],
    sensitivity: Sensitivity,
    method: Method,
    correction: float = 1.0,
) -> list[float]:
    """Of the matrix on each grid, from a sample of rows drawn in proportion to what is at stake.

    The `correction` is for rounding with feedback, and not for the engine's rounding of inputs.
    """
    kind = FEEDBACK if method.calibrated and method.calibrated.feedback else NEAREST
    rows, scales = sensitivity.rows[kind], sensitivity.scales[kind]
    weighings = torch.cat([sensitivity.columns[kind, None], sensitivity.noise[kind]]).T
    sums = torch.cat([weight[s].float().square() @ weighings for s in chunks(*weight.shape)])
    energies, input_klds = sums[:, 0], sensitivity.rows[FEEDBACK] @ sums[:, 1:]
    stakes = (rows * energies).double().cumsum(0)
    if not stakes[-1] > 0:
        return [0.0] * len(qtypes)
    marks = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * stakes[-1]
    drawn = torch.searchsorted(stakes, marks)
    at_stake = stakes[-1] * (correction if kind == FEEDBACK else 1)
    sample, columns = weight[drawn] * scales, sensitivity.columns[kind] / scales**2

    def kld(qtype: QuantType) -> float:
        rounded = method.quantize_matrix(sample, qtype, columns)
        noise = (rounded.dequantize() - sample).square_() @ columns
        # An engine rounds inputs in the widest blocks that the weights have.
        block = bisect_left(INPUT_BLOCKS[:-1], qtype.super_block or qtype.group or 0)
        return float(at_stake * (noise / energies[drawn]).mean() + input_klds[block])

    return [kld(qtype) for qtype in qtypes]


def cheapest_share(costs: Mapping[Key, float], sizes: Mapping[Key, int], ratio: float) -> set[Key]:
    """The matrices with the least cost for each weight, up to `ratio` of all the weights."""
    room = ratio * sum(sizes.values())
    chosen = set()
    for name in sorted(costs, key=lambda name: costs[name] / sizes[name]):
        if sizes[name] <= room:
            chosen.add(name)
            room -= sizes[name]
    return chosen


def cheapest_within(
    costs: Sequence[Sequence[float]], sizes: Sequence[Sequence[int]], budget: int
) -> list[int]:
    """One option of each item, for the least total cost within a budget that the smallest meet.

    This is the multiple-choice knapsack problem, solved by dynamic programming.
    """
    if budget >= sum(map(max, sizes)):
        return [int(np.argmin(options)) for options in costs]
    room = budget - sum(map(min, sizes))
    cell = max(1, -(-room // CELLS))
    widths = [[-(-(size - min(options)) // cell) for size in options] for options in sizes]

    least = np.zeros(room // cell + 1)  # for the items so far, in at most so many cells
    picks = []
    for item_costs, item_widths in zip(costs, widths, strict=True):
        totals = np.full((len(item_costs), len(least)), np.inf)
        for total, cost, width in zip(totals, item_costs, item_widths, strict=True):
            total[width:] = least[: max(0, len(least) - width)] + cost
        least = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))

    chosen, cells = [], len(least) - 1
    for pick, item_widths in zip(picks[::-1], widths[::-1], strict=True):
        chosen.append(int(pick[cells]))
        cells -= item_widths[chosen[-1]]
    return chosen[::-1]


def price_of_time(
    costs: Sequence[Sequence[float]],
    sizes: Sequence[Sequence[int]],
    times: Sequence[Sequence[float]],
    budget: int,
    most_time: float,
    worth: float,
) -> float:
    """The least cost for a unit of time at which the cheapest mix in the budget is fast enough.

    Cost comes first, so it stops short where 1% less time would cost `worth`% more.
    Bytes get a price too, so that each item chooses by itself. That is close, and quick.
    """
    longest = max(map(len, costs))
    cost, size, time = (
        np.array([np.pad(options, (0, longest - len(options)), "edge") for options in table])
        for table in (costs, sizes, times)
    )

    def spent(table: NDArray[Any], for_time: float, for_bytes: float) -> float:
        picks = (cost + for_time * time + for_bytes * size).argmin(1)
        return float(table[np.arange(len(table)), picks].sum())

    def high_enough(for_time: float) -> bool:
        for_bytes = _least_price(lambda price: spent(size, for_time, price) <= budget)
        taken, lost = (spent(table, for_time, for_bytes) for table in (time, cost))
        return taken <= most_time or for_time * taken >= worth * lost

    return _least_price(high_enough)


def _least_price(enough: Callable[[float], bool]) -> float:
    return 0.0 if enough(0.0) else PRICES[bisect_left(PRICES[:-1], True, key=enough)]

"""These functions choose among options that each have a cost, such as a KLD, and a size."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Key = TypeVar("Key")
# The dynamic program has so many cells. Sizes are rounded up to cells, which wastes about 0.1%.
CELLS = 1 << 17
MULTIPLIERS: list[float] = np.geomspace(1e-24, 1e6, 1 << 14).tolist()


def cheapest_fraction(
    costs: Mapping[Key, float], sizes: Mapping[Key, int], ratio: float
) -> set[Key]:
    """Choose the items with the least cost for their size, up to `ratio` of the total size."""
    remaining = ratio * sum(sizes.values())
    chosen = set()
    for name in sorted(costs, key=lambda name: costs[name] / sizes[name]):
        if sizes[name] <= remaining:
            chosen.add(name)
            remaining -= sizes[name]
    return chosen


def cheapest_within(
    costs: Sequence[Sequence[float]], sizes: Sequence[Sequence[int]], budget: int
) -> list[int]:
    """Choose one option of each item, for the least total cost within the budget.

    This is the multiple-choice knapsack problem, solved by dynamic programming. The smallest
    options must fit in the budget.
    """
    if budget >= sum(map(max, sizes)):
        return [int(np.argmin(options)) for options in costs]
    spare = budget - sum(map(min, sizes))
    cell = max(1, -(-spare // CELLS))
    # An option's width is how many more cells it takes than the item's smallest.
    widths = [[-(-(size - min(options)) // cell) for size in options] for options in sizes]

    least_cost = np.zeros(spare // cell + 1)  # of the items so far, in at most so many cells
    best_options = []
    for item_costs, item_widths in zip(costs, widths, strict=True):
        totals = np.full((len(item_costs), len(least_cost)), np.inf)
        for total, cost, width in zip(totals, item_costs, item_widths, strict=True):
            total[width:] = least_cost[: max(0, len(least_cost) - width)] + cost
        least_cost = totals.min(0)
        best_options.append(totals.argmin(0).astype(np.uint8))

    chosen, cells = [], len(least_cost) - 1
    for best, item_widths in zip(best_options[::-1], widths[::-1], strict=True):
        chosen.append(int(best[cells]))
        cells -= item_widths[chosen[-1]]
    return chosen[::-1]


def time_penalty(
    costs: Sequence[Sequence[float]],
    sizes: Sequence[Sequence[int]],
    times: Sequence[Sequence[float]],
    budget: int,
    max_time: float,
    max_tradeoff: float,
) -> float:
    """Return the least λ for which the mix that minimizes cost + λ · time decodes in `max_time`.

    Quality comes first, so λ stops growing once saving 1% of the time would add `max_tradeoff`% to
    the cost. The byte budget gets a Lagrange multiplier too, so that each item chooses alone. That
    is close to the knapsack's answer, and much quicker.
    """
    longest = max(map(len, costs))
    cost, size, time = (
        np.array([np.pad(options, (0, longest - len(options)), "edge") for options in table])
        for table in (costs, sizes, times)
    )

    def total(table: NDArray[Any], per_time: float, per_byte: float) -> float:
        chosen = (cost + per_time * time + per_byte * size).argmin(1)
        return float(table[np.arange(len(table)), chosen].sum())

    def is_enough(per_time: float) -> bool:
        per_byte = _least_multiplier(lambda each: total(size, per_time, each) <= budget)
        total_time, total_cost = (total(table, per_time, per_byte) for table in (time, cost))
        return total_time <= max_time or per_time * total_time >= max_tradeoff * total_cost

    return _least_multiplier(is_enough)


def _least_multiplier(is_enough: Callable[[float], bool]) -> float:
    return (
        0.0 if is_enough(0.0) else MULTIPLIERS[bisect_left(MULTIPLIERS[:-1], True, key=is_enough)]
    )

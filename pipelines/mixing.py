"""Choosing a grid for each matrix: to fit a size, or to meet OpenVINO's ratio."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from operator import getitem

import torch
from torch import Tensor

from converters.plan import Ladder
from pipelines.cached_tensors import cached_tensors
from pipelines.model import Model
from pipelines.progress import step
from pipelines.scratch import scratch_tensor
from quantizers.allocation import (
    cheapest_share,
    cheapest_within,
    estimated_klds,
    price_of_time,
    relative_error,
)
from quantizers.grids import Grid
from quantizers.sensitivity import Sensitivity, sensitivities

SENSITIVITY_TOKENS = 4096

# The harm that a matrix would do on each of some grids.
Harm = Callable[[str, Sequence[Grid]], list[float]]


def harm_estimate(model: Model, method: str, calibration: Callable[[], Tensor] | None) -> Harm:
    source = model.source
    if calibration is None:
        return lambda name, grids: [relative_error(source.weight(name), grid) for grid in grids]
    measured = _sensitivities(model, calibration())

    def harm(name: str, grids: Sequence[Grid]) -> list[float]:
        uses = {name, "head"} if name == source.decoder.head else {name}
        keys = [field.name for field in fields(Sensitivity)]
        each = [Sensitivity(*(measured[f"{use}:{key}"] for key in keys)) for use in uses]
        klds = [estimated_klds(source.weight(name), grids, use, method) for use in each]
        return [sum(parts) for parts in zip(*klds, strict=True)]

    return harm


@dataclass(frozen=True)
class Mix:
    grids: Mapping[str, Grid]  # matrices without one stay float
    most_bytes: int
    harm: float


def best_mixes(ladder: Ladder, harm: Harm) -> Callable[[int], Mix]:
    """The function from a number of bytes to the least harmful mix within them."""
    costs: list[list[float]] = []
    with step("Weighing the types", len(ladder.rungs)) as tick:
        for names, rungs in ladder.rungs.items():
            grids = list(filter(None, rungs))
            totals = map(sum, zip(*(harm(name, grids) for name in names), strict=True))
            by_grid = dict(zip(grids, totals, strict=True))
            costs.append([by_grid[grid] if grid else 0.0 for grid in rungs])
            tick()
    sizes = [list(rungs.values()) for rungs in ladder.rungs.values()]

    def within(budget: int) -> Mix:
        room, priced = budget - ladder.fixed_bytes, costs
        if pace := ladder.pace:
            times = [list(rungs.values()) for rungs in pace.times.values()]
            price = price_of_time(costs, sizes, times, room, pace.most_time(budget), pace.dearest)
            priced = [
                [cost + price * time for cost, time in zip(*options, strict=True)]
                for options in zip(costs, times, strict=True)
            ]
        picks = cheapest_within(priced, sizes, room)
        grids = {
            name: grid
            for (names, rungs), pick in zip(ladder.rungs.items(), picks, strict=True)
            for name in names
            if (grid := list(rungs)[pick])
        }
        size = ladder.fixed_bytes + sum(map(getitem, sizes, picks))
        return Mix(grids, size, sum(map(getitem, costs, picks)))

    return within


def least_harmed(model: Model, grids: Mapping[str, Grid], ratio: float, harm: Harm) -> set[str]:
    """The matrices, `ratio` of the weights at most, that lose least on their `grids`."""
    costs = {}
    with step("Choosing the 4-bit matrices", len(grids)) as tick:
        for name, grid in grids.items():
            (costs[name],) = harm(name, [grid])
            tick()
    return cheapest_share(costs, {name: model.source.weight(name).numel() for name in grids}, ratio)


def _sensitivities(model: Model, windows: Tensor) -> dict[str, Tensor]:
    decoder = model.source.decoder
    count = min(len(windows), max(1, SENSITIVITY_TOKENS // windows.shape[1]))
    # Drawn at random, since the model's own text cycles through its kinds.
    drawn = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    few = windows[drawn[:count]]

    def measure() -> dict[str, Tensor]:
        allocate = partial(scratch_tensor, model.cache)
        with step("Measuring sensitivities", 2 * decoder.blocks) as tick:
            found = sensitivities(decoder, model.on_device, few, model.dtype, tick, allocate)
        return {f"{name}:{key}": t for name, each in found.items() for key, t in vars(each).items()}

    return cached_tensors(model.cache, "sensitivities", (model.cache_key, few), measure)

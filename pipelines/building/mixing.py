"""Choosing a grid for each matrix: to fit a size, or to meet a ratio."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from math import prod
from operator import getitem

import torch
from torch import Tensor

from converters.export.modules import fused_with, linear_modules
from converters.export.plan import Choices
from converters.sizes import size_bytes
from pipelines.building.calibration import calibration_of
from pipelines.inputs.model import Model
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import step
from pipelines.store.cached_tensors import cached_tensors
from quantizers.grids.grid import Grid
from quantizers.kernels.products import rough_layers
from quantizers.mixing.allocation import (
    cheapest_share,
    cheapest_within,
    estimated_klds,
    price_of_time,
    relative_error,
)
from quantizers.mixing.corrections import correction
from quantizers.mixing.sensitivity import SENSITIVITY_TOKENS, Sensitivity, sensitivities

# The harm that a matrix would do on each of some grids.
Harm = Callable[[str, Sequence[Grid]], list[float]]


def harm_estimate(plan: Plan, job: Job, smoothed: bool = True) -> Harm:
    method, calibration = job.method, calibration_of(plan, job)
    assert method
    model = plan.model.as_seen_by(method)
    if calibration is None:
        return lambda name, grids: [relative_error(model.weight(name), grid) for grid in grids]
    decoder, measured = model.source.decoder, _sensitivities(model, calibration())

    def harm(name: str, grids: Sequence[Grid]) -> list[float]:
        uses = {each: each for each in decoder.pieces_of(name) if f"{each}:rows" in measured}
        uses |= {"head": name} if name == decoder.head else {}
        klds = []
        for use, matrix in uses.items():
            found = Sensitivity(*(measured[f"{use}:{key.name}"] for key in fields(Sensitivity)))
            found = found if smoothed else found.unsmoothed()
            share = correction(decoder, use)
            klds.append(estimated_klds(model.weight(matrix), grids, found, method, share))
        return [sum(parts) for parts in zip(*klds, strict=True)]

    return harm


@dataclass(frozen=True)
class Mix:
    grids: Mapping[str, Grid]  # matrices without one stay float
    most_bytes: int
    harm: float


def best_mixes(choices: Choices, harm: Harm) -> Callable[[int], Mix]:
    """The function from a number of bytes to the least harmful mix within them."""
    costs: list[list[float]] = []
    with step("Weighing the types", len(choices.options)) as tick:
        for names, options in choices.options.items():
            grids = list(filter(None, options))
            totals = map(sum, zip(*(harm(name, grids) for name in names), strict=True))
            by_grid = dict(zip(grids, totals, strict=True))
            costs.append([by_grid[grid] if grid else 0.0 for grid in options])
            tick()
    sizes = [list(options.values()) for options in choices.options.values()]

    def within(budget: int) -> Mix:
        room, priced = budget - choices.fixed_bytes, costs
        if limit := choices.time:
            times = [list(options.values()) for options in limit.times.values()]
            price = price_of_time(costs, sizes, times, room, limit.most_time(budget), limit.worth)
            priced = [
                [cost + price * time for cost, time in zip(*options, strict=True)]
                for options in zip(costs, times, strict=True)
            ]
        picks = cheapest_within(priced, sizes, room)
        grids = {
            name: grid
            for (names, options), pick in zip(choices.options.items(), picks, strict=True)
            for name in names
            if (grid := list(options)[pick])
        }
        size = choices.fixed_bytes + sum(map(getitem, sizes, picks))
        return Mix(grids, size, sum(map(getitem, costs, picks)))

    return within


def mixes_of(plan: Plan, job: Job) -> Callable[[int], Mix]:
    """Return `best_mixes` for a target. A mix that is too wide to be smoothed is chosen again, by
    estimates without smoothing."""
    choices, decoder = job.file.choices, plan.model.source.decoder
    assert choices
    mixes = cache(lambda smoothed: best_mixes(choices, harm_estimate(plan, job, smoothed)))

    def within(budget: int) -> Mix:
        if job.may_smooth and job.smooths(decoder, (mix := mixes(True)(budget)).grids):
            return mix
        return mixes(False)(budget)

    return within


def least_harmed(model: Model, grids: Mapping[str, Grid], ratio: float, harm: Harm) -> set[str]:
    """The matrices, `ratio` of the weights at most, that lose least on their `grids`."""
    costs: defaultdict[tuple[str, ...], float] = defaultdict(float)
    fused = fused_with(linear_modules(model.source))  # each such module is stored as one matrix
    with step("Choosing the 4-bit matrices", len(grids)) as tick:
        for name, grid in grids.items():
            costs[fused.get(name, (name,))] += harm(name, [grid])[0]
            tick()
    shapes = model.source.decoder.shapes()
    sizes = {names: sum(prod(shapes[name]) for name in names) for names in costs}
    return {name for names in cheapest_share(costs, sizes, ratio) for name in names}


def _sensitivities(model: Model, windows: Tensor) -> dict[str, Tensor]:
    decoder = model.source.decoder
    count = min(len(windows), max(1, SENSITIVITY_TOKENS // windows.shape[1]))
    # Drawn at random, since neighbours in a text are alike.
    drawn = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    few = windows[drawn[:count]]

    def measure() -> dict[str, Tensor]:
        allocate = partial(model.room, model.cache)
        # For one window at a time, bytes outrun float32 but not bfloat16.
        rough = rough_layers(model.dtype == torch.float32)
        with step("Measuring sensitivities", 2 * len(decoder.blocks)) as tick, rough:
            found = sensitivities(decoder, model.on_device, few, model.dtype, tick, allocate)
        return {f"{name}:{key}": t for name, each in found.items() for key, t in vars(each).items()}

    return cached_tensors(model.cache, "sensitivities", (model.cache_key, few), measure)


def chosen_grids(plan: Plan, job: Job) -> Mapping[str, Grid]:
    """For a target with a type or a size."""
    model, grids = plan.model, job.file.grids
    if not job.mixes:
        return grids if job.method else {}
    if job.file.choices and job.target.size:
        budget = size_bytes(job.target.size, model.source.decoder.parameters)
        return mixes_of(plan, job)(budget).grids
    assert job.file.ratio
    ratio, wider = job.file.ratio
    narrow = {name: grid for name, grid in grids.items() if grid.bits < wider.bits}

    def mixed(smoothed: bool) -> Mapping[str, Grid]:
        kept = least_harmed(model, narrow, ratio, harm_estimate(plan, job, smoothed))
        return {name: grid if name in kept else wider for name, grid in grids.items()}

    if job.may_smooth and job.smooths(model.source.decoder, chosen := mixed(True)):
        return chosen
    return mixed(False)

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
from quantizers.allocation.corrections import correction
from quantizers.allocation.estimates import estimated_klds, relative_error
from quantizers.allocation.knapsack import cheapest_share, cheapest_within, time_penalty
from quantizers.allocation.sensitivity import SENSITIVITY_TOKENS, Sensitivity, sensitivities
from quantizers.kernels.matmul import layer_matmul
from quantizers.qtypes.qtype import QuantType

# The harm that a matrix would do on each of some grids.
Harm = Callable[[str, Sequence[QuantType]], list[float]]


def harm_estimate(plan: Plan, job: Job, smoothed: bool = True) -> Harm:
    method, calibration = job.method, calibration_of(plan, job)
    assert method
    model = plan.model
    if calibration is None:
        return lambda name, qtypes: [
            relative_error(model.source.weight(name), qtype) for qtype in qtypes
        ]
    decoder, measured = model.source.decoder, _sensitivities(model, calibration())

    def harm(name: str, qtypes: Sequence[QuantType]) -> list[float]:
        uses = {each: each for each in decoder.slices_of(name) if f"{each}:rows" in measured}
        uses |= {"head": name} if name == decoder.head else {}
        klds = []
        for use, matrix in uses.items():
            found = Sensitivity(*(measured[f"{use}:{key.name}"] for key in fields(Sensitivity)))
            found = found if smoothed else found.unsmoothed()
            share = correction(decoder, use)
            klds.append(estimated_klds(model.source.weight(matrix), qtypes, found, method, share))
        return [sum(parts) for parts in zip(*klds, strict=True)]

    return harm


@dataclass(frozen=True)
class Mix:
    qtypes: Mapping[str, QuantType]  # matrices without one stay float
    most_bytes: int
    harm: float


def best_mixes(choices: Choices, harm: Harm) -> Callable[[int], Mix]:
    """The function from a number of bytes to the least harmful mix within them."""
    costs: list[list[float]] = []
    with step("Weighing the types", len(choices.options)) as tick:
        for names, options in choices.options.items():
            qtypes = list(filter(None, options))
            totals = map(sum, zip(*(harm(name, qtypes) for name in names), strict=True))
            by_qtype = dict(zip(qtypes, totals, strict=True))
            costs.append([by_qtype[qtype] if qtype else 0.0 for qtype in options])
            tick()
    sizes = [list(options.values()) for options in choices.options.values()]

    def within(budget: int) -> Mix:
        room, priced = budget - choices.fixed_bytes, costs
        if limit := choices.time:
            times = [list(options.values()) for options in limit.times.values()]
            price = time_penalty(costs, sizes, times, room, limit.most_time(budget), limit.worth)
            priced = [
                [cost + price * time for cost, time in zip(*options, strict=True)]
                for options in zip(costs, times, strict=True)
            ]
        picks = cheapest_within(priced, sizes, room)
        qtypes = {
            name: qtype
            for (names, options), pick in zip(choices.options.items(), picks, strict=True)
            for name in names
            if (qtype := list(options)[pick])
        }
        size = choices.fixed_bytes + sum(map(getitem, sizes, picks))
        return Mix(qtypes, size, sum(map(getitem, costs, picks)))

    return within


def mixes_of(plan: Plan, job: Job) -> Callable[[int], Mix]:
    """Return `best_mixes` for a target. A mix that is too wide to be smoothed is chosen again, by
    estimates without smoothing."""
    choices, decoder = job.file.choices, plan.model.source.decoder
    assert choices
    mixes = cache(lambda smoothed: best_mixes(choices, harm_estimate(plan, job, smoothed)))

    def within(budget: int) -> Mix:
        if job.may_smooth and job.smooths(decoder, (mix := mixes(True)(budget)).qtypes):
            return mix
        return mixes(False)(budget)

    return within


def least_harmed(
    model: Model, qtypes: Mapping[str, QuantType], ratio: float, harm: Harm
) -> set[str]:
    """The matrices, `ratio` of the weights at most, that lose least on their `qtypes`."""
    costs: defaultdict[tuple[str, ...], float] = defaultdict(float)
    fused = fused_with(linear_modules(model.source))  # each such module is stored as one matrix
    with step("Choosing the 4-bit matrices", len(qtypes)) as tick:
        for name, qtype in qtypes.items():
            costs[fused.get(name, (name,))] += harm(name, [qtype])[0]
            tick()
    shapes = model.source.decoder.shapes()
    sizes = {names: sum(prod(shapes[name]) for name in names) for names in costs}
    return {name for names in cheapest_share(costs, sizes, ratio) for name in names}


def _sensitivities(model: Model, sequences: Tensor) -> dict[str, Tensor]:
    decoder = model.source.decoder
    count = min(len(sequences), max(1, SENSITIVITY_TOKENS // sequences.shape[1]))
    # Drawn at random, since neighbours in a text are alike.
    drawn = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    few = sequences[drawn[:count]]

    def measure() -> dict[str, Tensor]:
        allocate = partial(model.room, model.cache)
        # For one window at a time, bytes outrun float32 but not bfloat16.
        matmul = layer_matmul(int8=model.dtype == torch.float32)
        with step("Measuring sensitivities", 2 * len(decoder.blocks)) as tick:
            found = sensitivities(
                decoder, model.on_device, few, model.dtype, tick, allocate, matmul
            )
        return {f"{name}:{key}": t for name, each in found.items() for key, t in vars(each).items()}

    return cached_tensors(model.cache, "sensitivities", (model.cache_key, few), measure)


def chosen_qtypes(plan: Plan, job: Job) -> Mapping[str, QuantType]:
    """For a target with a type or a size."""
    model, qtypes = plan.model, job.file.qtypes
    if not job.mixes:
        return qtypes if job.method else {}
    if job.file.choices and job.target.size:
        budget = size_bytes(job.target.size, model.source.decoder.parameters)
        return mixes_of(plan, job)(budget).qtypes
    assert job.file.ratio
    ratio, wider = job.file.ratio
    narrow = {name: qtype for name, qtype in qtypes.items() if qtype.bits < wider.bits}

    def mixed(smoothed: bool) -> Mapping[str, QuantType]:
        kept = least_harmed(model, narrow, ratio, harm_estimate(plan, job, smoothed))
        return {name: qtype if name in kept else wider for name, qtype in qtypes.items()}

    if job.may_smooth and job.smooths(model.source.decoder, chosen := mixed(True)):
        return chosen
    return mixed(False)

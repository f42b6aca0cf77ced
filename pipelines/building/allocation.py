"""This module is the bit allocation stage: it chooses a quantization type for each matrix.

It estimates the KLD that each matrix would add in each type that the format offers, and then solves
a knapsack problem for the lowest total within the target's `size` or `ratio`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from operator import getitem

from torch import Tensor

from converters.export.modules import fused_with, linear_modules
from converters.export.plan import Choices
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.quantizing.kld_estimates import model_klds
from pipelines.quantizing.model import FloatModel
from quantizers.allocation.knapsack import cheapest_fraction, cheapest_within, time_penalty
from quantizers.qtypes.qtype import QuantType


@dataclass(frozen=True)
class Mix:
    qtypes: Mapping[str, QuantType]  # matrices without one stay float
    max_bytes: int  # of the file
    estimated_kld: float

    @property
    def is_largest(self) -> bool:
        """Tell whether all matrices but the pinned ones are float, so that none can be wider."""
        return not self.estimated_kld


MixForBudget = Callable[[int], Mix]  # gives the best mix within so many bytes


def allocate_bits(
    plan: Plan, job: Job, model: FloatModel, sequences: Tensor | None
) -> Mapping[str, QuantType]:
    """Return the type of each matrix to quantize, for a target with a `type`, `size` or `ratio`."""
    qtypes, decoder = job.file.qtypes, model.decoder
    if not job.mixes:
        return qtypes if job.method else {}
    if budget := job.file.budget:
        return mix_solver(job, model, sequences)(budget).qtypes

    # With a ratio, that share of the weights keeps its narrow type: those that lose least by it.
    assert job.file.ratio
    ratio, wide = job.file.ratio
    narrow = {name: [qtype] for name, qtype in qtypes.items() if qtype.bits < wide.bits}
    fused = fused_with(linear_modules(plan.model.source))  # these are stored as one matrix
    shapes, tokens = decoder.shapes(), job.sensitivity_tokens(decoder)

    def solve(smoothed: bool) -> Mapping[str, QuantType]:
        klds = model_klds(model, job.target.method, narrow, sequences, smoothed, tokens)
        costs: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for name, (kld,) in klds.items():
            costs[fused.get(name, (name,))] += kld
        sizes = {names: sum(prod(shapes[name]) for name in names) for names in costs}
        kept = {name for names in cheapest_fraction(costs, sizes, ratio) for name in names}
        return {name: qtype if name in kept else wide for name, qtype in qtypes.items()}

    if job.may_smooth and job.quant_config(decoder, chosen := solve(smoothed=True)).smoothed:
        return chosen
    return solve(smoothed=False)


def mix_solver(job: Job, model: FloatModel, sequences: Tensor | None) -> MixForBudget:
    """Return the function from a byte budget to the target's best mix.

    Only a file of few bits is smoothed, and smoothing changes the estimates. So the mix is first
    chosen as if it were smoothed, and is chosen again if it turns out too wide for that.
    """
    choices, tokens = job.file.choices, job.sensitivity_tokens(model.decoder)
    assert choices
    candidates = {
        name: [qtype for qtype in options if qtype]
        for names, options in choices.options.items()
        for name in names
    }

    @cache
    def klds(smoothed: bool) -> dict[str, list[float]]:
        return model_klds(model, job.target.method, candidates, sequences, smoothed, tokens)

    def solve(budget: int) -> Mix:
        if job.may_smooth and (job.target.smoothing or not model.on_lattice):
            mix = best_mix(choices, klds(smoothed=True), budget)
            if job.quant_config(model.decoder, mix.qtypes).smoothed:
                return mix
        return best_mix(choices, klds(smoothed=False), budget)

    return solve


def best_mix(choices: Choices, klds: Mapping[str, list[float]], budget: int) -> Mix:
    """Return the mix with the lowest estimated KLD within `budget` bytes.

    `klds` has each matrix's estimate for each of its options but float, which costs nothing.
    """
    costs: list[list[float]] = []
    for names, options in choices.options.items():
        # Matrices that must share a type add up their estimates. The float option has none.
        totals = map(sum, zip(*(klds[name] for name in names), strict=True))
        costs.append([next(totals) if qtype else 0.0 for qtype in options])
    sizes = [list(options.values()) for options in choices.options.values()]
    free_bytes, objective = budget - choices.fixed_bytes, costs
    if limit := choices.time:  # types that decode slowly pay a price in KLD
        times = [list(options.values()) for options in limit.times.values()]
        price = time_penalty(
            costs, sizes, times, free_bytes, limit.max_time(budget), limit.kld_per_time
        )
        objective = [
            [cost + price * time for cost, time in zip(*options, strict=True)]
            for options in zip(costs, times, strict=True)
        ]
    picks = cheapest_within(objective, sizes, free_bytes)
    qtypes = {
        name: qtype
        for (names, options), pick in zip(choices.options.items(), picks, strict=True)
        for name in names
        if (qtype := list(options)[pick])
    }
    size = choices.fixed_bytes + sum(map(getitem, sizes, picks))
    return Mix(qtypes, size, sum(map(getitem, costs, picks)))

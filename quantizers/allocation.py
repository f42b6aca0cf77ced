"""Which matrices get the narrow grid when only a share of the weights may."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantizers.grids import Grid
from quantizers.nearest import rtn
from quantizers.products import slabs


def rounding_cost(weight: Tensor, grid: Grid, sensitivity: Tensor | None) -> float:
    """The estimated harm of putting a matrix on a grid; with no text, its relative error."""
    noise, energy = torch.empty(2, len(weight))
    for rows in slabs(*weight.shape):
        slab = weight[rows].float()
        noise[rows] = (rtn(slab, grid).dequantize() - slab).square_().mean(1)
        energy[rows] = slab.square().mean(1)
    if sensitivity is None:
        return float(noise.sum() / energy.sum().clamp(min=1e-30))
    return float(noise @ sensitivity)


def cheapest_share(costs: Mapping[str, float], sizes: Mapping[str, int], ratio: float) -> set[str]:
    """The matrices with the least cost for each weight, up to `ratio` of all the weights."""
    room = ratio * sum(sizes.values())
    chosen = set()
    for name in sorted(costs, key=lambda name: costs[name] / sizes[name]):
        if sizes[name] <= room:
            chosen.add(name)
            room -= sizes[name]
    return chosen

"""A sublayer of experts. Each has its own Hessians, from its `visitors`.

They share the norm, and so its balancing scales and the correction of its output. Their `down`
matrices are aimed one after another, each at what the earlier ones have left.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantizers.grids.grid import Grid, Stored, join_rows
from quantizers.kernels.products import add_cross, add_gram, gram, linear, mirrored
from quantizers.methods.balancing import balancing_scales, column_sizes
from quantizers.methods.gptq.steps import RIDGE, round_readers, round_writer, solve
from quantizers.methods.method import Activations
from quantizers.methods.routing import Visitors, routed_inputs
from quantizers.model.description import EXPERT_PARTS, BlockSpec
from quantizers.model.forward import EXPERTS, Weights, batches
from quantizers.model.layers import Block, expert_block, gate

# The ridge grows once there are fewer tokens than this for each neuron that a token uses.
TOKENS_A_NEURON = 4


def round_experts(
    spec: BlockSpec,
    block: Block,
    weights: Weights,
    grids: Mapping[str, Grid],
    activations: Activations,
) -> dict[str, Stored]:
    assert spec.experts and not spec.post_norms and spec.residual_scale == 1
    used, dtype, device = spec.experts.used, activations.dtype, block["router"].device
    exact, stream = (each.flatten(0, 1) for each in activations.streams)
    kept, inners = activations.rooms(spec.hidden, used * spec.ffn)
    inputs, each_expert = routed_inputs(spec, block, activations.streams[1], kept)
    inner_rooms = inners.view(-1, spec.ffn).tensor_split(
        torch.tensor([seen.routed for seen in each_expert]).cumsum(0)
    )
    experts = [expert_block(block, index) for index in range(spec.experts.count)]

    hessian, drift = _observe(spec, block, activations.streams[0], kept)
    correction = solve(drift, hessian).to(dtype)
    sizes = column_sizes(own[part] for own in experts for part in EXPERTS.readers)
    scales = balancing_scales(hessian.diagonal(), sizes)
    del hessian, drift

    def weighted(seen: Visitors, own: Block, run: slice) -> Tensor:
        """The inputs of `down`, each as large as its part in the output."""
        inner = gate(spec, own, inputs[seen.tokens[run]].to(device))
        return inner.mul_(seen.weights[run].to(inner))

    results: dict[str, list[Stored]] = {part: [] for part in EXPERT_PARTS}
    inner_scales = []
    for own, seen, inner in zip(experts, each_expert, inner_rooms, strict=False):
        energies = weighted(seen, own, slice(spec.hidden)).float().square_().sum(0)
        inner_scales.append(balancing_scales(energies, column_sizes([own["down"]])))
        hessian = gram((inputs[seen.tokens] * seen.weights).to(device, dtype))
        readers, rows = {part: own[part] for part in EXPERTS.readers}, {"up": inner_scales[-1]}
        rounded, values = round_readers(readers, grids, hessian, correction, scales, rows)
        for part, matrix in rounded.items():
            results[part].append(matrix)
        for run in seen.runs():
            inner[run] = z = weighted(seen, own | values, run)
            stream[seen.tokens[run]] += linear(z, own["down"]).cpu()

    for own, seen, inner, by in zip(experts, each_expert, inner_rooms, inner_scales, strict=False):
        if not (grid := grids.get("down")):
            results["down"].append(own["down"] * by)
            continue
        hessian = gram(weighted(seen, own, slice(seen.routed, None)))
        drift = hessian.new_zeros(spec.hidden, spec.ffn)
        for run in seen.runs():
            z, missing = inner[run].to(device), exact[seen.tokens[run]] - stream[seen.tokens[run]]
            add_gram(hessian, z)
            add_cross(drift, missing.to(z), z)
        ridge = RIDGE * max(1, TOKENS_A_NEURON * used * spec.ffn / max(seen.routed, 1))
        target = solve(drift, mirrored(hessian), ridge).add_(own["down"])
        down, value = round_writer(target, grid, hessian, by, torch.float32)
        results["down"].append(down)
        change = value.sub_(own["down"]).to(dtype)
        for run in seen.runs():
            stream[seen.tokens[run]] += linear(inner[run].to(device), change).cpu()

    shared = {"ffn_norm": weights("ffn_norm") / scales, "router": weights("router") * scales}
    return {part: join_rows(results.pop(part)) for part in EXPERT_PARTS} | shared


def _observe(spec: BlockSpec, block: Block, exact: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """YᵀY and (X − Y)ᵀY over all tokens. Moves the float stream on."""
    device = block["router"].device
    hessian, drift = torch.zeros(2, spec.hidden, spec.hidden, device=device)
    for batch in batches(exact):
        after, x, *_ = EXPERTS.step(spec, block, exact[batch].to(device))
        y = inputs[batch].to(device).flatten(0, 1)
        add_gram(hessian, y)
        add_cross(drift, x.flatten(0, 1) - y, y)
        exact[batch].copy_(after)
    return mirrored(hessian), drift

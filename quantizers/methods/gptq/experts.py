"""A sublayer of experts. Each has its own Hessians, from its `visitors`.

They share the norm, and so its balancing scales and the correction of its output. Their `down`
matrices are aimed one after another, each at what the earlier ones have left.
"""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import vector_norm

from quantizers.kernels.hessian import add_cross, add_gram, gram, mirrored
from quantizers.kernels.matmul import linear
from quantizers.methods.balancing import norm_scales, smoothing_scales
from quantizers.methods.gptq.steps import (
    RIDGE,
    longest_token,
    round_readers,
    round_writer,
    solve,
    token_weights,
    unbalanced,
)
from quantizers.methods.method import Activations
from quantizers.methods.routing import Visitors, put_expert, routed_inputs, shared_results
from quantizers.model.description import BlockSpec
from quantizers.model.forward import EXPERTS, Weights, batches
from quantizers.model.layers import Block, as_dense, gate
from quantizers.qtypes.qtype import QuantType, Stored

# The ridge grows once there are fewer tokens than this for each neuron that a token uses.
TOKENS_A_NEURON = 4
# Of a matrix's size. A quiet expert would have to change beyond recognition to mend the stream.
MOST_REPAIR = 0.1


def round_experts(
    spec: BlockSpec,
    block: Block,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    smooth: bool,
) -> dict[str, Stored]:
    assert not spec.post_norms and spec.residual_scale == 1
    dtype, device = activations.dtype, block[EXPERTS.norm].device
    exact, stream = (each.flatten(0, 1) for each in activations.streams)
    kept, room = activations.rooms(spec.hidden, spec.active_neurons)
    inputs, visitors = routed_inputs(spec, block, activations.streams[1], kept)
    ends = list(accumulate(seen.routed for seen in visitors))
    inners = room.view(-1, spec.ffn).tensor_split(ends)
    experts = [
        (as_dense(names, block), as_dense(names, qtypes), seen, inner)
        for names, seen, inner in zip(spec.feed_forwards, visitors, inners, strict=False)
    ]

    hessian, drift = _observe(spec, block, activations.streams[0], kept)
    correction = solve(drift, hessian).to(dtype)
    projections = (floats[part] for floats, *_ in experts for part in EXPERTS.readers)
    scales = norm_scales(hessian.diagonal(), projections, smooth)
    del hessian, drift

    def weighted(seen: Visitors, matrices: Block, run: slice) -> Tensor:
        """The inputs of `down`, each as large as its part in the output."""
        inner = gate(spec, matrices, inputs[seen.tokens[run]].to(device))
        return inner.mul_(seen.weights[run].to(inner))

    results = shared_results(spec, weights, scales)
    inner_scales = scales.new_empty(len(experts), spec.ffn)
    for index, (floats, own_qtypes, seen, inner) in enumerate(experts):
        energies = weighted(seen, floats, slice(spec.hidden)).float().square_().sum(0)
        inner_scales[index] = smoothing_scales(energies, [floats["down"]], smooth)
        hessian = gram((inputs[seen.tokens].to(device) * seen.weights.to(device)).to(dtype))
        readers = {part: floats[part] for part in EXPERTS.readers}
        rows = {"up": inner_scales[index]}
        rounded, values = round_readers(
            readers, own_qtypes, hessian, len(seen.tokens), correction, scales, rows, {}
        )
        put_expert(results, spec, index, rounded)
        for run in seen.runs():
            inner[run].copy_(z := weighted(seen, floats | values, run))
            stream[seen.tokens[run]] += linear(z, floats["down"]).to(stream.device)

    longest = longest_token(exact)
    shares = token_weights(exact, longest)
    for index, (floats, own_qtypes, seen, inner) in enumerate(experts):
        if not (qtype := own_qtypes.get("down")):
            put_expert(results, spec, index, {"down": floats["down"] * inner_scales[index]})
            continue
        hessian = gram(weighted(seen, floats, slice(seen.routed, None)))
        drift = hessian.new_zeros(spec.hidden, spec.ffn)
        for run in seen.runs():
            tokens = seen.tokens[run]
            missing = exact[tokens].to(device) - stream[tokens].to(device)
            share = shares[tokens].to(device).minimum(token_weights(missing, longest))
            z = inner[run].to(device) * share.to(dtype)
            add_gram(hessian, z)
            add_cross(drift, missing.mul_(share).to(z), z)
        ridge = RIDGE * max(1, TOKENS_A_NEURON * spec.active_neurons / max(seen.routed, 1))
        repair = solve(drift, mirrored(hessian), ridge)
        most = (
            MOST_REPAIR * vector_norm(floats["down"].float()) / vector_norm(repair).clamp(min=1e-30)
        )
        target = repair.mul_(most.clamp(max=1)).add_(floats["down"])
        down = round_writer(target, None, qtype, hessian, len(seen.tokens), inner_scales[index])
        value = unbalanced(down, torch.float32, inner_scales[index])
        change = value.sub_(floats["down"]).to(dtype)
        put_expert(results, spec, index, {"down": down})
        for run in seen.runs():
            stream[seen.tokens[run]] += linear(inner[run].to(device), change).to(stream.device)
    return results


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

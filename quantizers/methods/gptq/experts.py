"""This runs `gptq` on a mixture of experts. Each expert has Hessians from its own tokens.

The experts share the norm, and so its smoothing scales and the correction of its output. Their
`down` matrices are quantized in turn, and each corrects what error the earlier ones have left.
"""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import vector_norm

from quantizers.kernels.hessian import add_cross, add_gram, gram, mirrored
from quantizers.kernels.matmul import linear
from quantizers.methods.gptq.projections import (
    RIDGE,
    InputStatistics,
    dequantize_unsmoothed,
    quantize_input_projections,
    quantize_output_projection,
    ridge_solve,
    token_norm_limit,
    token_weights,
)
from quantizers.methods.method import Activations, QuantizedBlock
from quantizers.methods.routing import (
    ExpertTokens,
    routed_inputs,
    smoothed_norm_and_routers,
    store_expert,
)
from quantizers.methods.smoothing_scales import norm_scales, smoothing_scales
from quantizers.model.forward import Weights, batches
from quantizers.model.layers import MoE
from quantizers.model.params import Params
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import QuantType

# The ridge grows once an expert has fewer tokens than this for each neuron that a token uses.
TOKENS_PER_NEURON = 4
# A correction's norm is at most this share of the matrix's. An expert with small outputs would
# otherwise change beyond recognition to correct the stream.
MAX_CORRECTION = 0.1


def quantize_experts(
    layer: MoE,
    params: Params,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    smooth: bool,
) -> QuantizedBlock:
    """Quantize every expert, and advance both streams past the layer."""
    assert not layer.post_norm and layer.residual_scale == 1
    dtype, device = activations.dtype, params[layer.norm].device
    float_state, quantized_state = activations.states
    float_stream, stream = (state.residual.flatten(0, 1) for state in activations.states)
    normed, inner_buffer = activations.buffers(layer.hidden, layer.inner_width())
    inputs, routing = routed_inputs(layer, params, quantized_state.residual, normed)
    experts = [layer.expert_params(index, params) for index in range(len(routing))]
    ends = list(accumulate(tokens.routed for tokens in routing))
    inners = inner_buffer.view(-1, layer.intermediate).tensor_split(ends)

    def weighted_inner(expert: Params, tokens: ExpertTokens, batch: slice) -> Tensor:
        """Return the inputs of `down`, multiplied by the tokens' routing weights."""
        inner = layer.expert.inner(expert, inputs[tokens.indices[batch]].to(device), {})
        return inner.mul_(tokens.weights[batch].to(inner))

    # 1. Run the float layer, and collect what all the experts share.
    hessian, cross = _observe_inputs(layer, params, float_state, normed)
    correction = ridge_solve(cross, hessian).to(dtype)
    projections = (expert[role] for expert in experts for role in layer.input_projections)
    scales = norm_scales(hessian.diagonal(), projections, smooth)
    results = smoothed_norm_and_routers(layer, weights, scales)
    del hessian, cross

    # 2. Quantize each `gate` and `up`, and advance the quantized stream with the float `down`.
    inner_scales = scales.new_empty(len(experts), layer.intermediate)
    for index, (expert, tokens, inner) in enumerate(zip(experts, routing, inners, strict=False)):
        # The first `hidden` of the expert's tokens are enough for its smoothing scales.
        diagonal = weighted_inner(expert, tokens, slice(layer.hidden)).float().square_().sum(0)
        inner_scales[index] = smoothing_scales(diagonal, [expert["down"]], smooth)
        hessian = gram((inputs[tokens.indices].to(device) * tokens.weights.to(device)).to(dtype))
        matrices, dequantized = quantize_input_projections(
            {role: expert[role] for role in layer.input_projections},
            layer.for_expert(index, qtypes),
            InputStatistics(hessian, len(tokens.indices), correction, scales),
            row_scales={"up": inner_scales[index]},
            row_hessians={},
            matmul=params.matmul,
        )
        store_expert(results, layer, index, matrices)
        for batch in tokens.routed_batches():
            y = weighted_inner(expert.replace(dequantized), tokens, batch)
            inner[batch].copy_(y)
            stream[tokens.indices[batch]] += linear(y, expert["down"]).to(stream.device)

    # 3. Quantize each `down` towards the float stream, and add its change to the quantized stream.
    limit = token_norm_limit(float_stream)
    stream_weights = token_weights(float_stream, limit)
    for index, (expert, tokens, inner) in enumerate(zip(experts, routing, inners, strict=False)):
        down, down_scales = expert["down"], inner_scales[index]
        if not (qtype := layer.for_expert(index, qtypes).get("down")):
            store_expert(results, layer, index, {"down": down * down_scales})
            continue
        # Tokens that the router nearly sent to this expert add to its Hessian, but have no drift.
        hessian = gram(weighted_inner(expert, tokens, slice(tokens.routed, None)))
        drift = hessian.new_zeros(down.shape)
        for batch in tokens.routed_batches():
            rows = tokens.indices[batch]
            error = float_stream[rows].to(device) - stream[rows].to(device)
            weight = stream_weights[rows].to(device).minimum(token_weights(error, limit))
            y = inner[batch].to(device) * weight.to(dtype)
            add_gram(hessian, y)
            add_cross(drift, error.mul_(weight).to(y), y)
        ridge = RIDGE * max(1, TOKENS_PER_NEURON * layer.inner_width() / max(tokens.routed, 1))
        target = _corrected(down, ridge_solve(drift, mirrored(hessian), ridge))
        count = len(tokens.indices)
        matrix = quantize_output_projection(target, None, qtype, hessian, count, down_scales)
        store_expert(results, layer, index, {"down": matrix})
        change = dequantize_unsmoothed(matrix, torch.float32, down_scales).sub_(down).to(dtype)
        for batch in tokens.routed_batches():
            update = linear(inner[batch].to(device), change)
            stream[tokens.indices[batch]] += update.to(stream.device)
    return results


def _corrected(weight: Tensor, correction: Tensor) -> Tensor:
    share = MAX_CORRECTION * vector_norm(weight.float()) / vector_norm(correction).clamp(min=1e-30)
    return correction.mul_(share.clamp(max=1)).add_(weight)


def _observe_inputs(
    layer: MoE, params: Params, float_state: BlockState, normed: Tensor
) -> tuple[Tensor, Tensor]:
    """Return YᵀY and (X − Y)ᵀY over all tokens, where Y is `normed`. Advance the float stream."""
    device = params[layer.norm].device
    hessian, cross = torch.zeros(2, layer.hidden, layer.hidden, device=device)
    for batch in batches(normed):
        float_state[batch], x, *_ = layer.forward(params, float_state[batch].to(device))
        y = normed[batch].to(device).flatten(0, 1)
        add_gram(hessian, y)
        add_cross(cross, x.flatten(0, 1) - y, y)
    return mirrored(hessian), cross

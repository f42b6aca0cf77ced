"""This runs `gptq` on a mixture of experts. Each expert has Hessians from its own tokens.

The experts share the norm, and so its smoothing scales and the correction of its output. Their
`down` matrices are quantized in turn, and each corrects what error the earlier ones have left.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import vector_norm

from quantizers.kernels.hessian import add_cross, add_gram, gram, mirrored
from quantizers.kernels.matmul import linear
from quantizers.methods.float_layer import FloatLayer, token_norm_limit, token_weights
from quantizers.methods.gptq.dense import observe_inputs
from quantizers.methods.gptq.projections import (
    RIDGE,
    Hessian,
    dequantize_projections,
    dequantize_unsmoothed,
    quantize_input_projections,
    quantize_output_projection,
    ridge_solve,
)
from quantizers.methods.method import LayerRequest, QuantizedLayer
from quantizers.methods.routing import (
    ExpertTokens,
    routed_inputs,
    smoothed_norm_and_routers,
    store_expert,
)
from quantizers.methods.smoothing_scales import norm_scales, smoothing_scales
from quantizers.model.layers import MoE
from quantizers.model.params import Params
from quantizers.qtypes.qtype import Quantized, is_coarse

# The ridge grows once an expert has fewer tokens than this for each neuron that a token uses.
TOKENS_PER_NEURON = 4
# A correction's norm is at most this share of the matrix's. An expert with small outputs would
# otherwise change beyond recognition to correct the stream.
MAX_CORRECTION = 0.1


def quantize_experts(
    observed: FloatLayer, requests: Sequence[LayerRequest], smooth: bool
) -> Iterator[QuantizedLayer]:
    layer, params = observed.layer, observed.params
    assert isinstance(layer, MoE) and not layer.post_norm and layer.residual_scale == 1
    experts = (layer.expert_params(index, params) for index in range(len(layer.expert_names)))
    projections = (expert[role] for expert in experts for role in layer.input_projections)
    scales = norm_scales(observed.inputs.squares, projections, smooth)
    return (_quantize_experts(layer, observed, scales, request, smooth) for request in requests)


def _quantize_experts(
    layer: MoE, observed: FloatLayer, scales: Tensor, request: LayerRequest, smooth: bool
) -> QuantizedLayer:
    """Quantize every expert for one request, and advance its stream if it has one."""
    params = observed.own_params(int8=is_coarse(request.qtypes.values()))
    dtype, device = params[layer.norm].dtype, observed.device
    state, repairs = request.stream or observed.before, request.stream is not None
    float_stream, stream = observed.after.residual.flatten(0, 1), state.residual.flatten(0, 1)
    normed, inner_buffer = observed.buffers(layer.hidden, layer.inner_width() if repairs else 0)
    inputs, routing = routed_inputs(layer, params, state.residual, normed)
    experts = [layer.expert_params(index, params) for index in range(len(routing))]
    ends = list(accumulate(tokens.routed for tokens in routing))
    inners = inner_buffer.view(-1, layer.intermediate).tensor_split(ends)
    correction = observe_inputs(observed, state, scales)[1] if repairs else None
    results = smoothed_norm_and_routers(layer, observed.weights, scales)

    def weighted_inner(expert: Params, tokens: ExpertTokens, batch: slice) -> Tensor:
        """Return the inputs of `down`, multiplied by the tokens' routing weights."""
        inner = layer.expert.inner(expert, inputs[tokens.indices[batch]].to(device), {})
        return inner.mul_(tokens.weights[batch].to(inner))

    # 1. Quantize each `gate` and `up`, and advance the quantized stream with the float `down`.
    inner_scales = scales.new_empty(len(experts), layer.intermediate)
    for index, (expert, tokens, inner) in enumerate(zip(experts, routing, inners, strict=False)):
        # The first `hidden` of the expert's tokens are enough for its smoothing scales.
        diagonal = weighted_inner(expert, tokens, slice(layer.hidden)).float().square_().sum(0)
        inner_scales[index] = smoothing_scales(diagonal, [expert["down"]], smooth)
        row_scales = {"up": inner_scales[index]}
        sums = gram((inputs[tokens.indices].to(device) * tokens.weights.to(device)).to(dtype))
        matrices = quantize_input_projections(
            {role: expert[role] for role in layer.input_projections},
            layer.for_expert(index, request.qtypes),
            Hessian(sums, len(tokens.indices), scales),
            correction,
            row_scales,
            row_hessians={},
            matmul=params.matmul,
        )
        store_expert(results, layer, index, matrices)
        if repairs:
            quantized = dequantize_projections(matrices, expert, dtype, scales, row_scales)
            for batch in tokens.routed_batches():
                y = weighted_inner(quantized, tokens, batch)
                inner[batch].copy_(y)
                stream[tokens.indices[batch]] += linear(y, expert["down"]).to(stream.device)

    # 2. Quantize each `down` towards the float stream, and add its change to the quantized stream.
    limit = token_norm_limit(float_stream).to(device)
    stream_weights = token_weights(float_stream).to(device)
    for index, (expert, tokens, inner) in enumerate(zip(experts, routing, inners, strict=False)):
        down, qtype = expert["down"], layer.for_expert(index, request.qtypes).get("down")
        # Tokens that the router nearly sent to this expert add to its Hessian, but have no drift.
        sums = gram(weighted_inner(expert, tokens, slice(tokens.routed, None)))
        drift = sums.new_zeros(down.shape)
        for batch in tokens.routed_batches():
            rows = tokens.indices[batch]
            if repairs:
                error = float_stream[rows].to(device) - stream[rows].to(device)
                weight = stream_weights[rows].minimum(token_weights(error, limit))
                y = inner[batch].to(device) * weight.to(dtype)
                add_cross(drift, error.mul_(weight).to(y), y)
            else:
                y = weighted_inner(expert, tokens, batch) * stream_weights[rows].to(dtype)
            add_gram(sums, y)
        hessian, adjusted = Hessian(mirrored(sums), len(tokens.indices), inner_scales[index]), down
        if repairs and qtype:
            ridge = RIDGE * max(1, TOKENS_PER_NEURON * layer.inner_width() / max(tokens.routed, 1))
            adjusted = _corrected(down, ridge_solve(drift, sums, ridge))
        matrix = quantize_output_projection(adjusted, qtype, hessian)
        store_expert(results, layer, index, {"down": matrix})
        if repairs and isinstance(matrix, Quantized):
            change = (
                dequantize_unsmoothed(matrix, torch.float32, hessian.scales).sub_(down).to(dtype)
            )
            for batch in tokens.routed_batches():
                update = linear(inner[batch].to(device), change)
                stream[tokens.indices[batch]] += update.to(stream.device)
    return results


def _corrected(weight: Tensor, correction: Tensor) -> Tensor:
    share = MAX_CORRECTION * vector_norm(weight.float()) / vector_norm(correction).clamp(min=1e-30)
    return correction.mul_(share.clamp(max=1)).add_(weight)

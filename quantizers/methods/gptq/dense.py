"""This runs `gptq` on a layer whose matrices see every token. `__init__.py` defines the symbols."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_cross, add_gram, mirrored
from quantizers.methods.gptq.projections import (
    InputStatistics,
    dequantize_unsmoothed,
    quantize_input_projections,
    quantize_output_projection,
    ridge_solve,
    token_norm_limit,
    token_weights,
)
from quantizers.methods.gptq.row_feedback import estimate_row_hessians
from quantizers.methods.method import Activations, QuantizedBlock
from quantizers.methods.smoothing_scales import norm_scales, smoothing_scales
from quantizers.model.forward import Weights, batches
from quantizers.model.layers import Layer
from quantizers.model.params import Params
from quantizers.qtypes.qtype import QuantType


def quantize_layer(
    layer: Layer,
    params: Params,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    smooth: bool,
) -> QuantizedBlock:
    """Quantize a layer's matrices, and advance both streams past it.

    Smoothing changes only what is stored. Both streams are computed with unsmoothed weights.
    """
    _, quantized_state = activations.states
    out, dtype, device = layer.output_projection, activations.dtype, params[layer.norm].device
    out_weight = weights(out)
    # For every token, these keep the output projection's quantized input, and its float output.
    inners, outputs = activations.buffers(
        layer.inner_width(), layer.hidden if layer.post_norm else 0
    )
    tokens = inners.shape[:2].numel()

    # 1. Run the float layer, and collect the statistics of the input projections.
    hessian, cross, inner_diagonal = _observe_inputs(layer, params, activations, outputs)
    correction = ridge_solve(cross, hessian).to(dtype)

    # 2. Choose the smoothing scales: those of the norm's output, and those between a projection
    # such as `up` and the output projection. Only AWQ passes scales through attention.
    originals = {role: weights(role) for role in layer.input_projections}
    scales = norm_scales(hessian.diagonal(), originals.values(), smooth)
    producers = layer.inner_scale_producers()
    inner_scales = smoothing_scales(inner_diagonal, [out_weight], smooth and bool(producers))
    row_scales = dict.fromkeys(producers, inner_scales)

    # 3. Quantize the input projections. At 8 bits, feedback between rows gains nothing.
    row_hessians = {}
    if any(qtypes[role].bits < 8 for role in layer.score_heads() if role in qtypes):
        row_hessians = estimate_row_hessians(layer, params, quantized_state)
    statistics = InputStatistics(hessian, tokens, correction, scales)
    results, dequantized = quantize_input_projections(
        originals, qtypes, statistics, row_scales, row_hessians, params.matmul
    )
    results[layer.norm] = weights(layer.norm) / scales
    for bias in (f"{role}_bias" for role in producers if f"{role}_bias" in params):
        results[bias] = weights(bias) / inner_scales
    del hessian, cross, correction, statistics

    # 4. Run the quantized input projections, and quantize the output projection on their results.
    hessian, drift = _observe_inner(
        layer, params.replace(dequantized), activations, inners, outputs
    )
    del dequantized
    if qtype := qtypes.get(out):
        matrix = quantize_output_projection(out_weight, drift, qtype, hessian, tokens, inner_scales)
        results[out] = matrix
        params = params.replace({out: dequantize_unsmoothed(matrix, dtype, inner_scales)})
    else:
        results[out] = out_weight * inner_scales

    # 5. Advance the quantized stream.
    for batch in batches(inners):
        update = layer.update(params, layer.output(params, inners[batch].to(device)))
        quantized_state.residual[batch] += update.to(quantized_state.residual.device)
    return results


def _observe_inputs(
    layer: Layer, params: Params, activations: Activations, outputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return YᵀY and (X − Y)ᵀY for the input projections, and diag(XᵀX) for the output projection.

    This advances the float stream. If a norm follows the layer, it keeps the float `outputs`.
    """
    float_state, quantized_state = activations.states
    device = params[layer.norm].device
    hessian, cross = torch.zeros(2, layer.hidden, layer.hidden, device=device)
    inner_diagonal = hessian.new_zeros(layer.inner_width())
    for batch in batches(float_state.residual):
        float_state[batch], x, inner, output = layer.forward(params, float_state[batch].to(device))
        y = layer.normalize(params, quantized_state.residual[batch].to(device))
        add_gram(hessian, y.flatten(0, 1))
        add_cross(cross, (x - y).flatten(0, 1), y.flatten(0, 1))
        inner_diagonal += inner.square_().sum((0, 1))
        if layer.post_norm:
            outputs[batch].copy_(output)
    return mirrored(hessian), cross, inner_diagonal


def _observe_inner(
    layer: Layer, params: Params, activations: Activations, inners: Tensor, outputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return YᵀY and the drift for the output projection, and keep its inputs Y in `inners`.

    The float stream has passed the layer already, and the quantized stream has not.
    """
    float_state, quantized_state = activations.states
    float_stream, device = float_state.residual, params[layer.norm].device
    hessian = torch.zeros(layer.inner_width(), layer.inner_width(), device=device)
    drift = hessian.new_zeros(layer.hidden, layer.inner_width())
    # A token weighs less if its residual is an outlier, or if its error is as large as one.
    limit = token_norm_limit(float_stream)
    stream_weights = token_weights(float_stream, limit).to(device)
    error_limit = token_norm_limit(outputs) if layer.post_norm else limit / layer.residual_scale
    for batch in batches(float_stream):
        state = quantized_state[batch].to(device)
        _, y, shared = layer.inputs(params, state)
        inners[batch].copy_(y)
        for name, tensor in shared.items():
            quantized_state.shared[name][batch].copy_(tensor)
        if layer.post_norm:
            target = outputs[batch].to(device, torch.float32, copy=True)
        else:
            target = (float_stream[batch].to(device) - state.residual).div_(layer.residual_scale)
        error = target.sub_(layer.output(params, y))  # (X − Y)Wᵀ + D
        weight = stream_weights[batch].minimum(token_weights(error, error_limit))
        error, y = error.mul_(weight).to(y.dtype), y.mul_(weight.to(y.dtype))
        add_gram(hessian, y.flatten(0, 1))
        add_cross(drift, error.flatten(0, 1), y.flatten(0, 1))
    return mirrored(hessian), drift

"""This runs `gptq` on a layer whose matrices see every token. `__init__.py` defines the symbols."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_cross, add_gram, mirrored
from quantizers.methods.float_layer import FloatLayer, token_norm_limit, token_weights
from quantizers.methods.gptq.projections import (
    Hessian,
    dequantize_projections,
    quantize_input_projections,
    quantize_output_projection,
    ridge_solve,
)
from quantizers.methods.gptq.row_feedback import estimate_row_hessians
from quantizers.methods.method import LayerRequest, QuantizedLayer
from quantizers.methods.smoothing_scales import norm_scales, smoothing_scales
from quantizers.model.forward import batches
from quantizers.model.params import Params
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import Quantized, QuantType, is_coarse


def quantize_dense(
    observed: FloatLayer, requests: Sequence[LayerRequest], smooth: bool
) -> Iterator[QuantizedLayer]:
    """Quantize a layer's matrices for each request, and advance its stream if it has one.

    Smoothing changes only what is stored. The streams are computed with unsmoothed weights.
    """
    layer, weights, out = observed.layer, observed.weights, observed.layer.output_projection
    originals, out_weight = {role: weights(role) for role in layer.input_projections}, weights(out)

    # All requests share the smoothing scales: those of the norm's output, and those between a
    # projection such as `up` and the output projection. Only AWQ passes scales through attention.
    scales = norm_scales(observed.inputs.squares, originals.values(), smooth and layer.pre_norm)
    producers = layer.inner_scale_producers()
    inner_scales = smoothing_scales(observed.inner.squares, [out_weight], smooth and any(producers))
    row_scales = dict.fromkeys(producers, inner_scales)
    vectors: QuantizedLayer = {layer.norm: weights(layer.norm) / scales} if layer.pre_norm else {}
    for bias in (f"{role}_bias" for role in producers if f"{role}_bias" in observed.params):
        vectors[bias] = weights(bias) / inner_scales

    # Those without a quantized stream share the Hessians too.
    shared = Hessian(observed.inputs.hessian, observed.tokens, scales, shared=True)
    shared_inner = Hessian(observed.inner.hessian, observed.tokens, inner_scales, shared=True)
    row_hessians = {}
    if any(_rows_gain(each.qtypes.get(role)) for each in requests for role in layer.score_heads()):
        row_hessians = estimate_row_hessians(layer, observed.own_params(int8=True), observed.before)
    # Without a stream, a matrix depends only on its type. Neighbouring sizes have many in common.
    previous: dict[str, Quantized] = {}

    def quantize(qtypes: Mapping[str, QuantType], stream: BlockState | None) -> QuantizedLayer:
        params = observed.own_params(int8=is_coarse(qtypes.values()))
        results: QuantizedLayer = {
            role: m for role, m in previous.items() if not stream and m.qtype == qtypes.get(role)
        }
        previous.clear()
        if stream:  # to make room for its own Hessian
            shared_inner.free_factors()
        # 1. Quantize the input projections.
        hessian, correction = observe_inputs(observed, stream, scales) if stream else (shared, None)
        missing = {role: weight for role, weight in originals.items() if role not in results}
        rows = {role: each for role, each in row_hessians.items() if _rows_gain(qtypes.get(role))}
        results |= quantize_input_projections(
            missing, qtypes, hessian, correction, row_scales, rows, params.matmul
        )
        # 2. Run them on the quantized stream, to find the error that the output projection meets.
        hessian, correction, drift = shared_inner, None, None
        if stream:
            (inners,) = observed.buffers(layer.inner_width())
            quantized = dequantize_projections(results, params, inners.dtype, scales, row_scales)
            hessian, drift = _observe_inner(observed, quantized, stream, inners, inner_scales)
            del quantized
        # 3. Quantize the output projection.
        if out not in results:
            results[out] = quantize_output_projection(out_weight, qtypes.get(out), hessian, drift)
        del hessian, drift
        # 4. Advance the quantized stream.
        if stream:
            stored = {out: results[out]}
            params = dequantize_projections(stored, params, inners.dtype, inner_scales, {})
            for batch in batches(inners, observed.device):
                output = layer.output(params, inners[batch].to(observed.device))
                stream[batch] = layer.advance(params, stream[batch].to(observed.device), output)
        else:
            previous.update({role: m for role, m in results.items() if isinstance(m, Quantized)})
        return results | vectors

    return (quantize(request.qtypes, request.stream) for request in requests)


def _rows_gain(qtype: QuantType | None) -> bool:
    """Return whether feedback between the rows of q or k gains anything. At 8 bits it does not."""
    return qtype is not None and qtype.bits < 8


def observe_inputs(
    observed: FloatLayer, stream: BlockState, scales: Tensor
) -> tuple[Hessian, Tensor]:
    """Return H = YᵀY for the input projections, and the correction (X − Y)ᵀY (H + ridge·m·I)⁻¹."""
    layer, params, device = observed.layer, observed.params, observed.device
    sums, cross = torch.zeros(2, layer.hidden, layer.hidden, device=device)
    for batch in batches(stream.residual, device):
        x, y = (
            layer.normalize(params, state.residual[batch].to(device)).flatten(0, 1)
            for state in (observed.before, stream)
        )
        add_gram(sums, y)
        add_cross(cross, x.sub_(y), y)
    hessian = Hessian(mirrored(sums), observed.tokens, scales)
    return hessian, ridge_solve(cross, sums).to(layer.like(params).dtype)


def _observe_inner(
    observed: FloatLayer, params: Params, stream: BlockState, inners: Tensor, scales: Tensor
) -> tuple[Hessian, Tensor]:
    """Return YᵀY and the drift for the output projection, and keep its inputs Y in `inners`."""
    layer, device = observed.layer, observed.device
    sums = torch.zeros(layer.inner_width(), layer.inner_width(), device=device)
    drift = sums.new_zeros(layer.hidden, layer.inner_width())
    for batch in batches(inners, device):
        state, after = stream[batch].to(device), observed.after.residual[batch].to(device)
        _, y, shared = layer.inputs(params, state)
        inners[batch].copy_(y)
        for name, tensor in shared.items():
            stream.shared[name][batch].copy_(tensor)
        limit = token_norm_limit(after)
        if layer.post_norm:
            wanted = observed.outputs[batch].to(device, torch.float32, copy=True)
            error_limit = token_norm_limit(wanted)
        else:
            wanted = (after - state.residual).div_(layer.residual_scale)
            error_limit = limit / layer.residual_scale
        error = wanted.sub_(layer.output(params, y))  # (X − Y)Wᵀ + D
        # A token weighs less if its residual is an outlier, or if its error is as large as one.
        weight = token_weights(after, limit).minimum(token_weights(error, error_limit))
        error, y = error.mul_(weight).to(y.dtype), y.mul_(weight.to(y.dtype))
        add_cross(drift, error.flatten(0, 1), y.flatten(0, 1))
        add_gram(sums, y.flatten(0, 1))
    return Hessian(mirrored(sums), observed.tokens, scales), drift

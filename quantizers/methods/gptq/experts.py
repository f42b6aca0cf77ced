"""This runs `gptq` on a mixture of experts. Each expert has Hessians from its own tokens.

The experts share the norm, and so its smoothing scales and the correction of its output. Their
`down` matrices are quantized in turn, and each corrects what error the earlier ones have left.

With Triton, small experts go through all of this in batches, as one more axis in front of each
tensor. The experts of a batch then each correct an equal share of a token's error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import vector_norm

from quantizers.kernels.hessian import add_cross, add_gram, gram, mirrored
from quantizers.kernels.matmul import linear
from quantizers.kernels.search import uses_triton
from quantizers.methods.float_layer import FloatLayer, token_norm_limit, token_weights
from quantizers.methods.gptq.dense import observe_inputs
from quantizers.methods.gptq.projections import (
    EXPERT_DAMPING_GROWTH,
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
    TokenBatch,
    routed_inputs,
    smoothed_norm_and_routers,
    store_experts,
)
from quantizers.methods.smoothing_scales import norm_scales, smoothing_scales
from quantizers.model import forward
from quantizers.model.layers import MoE
from quantizers.model.layers.moe import add_to_rows
from quantizers.model.params import Params
from quantizers.qtypes.error_feedback import can_batch
from quantizers.qtypes.qtype import Quantized, is_coarse

# The ridge grows once an expert has fewer tokens than this for each neuron that a token uses.
TOKENS_PER_NEURON = 4
# A correction's norm is at most this share of the matrix's. An expert with small outputs would
# otherwise change beyond recognition to correct the stream.
MAX_CORRECTION = 0.1


@dataclass(frozen=True)
class _Batch:
    """This is one expert, or several that are quantized at once."""

    experts: list[int]
    tokens: TokenBatch  # the routed ones, and then the near misses
    routed: TokenBatch
    near: TokenBatch
    inners: Tensor  # with a quantized stream, the routed tokens' inputs to `down`


def quantize_experts(
    observed: FloatLayer, requests: Sequence[LayerRequest], smooth: bool
) -> Iterator[QuantizedLayer]:
    layer = observed.layer
    assert isinstance(layer, MoE)
    everyone = dict.fromkeys(range(len(layer.expert_names)), 0)
    batches = layer.expert_batches(everyone, uses_triton(observed.device))
    experts = (layer.expert_params(batch, observed.params) for batch in batches)
    projections = (e[role].flatten(0, -2) for e in experts for role in layer.input_projections)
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
    step_size = layer.residual_scale
    if layer.post_norm:  # The experts cannot undo the stream's error, and aim at their own sum.
        float_stream, step_size = observed.outputs.flatten(0, 1), 1.0
        stream = torch.zeros_like(stream[: len(stream) * repairs])
    normed, inner_buffer = observed.buffers(layer.hidden, layer.inner_width() if repairs else 0)
    inputs, routing = routed_inputs(layer, params, state.residual, normed)
    batches = _batches(layer, request, routing, inner_buffer, scales)
    correction = observe_inputs(observed, state, scales)[1] if repairs else None
    results = smoothed_norm_and_routers(layer, observed.weights, scales)

    def rows_of(tensor: Tensor, tokens: TokenBatch) -> Tensor:
        return tensor[tokens.indices.to(tensor.device)].to(device)

    def weighted_inner(experts: Params, tokens: TokenBatch) -> Tensor:
        """Return the inputs of `down`, multiplied by the tokens' routing weights."""
        inner = layer.expert.inner(experts, rows_of(inputs, tokens), {})
        return inner.mul_(tokens.weights.to(inner))

    def advance(
        tokens: TokenBatch, inner: Tensor, down: Tensor, bias: Tensor | None = None
    ) -> None:
        update = linear(inner, down).float()
        if bias is not None:
            update += tokens.weights * bias
        add_to_rows(stream, tokens.indices.to(stream.device), update.mul_(step_size))

    # 1. Quantize each `gate` and `up`, and advance the quantized stream with the float `down`.
    inner_scales = []
    for batch in batches:
        experts, tokens = layer.expert_params(batch.experts, params), batch.tokens
        # The first `hidden` of the expert's tokens are enough for its smoothing scales.
        diagonal = weighted_inner(experts, tokens[: layer.hidden]).float().square_().sum(-2)
        has_pair = bool(layer.expert.inner_scale_producers())
        inner_scales.append(smoothing_scales(diagonal, [experts["down"]], smooth and has_pair))
        row_scales = {"up": inner_scales[-1]}
        sums = gram((rows_of(inputs, tokens) * tokens.weights).to(dtype))
        hessian = _hessian(sums, layer, batch, scales.expand(sums.shape[:-1]))
        matrices = quantize_input_projections(
            {role: experts[role] for role in layer.input_projections},
            layer.for_expert(batch.experts[0], request.qtypes),
            hessian,
            correction,
            row_scales,
            row_hessians={},
            matmul=params.matmul,
        )
        store_experts(results, layer, batch.experts, matrices)
        if repairs:
            quantized = dequantize_projections(matrices, experts, dtype, hessian.scales, row_scales)
            for part in batch.routed.parts():
                y = weighted_inner(quantized, batch.routed[part])
                batch.inners[..., part, :].copy_(y)
                advance(batch.routed[part], y, experts["down"], experts.get("down_bias"))

    # 2. Quantize each `down` towards the float stream, and add its change to the quantized stream.
    limit = token_norm_limit(float_stream).float().to(device)
    stream_weights = token_weights(float_stream).float().to(device)
    for batch, down_scales in zip(batches, inner_scales, strict=True):
        experts, routed = layer.expert_params(batch.experts, params), batch.routed
        down = experts["down"]
        qtype = layer.for_expert(batch.experts[0], request.qtypes).get("down")
        # Tokens that the router nearly sent to this expert add to its Hessian, but have no drift.
        sums = gram(weighted_inner(experts, batch.near))
        drift, sharers = sums.new_zeros(down.shape), torch.zeros_like(stream_weights)
        add_to_rows(sharers, routed.indices, routed.weights > 0)
        for part in routed.parts():
            tokens = routed[part]
            weight = rows_of(stream_weights, tokens)
            if repairs:
                error = rows_of(float_stream, tokens) - rows_of(stream, tokens)
                weight = weight.minimum(token_weights(error, limit))
                y = batch.inners[..., part, :].to(device) * weight.to(dtype)
                share = weight / rows_of(sharers, tokens).clamp_(min=1)
                add_cross(drift, error.mul_(share / step_size).to(y), y)
            else:
                y = weighted_inner(experts, tokens) * weight.to(dtype)
            add_gram(sums, y)
        hessian, adjusted = _hessian(mirrored(sums), layer, batch, down_scales), down
        if repairs and qtype:
            ridge = RIDGE * max(1, TOKENS_PER_NEURON * layer.inner_width() / max(len(routed), 1))
            adjusted = _corrected(down, ridge_solve(drift, sums, ridge))
        matrix = quantize_output_projection(adjusted, qtype, hessian)
        store_experts(results, layer, batch.experts, {"down": matrix})
        if repairs and isinstance(matrix, Quantized):
            change = dequantize_unsmoothed(matrix, torch.float32, down_scales).sub_(down).to(dtype)
            for part in routed.parts():
                advance(routed[part], batch.inners[..., part, :].to(device), change)
    if repairs and layer.post_norm:
        outputs = stream.view_as(state.residual)
        for rows in forward.batches(outputs, device):
            state[rows] = layer.advance(params, state[rows].to(device), outputs[rows].to(device))
    return results


def _batches(
    layer: MoE, request: LayerRequest, routing: Sequence[ExpertTokens], buffer: Tensor, like: Tensor
) -> list[_Batch]:
    """Group the experts, and move their tokens' indices to the device of `like`."""
    qtypes, shapes = layer.for_expert(0, request.qtypes), layer.expert.matrices()
    fits = all(can_batch(qtypes.get(role), columns) for role, (_, columns) in shapes.items())
    counts = {index: tokens.routed for index, tokens in enumerate(routing)}
    inners = buffer.view(-1, layer.intermediate).tensor_split(list(accumulate(counts.values())))

    def batch(experts: list[int]) -> _Batch:
        own = [routing[index] for index in experts]
        tokens = TokenBatch.padded([(each.indices, each.weights) for each in own], like)
        routed, near = (
            TokenBatch.padded(part, like) for part in zip(*(e.split() for e in own), strict=True)
        )
        inner = inners[experts[0]]
        if len(experts) > 1:  # With their padding, they would not fit in the buffer.
            inner = inner.new_empty(len(experts), *inner.shape)
        return _Batch(experts, tokens, routed, near, inner)

    return list(map(batch, layer.expert_batches(counts, fits and uses_triton(like.device))))


def _hessian(sums: Tensor, layer: MoE, batch: _Batch, scales: Tensor) -> Hessian:
    """A shared expert takes every token, so it is damped as a dense matrix is."""
    if batch.experts == [layer.num_experts]:
        return Hessian(sums, len(batch.tokens), scales)
    return Hessian(sums, len(batch.tokens), scales, damping_growth=EXPERT_DAMPING_GROWTH)


def _corrected(weight: Tensor, correction: Tensor) -> Tensor:
    norm = partial(vector_norm, dim=(-2, -1), keepdim=True)
    share = MAX_CORRECTION * norm(weight.float()) / norm(correction).clamp(min=1e-30)
    return correction.mul_(share.clamp(max=1)).add_(weight)

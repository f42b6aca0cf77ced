"""`method: awq` is activation-aware weight quantization (Lin et al., arXiv 2306.00978).

Column j of a matrix is multiplied by (mean |xⱼ|)^α, and whatever produces input channel j is
divided by the same, so the float model is unchanged. α is searched by the error of the matrix's
output. Then each group's range is clipped where that lowers its activation-weighted error.
Without smoothing α is 0, and only the clipping is left.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.hessian import gram
from quantizers.kernels.matmul import linear
from quantizers.methods.float_layer import FloatLayer, InputSums
from quantizers.methods.method import Calibrated, LayerRequest, Method, QuantizedLayer
from quantizers.methods.routing import routed_inputs, smoothed_norm_and_routers, store_experts
from quantizers.model.decoder import Decoder
from quantizers.model.forward import Weights
from quantizers.model.layers import MoE, ScalePair
from quantizers.qtypes.candidates import clip_trials
from quantizers.qtypes.nearest import quantize_nearest, quantize_with_search
from quantizers.qtypes.qtype import Quantized, QuantType

ALPHAS = tuple(step / 20 for step in range(20))
# α is one number for all the consumers, so a sample of each matrix's rows is enough to find it.
SEARCH_ROWS = 192

Floats = dict[str, Tensor]


def quantize_layer(
    observed: FloatLayer, requests: Sequence[LayerRequest], alphas: Sequence[float] = ALPHAS
) -> Iterator[QuantizedLayer]:
    if isinstance(layer := observed.layer, MoE):
        return (_quantize_experts(layer, observed, each.qtypes, alphas) for each in requests)
    return (_quantize_dense(observed, each.qtypes, alphas) for each in requests)


def _quantize_dense(
    observed: FloatLayer, qtypes: Mapping[str, QuantType], alphas: Sequence[float]
) -> QuantizedLayer:
    layer = observed.layer
    roles = (layer.norm, *layer.input_projections, layer.output_projection)
    own = (role for role in observed.params if role.removesuffix("_bias") in roles)
    floats = {role: observed.weights(role).float() for role in own}
    importance = {layer.output_projection: observed.inner.hessian.diagonal()}
    for pair in (pair for pair in layer.scale_pairs() if not pair.consumer_rows):
        sums = observed.inputs if pair.producer == layer.norm else observed.inner
        scales = torch.ones_like(sums.magnitude)
        if pair.producer in floats:  # A layer without a norm has nowhere to fold its scales.
            scales = search_scales(floats, pair, sums, qtypes, alphas)
            floats = fold(floats, pair, scales)
        diagonal = sums.hessian.diagonal() / pair.for_consumers(scales) ** 2
        importance |= dict.fromkeys(pair.consumers, diagonal)
    return _clip_all(floats, qtypes, importance)


def _quantize_experts(
    layer: MoE,
    observed: FloatLayer,
    qtypes: Mapping[str, QuantType],
    alphas: Sequence[float],
) -> QuantizedLayer:
    """The experts share the norm's scales. Everything else comes from each expert's own tokens."""
    params, state = observed.own_params(int8=False), observed.before
    norm_pair, *inner_pairs = layer.expert.scale_pairs()
    roles = norm_pair.consumers
    inputs, routing = routed_inputs(layer, params, state.residual, *observed.buffers(layer.hidden))
    experts = [layer.expert_params([index], params) for index in range(len(routing))]
    stride = max(1, len(experts) * layer.intermediate // SEARCH_ROWS)
    sample = {r: torch.cat([expert[r][::stride] for expert in experts]).float() for r in roles}
    scales = search_scales(sample, norm_pair, observed.inputs, qtypes, alphas)

    results = smoothed_norm_and_routers(layer, observed.weights, scales)
    for index, (expert, tokens) in enumerate(zip(experts, routing, strict=True)):
        expert_qtypes = layer.for_expert(index, qtypes)
        x, token_weights = (
            inputs[tokens.indices].to(scales.device),
            tokens.weights.to(scales.device),
        )
        inner = layer.expert.inner(expert, x, {}).mul_(token_weights)
        sums = InputSums(hessian := gram(inner), hessian.diagonal(), inner.float().abs().sum(0))
        floats = {role: expert[role] * scales for role in roles} | {"down": expert["down"].float()}
        importance = dict.fromkeys(roles, (x * token_weights).square_().sum(0) / scales**2)
        importance["down"] = sums.hessian.diagonal()
        for pair in inner_pairs:
            inner_scales = search_scales(floats, pair, sums, expert_qtypes, alphas)
            importance["down"] = importance["down"] / inner_scales**2
            floats = fold(floats, pair, inner_scales)
        store_experts(results, layer, [index], _clip_all(floats, expert_qtypes, importance))
    return results


def quantize_head(
    decoder: Decoder, weights: Weights, qtype: QuantType, hessian: Tensor
) -> QuantizedLayer:
    return {decoder.head: _clip(weights(decoder.head), qtype, hessian.diagonal())}


def search_scales(
    floats: Floats,
    pair: ScalePair,
    sums: InputSums,
    qtypes: Mapping[str, QuantType],
    alphas: Sequence[float] = ALPHAS,
) -> Tensor:
    """Return the scales of the α that leaves the least error in the consumers' outputs."""
    magnitude = sums.magnitude
    if pair.heads:  # query heads that share a value head must share its scales
        kv_heads, heads = pair.heads
        magnitude = magnitude.view(kv_heads, heads // kv_heads, -1).mean(1).flatten()
    # Without the floor, a dead channel would get a scale of zero.
    magnitude = (magnitude / magnitude.max().clamp(min=1e-30)).clamp(min=1e-4)
    stride = max(1, max(len(floats[role]) for role in pair.consumers) // SEARCH_ROWS)
    samples = [(floats[role][::stride], qtypes[role]) for role in pair.consumers if role in qtypes]

    def scales_for(alpha: float) -> Tensor:
        scales = magnitude**alpha
        return scales / (scales.max() * scales.min()).sqrt()

    def output_error(alpha: float) -> float:
        scales = pair.for_consumers(scales_for(alpha))
        errors = [quantize_nearest(w * scales, qt).dequantize() / scales - w for w, qt in samples]
        return sum(float((linear(error, sums.hessian) * error).sum()) for error in errors)

    return scales_for(min(alphas, key=output_error))


def fold(floats: Floats, pair: ScalePair, scales: Tensor) -> Floats:
    """Divide the producer's channels by `scales`, and multiply the consumers' columns by them."""
    producer = floats[pair.producer]
    folded = {pair.producer: producer / (scales if producer.ndim == 1 else scales[:, None])}
    if (bias := f"{pair.producer}_bias") in floats:
        folded[bias] = floats[bias] / scales
    return floats | folded | {r: floats[r] * pair.for_consumers(scales) for r in pair.consumers}


def _clip(weight: Tensor, qtype: QuantType, importance: Tensor) -> Quantized:
    # The floor keeps a channel that this text hardly uses from being clipped away.
    floored = importance + 0.1 * importance.median()
    return quantize_nearest(weight, qtype, clip_trials(qtype), floored)


def _clip_all(
    floats: Floats, qtypes: Mapping[str, QuantType], importance: Floats
) -> QuantizedLayer:
    return {r: _clip(w, qtypes[r], importance[r]) if r in qtypes else w for r, w in floats.items()}


AWQ = Method(
    quantize_with_search,
    Calibrated(quantize_layer, quantize_head),
    unsmoothed=Calibrated(partial(quantize_layer, alphas=(0.0,)), quantize_head),
)

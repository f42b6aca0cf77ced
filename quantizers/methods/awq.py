"""`method: awq` is activation-aware weight quantization (Lin et al., arXiv 2306.00978).

Column j of a matrix is multiplied by (mean |xⱼ|)^α, and whatever produces input channel j is
divided by the same, so the float model is unchanged. α is searched by the error of the matrix's
output. Then each group's range is clipped where that lowers its activation-weighted error.
Without smoothing α is 0, and only the clipping is left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_gram, gram, mirrored
from quantizers.kernels.matmul import linear
from quantizers.methods.method import Activations, Calibrated, Method, QuantizedBlock
from quantizers.methods.routing import routed_inputs, smoothed_norm_and_routers, store_expert
from quantizers.model.decoder import Block, Decoder
from quantizers.model.forward import Weights, batches, load_block
from quantizers.model.layers import Layer, MoE, ScalePair
from quantizers.model.params import Params
from quantizers.model.state import BlockState
from quantizers.qtypes.candidates import clip_trials
from quantizers.qtypes.nearest import quantize_nearest, quantize_with_search
from quantizers.qtypes.qtype import Quantized, QuantType

ALPHAS = tuple(step / 20 for step in range(20))
# α is one number for all the consumers, so a sample of each matrix's rows is enough to find it.
SEARCH_ROWS = 192

Floats = dict[str, Tensor]


@dataclass(frozen=True)
class InputSums:
    """These are sums over the calibration tokens of a matrix's inputs x."""

    hessian: Tensor  # Σ xxᵀ
    magnitude: Tensor  # Σ |x|


def quantize_block(
    block: Block,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    alphas: Sequence[float] = ALPHAS,
) -> QuantizedBlock:
    params = load_block(block, weights, activations.dtype)
    results: QuantizedBlock = {}
    for layer in block:
        if isinstance(layer, MoE):
            results |= _quantize_experts(layer, params, weights, qtypes, activations, alphas)
            continue
        normed, inner = _observe(layer, params, activations.states[0])
        roles = (layer.norm, *layer.input_projections, layer.output_projection)
        floats = {r: weights(r).float() for r in params if r.removesuffix("_bias") in roles}
        importance = {layer.output_projection: inner.hessian.diagonal()}
        for pair in (pair for pair in layer.scale_pairs() if not pair.consumer_rows):
            sums = normed if pair.producer == layer.norm else inner
            scales = search_scales(floats, pair, sums, qtypes, alphas)
            floats = fold(floats, pair, scales)
            diagonal = sums.hessian.diagonal() / pair.for_consumers(scales) ** 2
            importance |= dict.fromkeys(pair.consumers, diagonal)
        results |= _clip_all(floats, qtypes, importance)
    return results


def _quantize_experts(
    layer: MoE,
    params: Params,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    alphas: Sequence[float],
) -> QuantizedBlock:
    """The experts share the norm's scales. Everything else comes from each expert's own tokens."""
    (state,) = activations.states
    norm_pair, inner_pair = layer.expert.scale_pairs()
    roles = norm_pair.consumers
    inputs, routing = routed_inputs(
        layer, params, state.residual, *activations.buffers(layer.hidden)
    )
    experts = [layer.expert_params(index, params) for index in range(len(routing))]
    stride = max(1, len(experts) * layer.intermediate // SEARCH_ROWS)
    sample = {r: torch.cat([expert[r][::stride] for expert in experts]).float() for r in roles}
    scales = search_scales(sample, norm_pair, _observe(layer, params, state)[0], qtypes, alphas)

    results = smoothed_norm_and_routers(layer, weights, scales)
    for index, (expert, tokens) in enumerate(zip(experts, routing, strict=True)):
        expert_qtypes = layer.for_expert(index, qtypes)
        x, token_weights = (
            inputs[tokens.indices].to(scales.device),
            tokens.weights.to(scales.device),
        )
        inner = layer.expert.inner(expert, x, {}).mul_(token_weights)
        sums = InputSums(gram(inner), inner.abs().sum(0, dtype=torch.float32))
        floats = {role: expert[role] * scales for role in roles} | {"down": expert["down"].float()}
        inner_scales = search_scales(floats, inner_pair, sums, expert_qtypes, alphas)
        importance = dict.fromkeys(roles, (x * token_weights).square_().sum(0) / scales**2)
        importance["down"] = sums.hessian.diagonal() / inner_scales**2
        floats = fold(floats, inner_pair, inner_scales)
        store_expert(results, layer, index, _clip_all(floats, expert_qtypes, importance))
    return results


def quantize_head(
    decoder: Decoder, weights: Weights, qtype: QuantType, hessian: Tensor
) -> QuantizedBlock:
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
) -> QuantizedBlock:
    return {r: _clip(w, qtypes[r], importance[r]) if r in qtypes else w for r, w in floats.items()}


def _observe(layer: Layer, params: Params, state: BlockState) -> list[InputSums]:
    """Advance the state past the layer, and return the sums for its input projections.

    The sums for its output projection follow, unless each expert has its own.
    """
    device = params[layer.norm].device
    widths = [layer.hidden] if isinstance(layer, MoE) else [layer.hidden, layer.inner_width()]
    all_sums = [InputSums(*(torch.zeros(s, device=device) for s in ((k, k), (k,)))) for k in widths]
    for batch in batches(state.residual):
        state[batch], *inputs = layer.forward(params, state[batch].to(device))
        for sums, x in zip(all_sums, inputs, strict=False):
            # A sequence's first token has massive activations, which would decide every scale.
            tokens = x[:, 1:].flatten(0, 1)
            add_gram(sums.hessian, tokens)
            sums.magnitude.add_(tokens.abs().sum(0))
    for sums in all_sums:
        mirrored(sums.hessian)
    return all_sums


AWQ = Method(
    quantize_with_search,
    Calibrated(quantize_block, quantize_head),
    unsmoothed=Calibrated(partial(quantize_block, alphas=(0.0,)), quantize_head),
)

"""`method: awq`: activation-aware weight quantization (Lin et al., arXiv 2306.00978).

Input channel j of a layer is multiplied by (mean |xⱼ|)^α, and whatever makes that channel is
divided by the same, so the float model is unchanged. α is searched by the error of the layer's
output; then each group's range is clipped where that lowers its activation-weighted error.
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
from quantizers.methods.routing import put_expert, routed_inputs, shared_results
from quantizers.methods.transforms import Site, fold, for_users, sites
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import EXPERTS, Sublayer, Weights, batches, load_block, sublayers
from quantizers.model.layers import Block, as_dense, gate
from quantizers.qtypes.candidates import clip_trials
from quantizers.qtypes.nearest import quantize_nearest, quantize_with_search
from quantizers.qtypes.qtype import Quantized, QuantType, Stored

ALPHAS = tuple(step / 20 for step in range(20))
# α is one number for a whole site, so a sample of each matrix's rows is enough to find it.
SEARCH_ROWS = 192


@dataclass(frozen=True)
class InputSums:
    """Sums over the calibration tokens of a layer's inputs."""

    hessian: Tensor
    magnitude: Tensor


def quantize_block(
    spec: BlockSpec,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    alphas: Sequence[float] = ALPHAS,
) -> QuantizedBlock:
    block, results = load_block(spec, weights, activations.dtype), dict[str, Stored]()
    for sublayer in sublayers(spec):
        if sublayer is EXPERTS:
            results |= _round_experts(spec, block, weights, qtypes, activations, alphas)
            continue
        reading, writing = _observe(spec, block, sublayer, activations.streams[0])
        parts = (sublayer.norm, *sublayer.readers, sublayer.writer)
        floats = {p: weights(p).float() for p in block if p.removesuffix("_bias") in parts}
        importance = {sublayer.writer: writing.hessian.diagonal()}
        for site, seen in zip(sites(sublayer), (reading, writing), strict=False):
            scales = search_scales(spec, floats, site, seen, qtypes, alphas)
            floats = fold(spec, floats, site, scales)
            energy = seen.hessian.diagonal() / for_users(spec, site, scales) ** 2
            importance |= dict.fromkeys(site.users, energy)
        results |= _clipped(floats, qtypes, importance)
    return results


def _round_experts(
    spec: BlockSpec,
    block: Block,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    alphas: Sequence[float],
) -> dict[str, Stored]:
    """They share the norm's scales. All else goes by each one's own tokens."""
    (stream,), (shared, inner_site) = activations.streams, sites(EXPERTS)
    inputs, each_expert = routed_inputs(spec, block, stream, *activations.rooms(spec.hidden))
    experts = [as_dense(names, block) for names in spec.feed_forwards]
    stride = max(1, len(experts) * spec.ffn // SEARCH_ROWS)
    sample = {p: torch.cat([own[p][::stride] for own in experts]).float() for p in shared.users}
    reading = _observe(spec, block, EXPERTS, stream)[0]
    scales = search_scales(spec, sample, shared, reading, qtypes, alphas)

    results = shared_results(spec, weights, scales)
    for index, (own, seen) in enumerate(zip(experts, each_expert, strict=True)):
        own_qtypes = as_dense(spec.feed_forwards[index], qtypes)
        x, parts = inputs[seen.tokens].to(scales.device), seen.weights.to(scales.device)
        inner = gate(spec, own, x).mul_(parts)
        writing = InputSums(gram(inner), inner.abs().sum(0, dtype=torch.float32))
        floats = {part: own[part] * scales for part in shared.users} | {"down": own["down"].float()}
        inner_scales = search_scales(spec, floats, inner_site, writing, own_qtypes, alphas)
        importance = dict.fromkeys(shared.users, (x * parts).square_().sum(0) / scales**2)
        importance["down"] = writing.hessian.diagonal() / inner_scales**2
        floats = fold(spec, floats, inner_site, inner_scales)
        put_expert(results, spec, index, _clipped(floats, own_qtypes, importance))
    return results


def quantize_head(
    decoder: Decoder, weights: Weights, qtype: QuantType, hessian: Tensor
) -> QuantizedBlock:
    return {decoder.head: _clip(weights(decoder.head), qtype, hessian.diagonal())}


def search_scales(
    spec: BlockSpec,
    block: Block,
    site: Site,
    seen: InputSums,
    qtypes: Mapping[str, QuantType],
    alphas: Sequence[float] = ALPHAS,
) -> Tensor:
    magnitude = seen.magnitude
    if site.maker == "v":
        magnitude = magnitude.view(spec.kv_heads, -1, spec.head_size).mean(1).flatten()
    # A dead channel would get a scale of zero.
    magnitude = (magnitude / magnitude.max().clamp(min=1e-30)).clamp(min=1e-4)
    stride = max(1, max(len(block[user]) for user in site.users) // SEARCH_ROWS)
    samples = [(block[user][::stride], qtypes[user]) for user in site.users if user in qtypes]

    def scales_for(alpha: float) -> Tensor:
        scales = magnitude**alpha
        return scales / (scales.max() * scales.min()).sqrt()

    def output_error(alpha: float) -> float:
        columns = for_users(spec, site, scales_for(alpha))
        errors = [
            quantize_nearest(w * columns, qtype).dequantize() / columns - w for w, qtype in samples
        ]
        return sum(float((linear(error, seen.hessian) * error).sum()) for error in errors)

    return scales_for(min(alphas, key=output_error))


def _clip(weight: Tensor, qtype: QuantType, importance: Tensor) -> Quantized:
    # The floor keeps a channel that the text left quiet from being clipped away.
    return quantize_nearest(
        weight, qtype, clip_trials(qtype), importance + 0.1 * importance.median()
    )


def _clipped(
    floats: Block, qtypes: Mapping[str, QuantType], importance: Block
) -> dict[str, Stored]:
    return {p: _clip(w, qtypes[p], importance[p]) if p in qtypes else w for p, w in floats.items()}


def _observe(spec: BlockSpec, block: Block, sublayer: Sublayer, stream: Tensor) -> list[InputSums]:
    """Move the stream past the sublayer; return the inputs of its readers, and of a sole writer."""
    device = block[sublayer.norm].device
    widths = [spec.hidden, *(block[p].shape[1] for p in [sublayer.writer] if p in block)]
    sums = [InputSums(*(torch.zeros(s, device=device) for s in ((k, k), (k,)))) for k in widths]
    for batch in batches(stream):
        after, *inputs = sublayer.step(spec, block, stream[batch].to(device))
        stream[batch].copy_(after)
        for seen, x in zip(sums, inputs, strict=False):
            # A window's first token is so large that it would decide every scale alone.
            tokens = x[:, 1:].flatten(0, 1)
            add_gram(seen.hessian, tokens)
            seen.magnitude.add_(tokens.abs().sum(0))
    for seen in sums:
        mirrored(seen.hessian)
    return sums


AWQ = Method(
    quantize_with_search,
    Calibrated(quantize_block, quantize_head),
    unsmoothed=Calibrated(partial(quantize_block, alphas=(0.0,)), quantize_head),
)

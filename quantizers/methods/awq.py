"""`method: awq`: activation-aware weight quantization (Lin et al., arXiv 2306.00978).

Input channel j of a layer is multiplied by (mean |xⱼ|)^α, and whatever makes that channel is
divided by the same, so the float model is unchanged. α is searched by the error of the layer's
output; then each group's range is clipped where that lowers its activation-weighted error.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.grids.candidates import clip_trials
from quantizers.grids.grid import Grid, Quantized
from quantizers.grids.nearest import round_nearest, round_searched
from quantizers.kernels.products import add_gram, linear, mirrored
from quantizers.methods.method import Activations, Calibrated, Method, Rounded
from quantizers.methods.transforms import SITES, Site, fold, for_users
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import SUBLAYERS, Block, Weights, batches

ALPHAS = tuple(step / 20 for step in range(20))
# α is one number for a whole site, so a sample of each matrix's rows is enough to find it.
SEARCH_ROWS = 192


@dataclass(frozen=True)
class InputSums:
    """Sums over the calibration tokens of a layer's inputs."""

    hessian: Tensor
    magnitude: Tensor


def round_block(
    spec: BlockSpec, weights: Weights, grids: Mapping[str, Grid], activations: Activations
) -> Rounded:
    (stream,), parts = activations.streams, spec.shapes()
    inputs = _observe(spec, {part: weights(part).to(activations.dtype) for part in parts}, stream)
    block = {part: weights(part).float() for part in parts}
    importance: dict[str, Tensor] = {}
    for site in SITES:
        seen = inputs.pop(site.users[0])
        scales = search_scales(spec, block, site, seen, grids)
        block = fold(spec, block, site, scales)
        energy = seen.hessian.diagonal() / for_users(spec, site, scales) ** 2
        importance |= dict.fromkeys(site.users, energy)
    return {
        part: _clip(weight, grids[part], importance[part]) if part in grids else weight
        for part, weight in block.items()
    }


def round_head(decoder: Decoder, weights: Weights, grid: Grid, hessian: Tensor) -> Rounded:
    return {decoder.head: _clip(weights(decoder.head), grid, hessian.diagonal())}


def search_scales(
    spec: BlockSpec, block: Block, site: Site, seen: InputSums, grids: Mapping[str, Grid]
) -> Tensor:
    magnitude = seen.magnitude
    if site.maker == "v":
        magnitude = magnitude.view(spec.kv_heads, -1, spec.head_size).mean(1).flatten()
    # A dead channel would get a scale of zero.
    magnitude = (magnitude / magnitude.max().clamp(min=1e-30)).clamp(min=1e-4)
    stride = max(1, max(len(block[user]) for user in site.users) // SEARCH_ROWS)
    samples = [(block[user][::stride], grids[user]) for user in site.users if user in grids]

    def scales_for(alpha: float) -> Tensor:
        scales = magnitude**alpha
        return scales / (scales.max() * scales.min()).sqrt()

    def output_error(alpha: float) -> float:
        columns = for_users(spec, site, scales_for(alpha))
        errors = [
            round_nearest(w * columns, grid).dequantize() / columns - w for w, grid in samples
        ]
        return sum(float((linear(error, seen.hessian) * error).sum()) for error in errors)

    return scales_for(min(ALPHAS, key=output_error))


def _clip(weight: Tensor, grid: Grid, importance: Tensor) -> Quantized:
    # The floor keeps a channel that the text left quiet from being clipped away.
    return round_nearest(weight, grid, clip_trials(grid), importance + 0.1 * importance.median())


def _observe(spec: BlockSpec, block: Block, stream: Tensor) -> dict[str, InputSums]:
    """Move the stream past the block; return the inputs of each site, by its first user."""
    widths = {site.users[0]: block[site.users[0]].shape[1] for site in SITES}
    device = block["q"].device
    sums = {
        user: InputSums(torch.zeros(k, k, device=device), torch.zeros(k, device=device))
        for user, k in widths.items()
    }
    for batch in batches(stream):
        for sublayer in SUBLAYERS:
            after, normed, inner = sublayer.step(spec, block, stream[batch].to(device))
            stream[batch].copy_(after)
            for user, x in ((sublayer.readers[0], normed), (sublayer.writer, inner)):
                # A window's first token is so large that it would decide every scale alone.
                tokens = x[:, 1:].flatten(0, 1)
                add_gram(sums[user].hessian, tokens)
                sums[user].magnitude.add_(tokens.abs().sum(0))
    for seen in sums.values():
        mirrored(seen.hessian)
    return sums


AWQ = Method(round_searched, Calibrated(round_block, round_head))

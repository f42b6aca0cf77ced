"""`method: awq`: activation-aware weight quantization (Lin et al., arXiv 2306.00978).

Input channel j of a layer is multiplied by (mean |xⱼ|)^α, and whatever makes that channel is
divided by the same, so the float model is unchanged. α is searched by the error of the layer's
output; then each group's range is clipped where that lowers its activation-weighted error.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.candidates import clip_trials
from quantizers.decoder import (
    SUBLAYERS,
    Allocate,
    Block,
    Decoder,
    Weights,
    batches,
    in_memory,
    load_block,
    rms_norm,
)
from quantizers.grids import Grid, Quantized
from quantizers.nearest import round_nearest
from quantizers.products import add_gram, linear, mirrored
from quantizers.statistics import HEAD_HESSIAN, head_hessian

ALPHAS = tuple(step / 20 for step in range(20))
# α is one number for a whole site, so a sample of each matrix's rows is enough to find it.
SEARCH_ROWS = 192
STREAMS = 1


@dataclass(frozen=True)
class Site:
    """Channels that `maker` produces and that `users` take as their inputs."""

    maker: str
    users: tuple[str, ...]


SITES = (
    Site("attn_norm", ("q", "k", "v")),
    Site("v", ("o",)),
    Site("ffn_norm", ("gate", "up")),
    Site("up", ("down",)),
)


@dataclass(frozen=True)
class Inputs:
    """Sums over the calibration tokens of a layer's inputs."""

    hessian: Tensor
    magnitude: Tensor


@torch.no_grad()
def round_blocks(
    decoder: Decoder,
    weights: Weights,
    grids: Mapping[str, Grid],
    residuals: Sequence[Tensor],
    dtype: torch.dtype,
    allocate: Allocate = in_memory,
    first: int = 0,
) -> Iterator[Mapping[str, Tensor | Quantized]]:
    """As gptq's, with blocks that are folded and rounded."""
    (stream,) = residuals
    for index in range(first, decoder.blocks):
        inputs = _observe(decoder, load_block(decoder, weights, index, dtype), stream)
        block = load_block(decoder, weights, index, torch.float32)
        own = {part: grids[f"{index}.{part}"] for part in block if f"{index}.{part}" in grids}
        importance: dict[str, Tensor] = {}
        for site in SITES:
            seen = inputs.pop(site.users[0])
            scales = search_scales(decoder, block, site, seen, own)
            block = fold(decoder, block, site, scales)
            energy = seen.hessian.diagonal() / _for_users(decoder, site, scales) ** 2
            importance |= dict.fromkeys(site.users, energy)
        yield {
            f"{index}.{part}": _clip(weight, own[part], importance[part]) if part in own else weight
            for part, weight in block.items()
        }
    yield {HEAD_HESSIAN: head_hessian(decoder, weights, stream, dtype)}


def round_head(
    decoder: Decoder, weights: Weights, grid: Grid, hessian: Tensor
) -> Mapping[str, Tensor | Quantized]:
    return {decoder.head: _clip(weights(decoder.head), grid, hessian.diagonal())}


def fold(decoder: Decoder, block: Block, site: Site, scales: Tensor) -> Block:
    """Move `scales`, one for each of the maker's channels, from the maker to the users."""
    maker = block[site.maker]
    folded = {site.maker: maker / (scales if maker.ndim == 1 else scales[:, None])}
    if (bias := f"{site.maker}_bias") in block:
        folded[bias] = block[bias] / scales
    columns = _for_users(decoder, site, scales)
    return block | folded | {user: block[user] * columns for user in site.users}


def search_scales(
    decoder: Decoder, block: Block, site: Site, seen: Inputs, grids: Mapping[str, Grid]
) -> Tensor:
    magnitude = seen.magnitude
    if site.maker == "v":
        magnitude = magnitude.view(decoder.kv_heads, -1, decoder.head_size).mean(1).flatten()
    # A dead channel would get a scale of zero.
    magnitude = (magnitude / magnitude.max().clamp(min=1e-30)).clamp(min=1e-4)
    stride = max(1, max(len(block[user]) for user in site.users) // SEARCH_ROWS)
    samples = [(block[user][::stride], grids[user]) for user in site.users if user in grids]

    def scales_for(alpha: float) -> Tensor:
        scales = magnitude**alpha
        return scales / (scales.max() * scales.min()).sqrt()

    def output_error(alpha: float) -> float:
        columns = _for_users(decoder, site, scales_for(alpha))
        errors = [
            round_nearest(w * columns, grid).dequantize() / columns - w for w, grid in samples
        ]
        return sum(float((linear(error, seen.hessian) * error).sum()) for error in errors)

    return scales_for(min(ALPHAS, key=output_error))


def _for_users(decoder: Decoder, site: Site, scales: Tensor) -> Tensor:
    """Query heads that share a value head must share its scales."""
    if site.maker != "v":
        return scales
    sharing = decoder.heads // decoder.kv_heads
    return scales.view(decoder.kv_heads, -1).repeat_interleave(sharing, dim=0).flatten()


def _clip(weight: Tensor, grid: Grid, importance: Tensor) -> Quantized:
    # The floor keeps a channel that the text left quiet from being clipped away.
    return round_nearest(weight, grid, clip_trials(grid), importance + 0.1 * importance.median())


def _observe(decoder: Decoder, block: Block, stream: Tensor) -> dict[str, Inputs]:
    """Move the stream past the block; return the inputs of each site, by its first user."""
    widths = {site.users[0]: block[site.users[0]].shape[1] for site in SITES}
    device = block["q"].device
    sums = {
        user: Inputs(torch.zeros(k, k, device=device), torch.zeros(k, device=device))
        for user, k in widths.items()
    }
    for batch in batches(stream):
        for sublayer in SUBLAYERS:
            normed = rms_norm(decoder, stream[batch].to(device), block[sublayer.norm])
            inner = sublayer.inner(decoder, block, normed)
            stream[batch] += linear(inner, block[sublayer.writer]).cpu()
            for user, x in ((sublayer.readers[0], normed), (sublayer.writer, inner)):
                # A window's first token is so large that it would decide every scale alone.
                tokens = x[:, 1:].flatten(0, 1)
                add_gram(sums[user].hessian, tokens)
                sums[user].magnitude.add_(tokens.abs().sum(0))
    for seen in sums.values():
        mirrored(seen.hessian)
    return sums

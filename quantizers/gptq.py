"""`method: gptq`: error feedback, with each layer aimed at the float model's output.

Two residual streams pass through the model, one float and one quantized so far. With X and Y
their inputs to a layer W, and D the first stream minus the second where the layer adds to it,
what gets rounded is

    T = W + [W(X − Y)ᵀY + DᵀY] (YᵀY + ridge·m·I)⁻¹

so each layer also repairs the error that it inherits (as in GPTAQ, arXiv 2504.02692).

The engines round a layer's inputs to 8 bits, in blocks whose largest value sets the step. So each
norm's loudest channels are turned down, and the columns that read them up, before rounding (as in
SmoothQuant, arXiv 2211.10438).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.decoder import (
    SUBLAYERS,
    Allocate,
    Block,
    Decoder,
    Sublayer,
    Weights,
    batches,
    first_stream,
    in_memory,
    load_block,
    rms_norm,
    run_sublayer,
)
from quantizers.feedback import factorize, round_with_feedback
from quantizers.grids import Grid, Quantized
from quantizers.products import add_cross, add_gram, linear, mirrored, slabs
from quantizers.statistics import HEAD_HESSIAN, head_hessian
from quantizers.triangles import damped_cholesky, solve_in_place

# Multiples of the median diag(H). Both are heavy on purpose: lighter ones fit the calibration
# text better and every other kind of text worse.
DAMPING = 0.5
RIDGE = 3.0
HEAD_DAMPING = 0.3
# The power of a channel's excess that moves into the weights. More costs them precision.
SMOOTHING = 0.3


@dataclass(frozen=True)
class Streams:
    exact: Tensor
    rounded: Tensor
    inputs: Tensor  # flat room for a writer's Y, kept until the writer is rounded


@torch.no_grad()
def round_blocks(
    decoder: Decoder,
    weights: Weights,
    grids: Mapping[str, Grid],
    windows: Tensor,
    dtype: torch.dtype,
    allocate: Allocate = in_memory,
) -> Iterator[Mapping[str, Tensor | Quantized]]:
    """Yield each block's rounded matrices, and last the Hessian that `round_head` needs."""
    exact, rounded = (first_stream(decoder, weights, windows, allocate) for _ in range(2))
    widest = max(decoder.ffn, decoder.heads * decoder.head_size)
    streams = Streams(exact, rounded, allocate((windows.numel() * widest,), dtype))
    for index in range(decoder.blocks):
        block = load_block(decoder, weights, index, dtype)
        results: dict[str, Tensor | Quantized] = {}
        for sublayer in SUBLAYERS:
            names = {part: f"{index}.{part}" for part in (*sublayer.readers, sublayer.writer)}
            wanted = {p: (weights(name), grids[name]) for p, name in names.items() if name in grids}
            readers, scales = _round_readers(decoder, block, sublayer, wanted, streams)
            writer = _round_writer(decoder, block, sublayer, wanted, readers, scales, streams)
            results |= {names[part]: matrix for part, matrix in (readers | writer).items()}
            norm, unrounded = f"{index}.{sublayer.norm}", set(sublayer.readers) - set(readers)
            results[norm] = weights(norm).float() / scales
            results |= {names[part]: weights(names[part]).float() * scales for part in unrounded}
        yield results
    yield {HEAD_HESSIAN: head_hessian(decoder, weights, rounded, dtype)}


@torch.no_grad()
def round_head(weight: Tensor, grid: Grid, hessian: Tensor) -> Quantized:
    factor = factorize(hessian, grid.width(len(hessian)), HEAD_DAMPING)
    return round_with_feedback(weight, grid, factor)


def smoothing_scales(energies: Tensor) -> Tensor:
    """What to divide each channel by, from diag(H): 1 for all but those above the median."""
    excess = (energies / energies.median()).nan_to_num_(1.0, 1.0).clamp_(min=1).sqrt_()
    return excess**SMOOTHING


def _round_readers(
    decoder: Decoder,
    block: Block,
    sublayer: Sublayer,
    wanted: Mapping[str, tuple[Tensor, Grid]],
    streams: Streams,
) -> tuple[dict[str, Quantized], Tensor]:
    """Round the matrices that read the normalised stream. They share X and Y, and have no D.

    Also returns the scales that their columns were multiplied by.
    """
    exact, rounded, gain = streams.exact, streams.rounded, block[sublayer.norm]
    hessian, drift = torch.zeros(2, decoder.hidden, decoder.hidden, device=gain.device)
    for batch in batches(exact):
        x, y = (
            rms_norm(decoder, stream[batch].to(gain.device), gain).flatten(0, 1)
            for stream in (exact, rounded)
        )
        add_gram(hessian, y)
        add_cross(drift, x - y, y)
    correction = _solve(drift, mirrored(hessian)).to(gain.dtype)
    scales = smoothing_scales(hessian.diagonal())
    hessian.div_(scales).div_(scales[:, None])

    readers = {part: wanted[part] for part in sublayer.readers if part in wanted}
    widths = {grid.width(decoder.hidden) for _, grid in readers.values()}
    factors = {width: factorize(hessian, width, DAMPING) for width in widths}
    return {
        part: round_with_feedback(
            (weight.float() + linear(block[part], correction.T)).mul_(scales),
            grid,
            factors[grid.width(decoder.hidden)],
        )
        for part, (weight, grid) in readers.items()
    }, scales


def _round_writer(
    decoder: Decoder,
    block: Block,
    sublayer: Sublayer,
    wanted: Mapping[str, tuple[Tensor, Grid]],
    readers: Mapping[str, Quantized],
    scales: Tensor,
    streams: Streams,
) -> dict[str, Quantized]:
    """Round the matrix that adds to the stream, and move both streams past the sublayer."""
    exact, rounded, writer = streams.exact, streams.rounded, block[sublayer.writer]
    columns, device = writer.shape[1], writer.device
    rounded_block = block | {part: _values(q, writer.dtype, scales) for part, q in readers.items()}
    inputs = streams.inputs[: exact[..., 0].numel() * columns].view(*exact.shape[:2], columns)
    hessian, drift = (torch.zeros(rows, columns, device=device) for rows in (columns, len(writer)))
    for batch in batches(exact):
        aim = run_sublayer(decoder, block, sublayer, exact[batch].to(device))
        stream = rounded[batch].to(device)
        y = sublayer.inner(decoder, rounded_block, rms_norm(decoder, stream, block[sublayer.norm]))
        exact[batch].copy_(aim)
        inputs[batch].copy_(y)
        # (X − Y)Wᵀ + D is what the float stream holds beyond that which W would give this one.
        missing = aim.sub_(stream).sub_(linear(y, writer)).to(y.dtype)
        add_gram(hessian, y.flatten(0, 1))
        add_cross(drift, missing.flatten(0, 1), y.flatten(0, 1))
    del rounded_block

    result = {}
    if sublayer.writer in wanted:
        weight, grid = wanted[sublayer.writer]
        target = _solve(drift, mirrored(hessian)).add_(weight)
        factor = factorize(hessian, grid.width(columns), DAMPING)
        del hessian, drift
        result[sublayer.writer] = round_with_feedback(target, grid, factor)
        writer = _values(result[sublayer.writer], writer.dtype)
    for batch in batches(exact):
        rounded[batch] += linear(inputs[batch].to(device), writer).cpu()
    return result


def _solve(drift: Tensor, hessian: Tensor) -> Tensor:
    """drift · (H + ridge·m·I)⁻¹"""
    return solve_in_place(drift, damped_cholesky(hessian, RIDGE))


def _values(matrix: Quantized, dtype: torch.dtype, scales: Tensor | float = 1.0) -> Tensor:
    parts = slabs(*matrix.codes.shape)
    return torch.cat([(matrix.rows(rows).dequantize() / scales).to(dtype) for rows in parts])

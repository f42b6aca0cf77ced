"""`method: gptq`: error feedback, with each layer aimed at the float model's output.

Two residual streams pass through the model, one float and one quantized so far. With X and Y
their inputs to a layer W, and D the first stream minus the second where the layer adds to it,
what gets rounded is

    T = W + [W(X − Y)ᵀY + DᵀY] (YᵀY + ridge·m·I)⁻¹

so each layer also repairs the error that it inherits (as in GPTAQ, arXiv 2504.02692).

Wherever the file has a place for them, `balancing` scales are folded in before rounding.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantizers.grids.feedback import SLAB_ELEMENTS, factorize, round_with_feedback
from quantizers.grids.grid import Grid, Quantized, Stored, stack_rows
from quantizers.grids.nearest import round_searched
from quantizers.kernels.products import add_cross, add_gram, linear, mirrored, slabs
from quantizers.kernels.triangles import damped_cholesky, solve_in_place
from quantizers.methods.balancing import balancing_scales, column_sizes
from quantizers.methods.method import Activations, Calibrated, Method, Rounded
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import SUBLAYERS, Block, Sublayer, Weights, batches, rms_norm

# Multiples of the median diag(H). Both are heavy on purpose: lighter ones fit the calibration
# text better and every other kind of text worse.
DAMPING = 0.5
RIDGE = 3.0
HEAD_DAMPING = 0.3


def round_block(
    spec: BlockSpec, weights: Weights, grids: Mapping[str, Grid], activations: Activations
) -> Rounded:
    block = {part: weights(part).to(activations.dtype) for part in spec.shapes()}
    results: dict[str, Stored] = {}
    for sublayer in SUBLAYERS:
        originals = {part: weights(part) for part in sublayer.parts}
        results |= _round_sublayer(spec, block, sublayer, originals, grids, activations)
    return results


@torch.no_grad()
def round_head(decoder: Decoder, weights: Weights, grid: Grid, hessian: Tensor) -> Rounded:
    """A tied head is not balanced, since that would change the embedding."""
    head, scales = weights(decoder.head), torch.ones_like(hessian.diagonal())
    if not decoder.tied:
        scales = balancing_scales(hessian.diagonal(), column_sizes([head]))
    factor = factorize(_balance(hessian, scales), grid.width(len(hessian)), HEAD_DAMPING)
    parts = slabs(len(head), decoder.hidden, SLAB_ELEMENTS)
    rounded = stack_rows([round_with_feedback(head[s] * scales, grid, factor) for s in parts])
    return {decoder.head: rounded, "final_norm": weights("final_norm") / scales}


def _round_sublayer(
    spec: BlockSpec,
    block: Block,
    sublayer: Sublayer,
    originals: Block,
    grids: Mapping[str, Grid],
    activations: Activations,
) -> dict[str, Stored]:
    """Move both streams past the sublayer. `block` computes on, unbalanced, for both."""
    hessian, drift, inner_energies = _observe_readers(spec, block, sublayer, activations)
    correction = _solve(drift, hessian).to(block[sublayer.norm].dtype)
    readers = {part: originals[part] for part in sublayer.readers}
    scales = balancing_scales(hessian.diagonal(), column_sizes(readers.values()))
    inner_scales = torch.ones_like(inner_energies)
    if sublayer.maker:
        inner_scales = balancing_scales(inner_energies, column_sizes([originals[sublayer.writer]]))
    _balance(hessian, scales)
    widths = {grids[part].width(spec.hidden) for part in readers if part in grids}
    factors = {width: factorize(hessian, width, DAMPING) for width in widths}

    results: dict[str, Stored] = {sublayer.norm: originals[sublayer.norm] / scales}
    rounded_block = dict(block)
    for part, weight in readers.items():
        divisors = inner_scales if part == sublayer.maker else scales.new_ones(len(weight))
        target = weight.to(torch.float32, copy=True)
        if part in grids:
            target += linear(block[part], correction.T)
        results[part] = target.mul_(scales).div_(divisors[:, None])
        if grid := grids.get(part):
            results[part] = q = round_with_feedback(target, grid, factors[grid.width(len(scales))])
            rounded_block[part] = _unbalanced(q, scales, divisors, correction.dtype)
    del hessian, drift, correction, factors, target

    writer = block[sublayer.writer]
    hessian, drift, inputs = _observe_writer(spec, rounded_block, sublayer, activations)
    del rounded_block
    if grid := grids.get(sublayer.writer):
        target = _solve(drift, hessian).add_(originals[sublayer.writer]).mul_(inner_scales)
        factor = factorize(_balance(hessian, inner_scales), grid.width(len(hessian)), DAMPING)
        del hessian
        results[sublayer.writer] = q = round_with_feedback(target, grid, factor)
        writer = _unbalanced(q, inner_scales, scales.new_ones(len(writer)), writer.dtype)
    else:
        results[sublayer.writer] = originals[sublayer.writer] * inner_scales
    written = block | {sublayer.writer: writer}
    _, rounded = activations.streams
    for batch in batches(inputs):
        rounded[batch] += sublayer.update(written, inputs[batch].to(writer.device)).cpu()
    return results


def _observe_readers(
    spec: BlockSpec, block: Block, sublayer: Sublayer, activations: Activations
) -> tuple[Tensor, Tensor, Tensor]:
    """YᵀY, (X − Y)ᵀY and the energy of the writer's inputs. Moves the float stream on."""
    gain, writer = block[sublayer.norm], block[sublayer.writer]
    hessian, drift = torch.zeros(2, spec.hidden, spec.hidden, device=gain.device)
    energies = hessian.new_zeros(writer.shape[1])
    exact, rounded = activations.streams
    for batch in batches(exact):
        after, x, inner = sublayer.step(spec, block, exact[batch].to(gain.device))
        y = rms_norm(rounded[batch].to(gain.device), gain, spec.epsilon)
        add_gram(hessian, y.flatten(0, 1))
        add_cross(drift, (x - y).flatten(0, 1), y.flatten(0, 1))
        exact[batch].copy_(after)
        energies += inner.square_().sum((0, 1))
    return mirrored(hessian), drift, energies


def _observe_writer(
    spec: BlockSpec, block: Block, sublayer: Sublayer, activations: Activations
) -> tuple[Tensor, Tensor, Tensor]:
    """YᵀY, W(X − Y)ᵀY + DᵀY, and Y, for a block whose readers are rounded."""
    (exact, rounded), writer = activations.streams, block[sublayer.writer]
    columns, device = writer.shape[1], writer.device
    # Y is kept until the writer is rounded.
    inputs = activations.room[: exact[..., 0].numel() * columns].view(*exact.shape[:2], columns)
    hessian, drift = (torch.zeros(rows, columns, device=device) for rows in (columns, len(writer)))
    for batch in batches(exact):
        stream = rounded[batch].to(device)
        _, y = sublayer.inputs(spec, block, stream)
        inputs[batch].copy_(y)
        # (X − Y)Wᵀ + D is what the float stream holds beyond that which W would give this one.
        missing = (exact[batch].to(device) - stream).sub_(sublayer.update(block, y)).to(y.dtype)
        add_gram(hessian, y.flatten(0, 1))
        add_cross(drift, missing.flatten(0, 1), y.flatten(0, 1))
    return mirrored(hessian), drift, inputs


def _solve(drift: Tensor, hessian: Tensor) -> Tensor:
    """drift · (H + ridge·m·I)⁻¹"""
    return solve_in_place(drift, damped_cholesky(hessian, RIDGE))


def _balance(hessian: Tensor, scales: Tensor) -> Tensor:
    return hessian.div_(scales).div_(scales[:, None])


def _unbalanced(matrix: Quantized, scales: Tensor, divisors: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.grid.transposed:
        stored = replace(matrix, grid=matrix.grid.stored)
        return _unbalanced(stored, 1 / divisors, 1 / scales, dtype).T
    values = scales.new_empty(matrix.codes.shape, dtype=dtype)
    for rows in slabs(*values.shape):
        values[rows] = matrix.rows(rows).dequantize().div_(scales).mul_(divisors[rows, None])
    return values


GPTQ = Method(
    round_searched, Calibrated(round_block, round_head, streams=2, keeps_inputs=True, feedback=True)
)

"""A sublayer whose matrices see every token."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantizers.kernels.hessian import add_cross, add_gram, mirrored
from quantizers.methods.balancing import norm_scales, smoothing_scales
from quantizers.methods.gptq.heads import head_metrics
from quantizers.methods.gptq.steps import (
    longest_token,
    round_readers,
    round_writer,
    solve,
    token_weights,
    unbalanced,
)
from quantizers.methods.method import Activations
from quantizers.model.description import BlockSpec
from quantizers.model.forward import Sublayer, Weights, batches
from quantizers.model.layers import Block, rms_norm
from quantizers.qtypes.qtype import QuantType, Stored


def round_sublayer(
    spec: BlockSpec,
    block: Block,
    sublayer: Sublayer,
    weights: Weights,
    qtypes: Mapping[str, QuantType],
    activations: Activations,
    smooth: bool,
) -> dict[str, Stored]:
    """Move both streams past the sublayer. `block` computes on, unbalanced, for both."""
    writer, original = block[sublayer.writer], weights(sublayer.writer)
    inputs, outputs = activations.rooms(writer.shape[1], spec.hidden * spec.post_norms)
    tokens = inputs.shape[:2].numel()
    hessian, drift, inner_energies = _observe_readers(spec, block, sublayer, activations, outputs)
    correction = solve(drift, hessian).to(writer.dtype)
    readers = {part: weights(part) for part in sublayer.readers}
    scales = norm_scales(hessian.diagonal(), readers.values(), smooth)
    inner_scales, row_scales = torch.ones_like(inner_energies), {}
    if sublayer.maker:
        inner_scales = smoothing_scales(inner_energies, [original], smooth)
        row_scales[sublayer.maker] = inner_scales
    narrow = [part for part in "qk" if part in readers and part in qtypes and qtypes[part].bits < 8]
    metrics = head_metrics(spec, block, activations.streams[1]) if narrow else {}
    results, values = round_readers(
        readers, qtypes, hessian, tokens, correction, scales, row_scales, metrics
    )
    results[sublayer.norm] = weights(sublayer.norm) / scales
    if (bias := f"{sublayer.maker}_bias") in block:
        results[bias] = weights(bias) / inner_scales
    del hessian, drift, correction

    hessian, drift = _observe_writer(spec, block | values, sublayer, activations, inputs, outputs)
    del values
    if qtype := qtypes.get(sublayer.writer):
        rounded = round_writer(original, drift, qtype, hessian, tokens, inner_scales)
        results[sublayer.writer], writer = rounded, unbalanced(rounded, writer.dtype, inner_scales)
    else:
        results[sublayer.writer] = original * inner_scales
    written, stream = block | {sublayer.writer: writer}, activations.streams[1]
    for batch in batches(inputs):
        output = sublayer.output(written, inputs[batch].to(writer.device))
        stream[batch] += sublayer.update(spec, block, output).to(stream.device)
    return results


def _observe_readers(
    spec: BlockSpec, block: Block, sublayer: Sublayer, activations: Activations, outputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """YᵀY, (X − Y)ᵀY and the energy of the writer's inputs. Moves the float stream on, and keeps
    the writer's `outputs` where a norm follows."""
    gain, writer = block[sublayer.norm], block[sublayer.writer]
    hessian, drift = torch.zeros(2, spec.hidden, spec.hidden, device=gain.device)
    energies = hessian.new_zeros(writer.shape[1])
    exact, rounded = activations.streams
    for batch in batches(exact):
        after, x, inner, output = sublayer.step(spec, block, exact[batch].to(gain.device))
        y = rms_norm(rounded[batch].to(gain.device), gain, spec.epsilon)
        add_gram(hessian, y.flatten(0, 1))
        add_cross(drift, (x - y).flatten(0, 1), y.flatten(0, 1))
        exact[batch].copy_(after)
        energies += inner.square_().sum((0, 1))
        if spec.post_norms:
            outputs[batch].copy_(output)
    return mirrored(hessian), drift, energies


def _observe_writer(
    spec: BlockSpec,
    block: Block,
    sublayer: Sublayer,
    activations: Activations,
    inputs: Tensor,
    outputs: Tensor,
) -> tuple[Tensor, Tensor]:
    """YᵀY and W(X − Y)ᵀY + DᵀY, for a block whose readers are rounded. Keeps Y in `inputs`."""
    (exact, rounded), writer = activations.streams, block[sublayer.writer]
    columns, device = writer.shape[1], writer.device
    hessian, drift = (torch.zeros(rows, columns, device=device) for rows in (columns, len(writer)))
    longest = longest_token(exact)
    shares = token_weights(exact, longest).to(device)
    widest_miss = longest_token(outputs) if spec.post_norms else longest / spec.residual_scale
    for batch in batches(exact):
        stream = rounded[batch].to(device)
        _, y = sublayer.inputs(spec, block, stream)
        inputs[batch].copy_(y)
        if spec.post_norms:
            wanted = outputs[batch].to(device, torch.float32, copy=True)
        else:
            wanted = (exact[batch].to(device) - stream).div_(spec.residual_scale)
        missing = wanted.sub_(sublayer.output(block, y))  # (X − Y)Wᵀ + D
        share = shares[batch].minimum(token_weights(missing, widest_miss))
        missing, y = missing.mul_(share).to(y.dtype), y.mul_(share.to(y.dtype))
        add_gram(hessian, y.flatten(0, 1))
        add_cross(drift, missing.flatten(0, 1), y.flatten(0, 1))
    return mirrored(hessian), drift

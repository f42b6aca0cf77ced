"""What calibration text tells about the float model."""

import torch
from torch import Tensor

from quantizers.decoder import (
    Decoder,
    Tick,
    Weights,
    batches,
    embed,
    load_block,
    logits,
    rms_norm,
    run_block,
)
from quantizers.products import add_gram, mirrored, slabs

HEAD_HESSIAN = "head_hessian"


def head_hessian(decoder: Decoder, weights: Weights, stream: Tensor, dtype: torch.dtype) -> Tensor:
    """XᵀX of the head's inputs, from the stream after the last block."""
    gain = weights("final_norm").to(dtype)
    hessian = torch.zeros(decoder.hidden, decoder.hidden)
    for batch in batches(stream):
        add_gram(hessian, rms_norm(decoder, stream[batch], gain).flatten(0, 1))
    return mirrored(hessian)


@torch.no_grad()
def sensitivities(
    decoder: Decoder, weights: Weights, windows: Tensor, dtype: torch.dtype, tick: Tick
) -> dict[str, Tensor]:
    """For each row of each matrix, the KLD that noise of unit variance in it would cause.

    That is the row's share of the Fisher diagonal, up to one constant: squared gradients for
    labels sampled from the model. The backward pass holds one block. Ticks twice a block.
    """
    streams = [embed(weights, windows)]
    for index in range(decoder.blocks):
        block = load_block(decoder, weights, index, dtype)
        streams.append(torch.cat([run_block(decoder, block, s[None]) for s in streams[-1]]))
        tick()

    rows = {name: torch.zeros(shape[0]) for name, shape in decoder.matrices().items()}
    random = torch.Generator().manual_seed(0)
    gradients = streams.pop()
    for stream in gradients:
        gradient, head_rows = _head_gradients(decoder, weights, stream, dtype, random)
        stream.copy_(gradient)
        rows[decoder.head] += head_rows

    for index in reversed(range(decoder.blocks)):
        block = load_block(decoder, weights, index, dtype)
        matrices = {p: w.detach().requires_grad_() for p, w in block.items() if w.ndim == 2}
        for stream, gradient in zip(streams.pop(), gradients, strict=True):
            with torch.enable_grad():
                entering = stream[None].detach().requires_grad_()
                leaving = run_block(decoder, block | matrices, entering)
                found = torch.autograd.grad(leaving, [entering, *matrices.values()], gradient[None])
            gradient.copy_(found[0][0])
            for part, of_matrix in zip(matrices, found[1:], strict=True):
                rows[f"{index}.{part}"] += torch.linalg.vector_norm(of_matrix, dim=1).float() ** 2
        tick()
    rows["embedding"].index_add_(0, windows.flatten(), gradients.square().sum(-1).flatten())
    return rows


def _head_gradients(
    decoder: Decoder, weights: Weights, stream: Tensor, dtype: torch.dtype, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """For one window: the loss's gradient at the last stream, and the head's sensitivities."""
    with torch.enable_grad():
        stream = stream.detach().requires_grad_()
        states = rms_norm(decoder, stream, weights("final_norm").to(dtype))
    surprise = logits(decoder, weights, states).softmax(-1)
    surprise[torch.arange(len(surprise)), draw(surprise, random)] -= 1
    head = weights(decoder.head)
    pull = torch.zeros(states.shape)
    for part in slabs(*head.shape):
        pull += surprise[:, part].to(dtype) @ head[part].to(dtype)
    (gradient,) = torch.autograd.grad(states, stream, pull.to(dtype))
    return gradient, states.float().square().sum(-1) @ surprise.square_()


def draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """One index for each row. torch.multinomial draws a number for each entry, which is slow."""
    cumulative = probabilities.cumsum(-1)
    marks = torch.rand(len(cumulative), 1, generator=random) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, marks)[:, 0].clamp_(max=cumulative.shape[1] - 1)

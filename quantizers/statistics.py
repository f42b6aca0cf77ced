"""What calibration text tells about the float model."""

import torch
from torch import Tensor

from quantizers.decoder import Decoder, Weights, batches, rms_norm
from quantizers.products import add_gram, mirrored

HEAD_HESSIAN = "head_hessian"


def head_hessian(decoder: Decoder, weights: Weights, stream: Tensor, dtype: torch.dtype) -> Tensor:
    """XᵀX of the head's inputs, from the stream after the last block."""
    gain = weights("final_norm").to(dtype)
    hessian = torch.zeros(decoder.hidden, decoder.hidden, device=gain.device)
    for batch in batches(stream):
        add_gram(hessian, rms_norm(decoder, stream[batch].to(gain.device), gain).flatten(0, 1))
    return mirrored(hessian)


def draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """One index for each row. torch.multinomial draws a number for each entry, which is slow."""
    cumulative = probabilities.cumsum(-1)
    marks = torch.rand(len(cumulative), 1, generator=random).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, marks)[:, 0].clamp_(max=cumulative.shape[1] - 1)

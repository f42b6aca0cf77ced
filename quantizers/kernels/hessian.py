"""This module accumulates Hessians (XᵀX) and cross products (XᵀY) over tokens, in float32.

Large ones use int8 matmuls where the CPU is faster at them. Their noise averages out over tokens.
"""

import torch
from torch import Tensor

from quantizers.kernels.matmul import avoids_mkl, linear, panels, suits_int8

GRAM_PANEL = 512
# A token's activations are massive if their norm is this many times the median.
OUTLIER_TOKEN = 4.0


def add_cross(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add aᵀb to `total`. Both have a row for each token."""
    if not suits_int8(a.device, *a.shape, b.shape[1]):
        return _add_floats(total, a, b)
    from quantizers.kernels.cpu.int8_matmul import int8_gemm, quantize_channels

    ordinary = _add_massive_tokens(total, a, b)
    total += int8_gemm(quantize_channels(a, ordinary), quantize_channels(b, ordinary))


def add_gram(total: Tensor, tokens: Tensor) -> None:
    """Add tokensᵀ·tokens to the lower triangle of `total`. `mirrored` fills in the rest."""
    if suits_int8(tokens.device, *tokens.shape):
        from quantizers.kernels.cpu.int8_matmul import int8_gemm, quantize_channels

        rows = quantize_channels(tokens, _add_massive_tokens(total, tokens, tokens))
        for panel in panels(total, GRAM_PANEL):
            total[panel, : panel.stop] += int8_gemm(rows.rows(panel), rows.rows(slice(panel.stop)))
        return
    if tokens.dtype != torch.float32 and not _sums_in_float32(tokens):
        tokens = tokens * _add_massive_tokens(total, tokens, tokens)[:, None]
    for panel in panels(total, GRAM_PANEL):
        earlier = slice(panel.stop)
        _add_floats(total[..., panel, earlier], tokens[..., panel], tokens[..., earlier])


def _add_massive_tokens(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add the terms of tokens with massive activations in float32, and return a mask of the rest.

    Such a token's norm can be hundreds of times the others', so in low precision the rounding
    error of its term would bury theirs.
    """
    massive = _is_massive(a) if a is b else _is_massive(a) | _is_massive(b)
    if massive.any():
        total.addmm_(a[massive].float().T, b[massive].float())
    return ~massive


def _is_massive(tokens: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(tokens, dim=1).float()
    return norms > OUTLIER_TOKEN * norms.median()


def _sums_in_float32(tokens: Tensor) -> bool:
    """Return whether a 16-bit matmul can return float32, and so takes massive tokens as well."""
    return tokens.device.type == "cuda"


def _add_floats(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.ndim == 3:
        total += torch.bmm(a.mT, b, out_dtype=torch.float32)
    elif a.dtype == torch.float32 and not (a.is_cpu and avoids_mkl(len(a))):
        total.addmm_(a.T, b)
    elif _sums_in_float32(a):
        total += torch.mm(a.T, b, out_dtype=torch.float32)
    else:
        total += linear(a.T, b.T)


def gram(tokens: Tensor) -> Tensor:
    """Return tokensᵀ·tokens."""
    *batch, count, width = tokens.shape
    total = tokens.new_zeros(*batch, width, width, dtype=torch.float32)
    if count:
        add_gram(total, tokens)
    return mirrored(total)


def mirrored(lower: Tensor) -> Tensor:
    """Make a matrix symmetric, in place, from its lower triangle."""
    for panel in panels(lower, GRAM_PANEL):
        corner, earlier = lower[..., panel, panel], slice(panel.start)
        corner.copy_(corner.tril() + corner.tril(-1).mT)
        lower[..., earlier, panel] = lower[..., panel, earlier].mT
    return lower

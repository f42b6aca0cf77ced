"""Sums of products over tokens, into float32. They bear the noise of bytes, which averages out."""

import torch
from torch import Tensor

from quantizers.kernels.matmul import avoids_mkl, chunks, linear, suits_bytes

GRAM_PANEL = 512
HEAVY_TOKEN = 4.0


def add_cross(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add aᵀb."""
    if not suits_bytes(a.device, *a.shape, b.shape[1]):
        return _add_floats(total, a, b)
    from quantizers.kernels.cpu.int8_matmul import byte_product, channels

    kept = _without_heavy(total, a, b)
    total += byte_product(channels(a, kept), channels(b, kept))


def add_gram(total: Tensor, tokens: Tensor) -> None:
    """Add tokensᵀ·tokens to the lower triangle of `total`; `mirrored` completes the sum."""
    panels = chunks(len(total), 1, GRAM_PANEL)
    if suits_bytes(tokens.device, *tokens.shape):
        from quantizers.kernels.cpu.int8_matmul import byte_product, channels

        rows = channels(tokens, _without_heavy(total, tokens, tokens))
        for panel in panels:
            total[panel, : panel.stop] += byte_product(
                rows.rows(panel), rows.rows(slice(panel.stop))
            )
        return
    if tokens.dtype != torch.float32:
        tokens = tokens * _without_heavy(total, tokens, tokens)[:, None]
    for panel in panels:
        _add_floats(total[panel, : panel.stop], tokens[:, panel], tokens[:, : panel.stop])


def _without_heavy(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A few tokens are hundreds of times longer than the rest, and their share, rounded, would
    bury all others. Adds that share exactly, and returns which tokens are left."""
    heavy = _heavy(a) if a is b else _heavy(a) | _heavy(b)
    if heavy.any():
        total.addmm_(a[heavy].float().T, b[heavy].float())
    return ~heavy


def _heavy(tokens: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(tokens, dim=1).float()
    return lengths > HEAVY_TOKEN * lengths.median()


def _add_floats(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == torch.float32 and not (a.is_cpu and avoids_mkl(len(a))):
        total.addmm_(a.T, b)
    else:
        total += linear(a.T, b.T)


def gram(tokens: Tensor) -> Tensor:
    """tokensᵀ·tokens"""
    total = tokens.new_zeros(tokens.shape[1], tokens.shape[1], dtype=torch.float32)
    if len(tokens):
        add_gram(total, tokens)
    return mirrored(total)


def mirrored(lower: Tensor) -> Tensor:
    """Make a matrix symmetric, in place, from its lower triangle."""
    for panel in chunks(len(lower), 1, GRAM_PANEL):
        lower[panel, panel] = lower[panel, panel].tril() + lower[panel, panel].tril(-1).T
        lower[: panel.start, panel] = lower[panel, : panel.start].T
    return lower

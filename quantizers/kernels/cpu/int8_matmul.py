"""Products of bytes, good to about 1%: by oneDNN with VNNI, and else by `avx2.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizers.kernels.cpu import avx2, narrowing
from quantizers.kernels.cpu.instructions import has_vnni
from quantizers.kernels.cpu.widening import bits_of

SAMPLED_ROWS = 256


@dataclass(frozen=True)
class ByteMatrix:
    codes: Tensor  # int8, or packed for `avx2`
    steps: Tensor  # one for each row

    def rows(self, index: slice) -> "ByteMatrix":
        """From the start of a panel."""
        height = 1 if has_vnni() else avx2.PANEL
        codes = self.codes[(index.start or 0) // height : -(-index.stop // height)]
        return ByteMatrix(codes, self.steps[index])


def rough_linear(x: Tensor, weight: Tensor, seed: int) -> Tensor:
    """x · weightᵀ, of matrices.

    Size is first shared out between each channel and its column (SmoothQuant, arXiv 2211.10438),
    and both are rotated alike (QuaRot, arXiv 2404.00456). Another seed gives other errors.
    """
    weight = weight.contiguous()
    loudness, sizes = (_typical(m[:: max(1, len(m) // SAMPLED_ROWS)]) for m in (x, weight))
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), len(sizes))
    factors = signs * (sizes / loudness).sqrt_().numpy()
    return byte_product(_rotated(x, factors), _rotated(weight, 1 / factors), x.dtype)


class RoughLinear(torch.autograd.Function):
    """`rough_linear`, with as rough a gradient for x."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, seed: int) -> Tensor:
        context.weight, context.seed = weight, seed
        return rough_linear(x, weight, seed)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return rough_linear(gradients[0], context.weight.T, context.seed), None, None


def _typical(rows: Tensor) -> Tensor:
    """Each column's size, where all rows count alike and no column is far below the mean."""
    weights = 1 / torch.linalg.vector_norm(rows.float(), dim=1).clamp_(min=1e-18)
    _, energies = narrowing.column_statistics(bits_of(rows), weights.numpy())
    total = torch.from_numpy(energies).sum(0)
    return total.add_(total.mean() / 16 + 1e-30).sqrt_()


def _packed(pack: Callable[..., Any], matrix: Tensor, by: np.ndarray, rows: int) -> ByteMatrix:
    # Odd, or the places that a rotation spreads a large value over would all meet in one sum.
    panels, chunks = -(-rows // avx2.PANEL), -(-len(by) // avx2.CHUNK) | 1
    codes = torch.empty(panels, chunks, avx2.DEPTH, avx2.PANEL, dtype=torch.int32)
    return ByteMatrix(codes, torch.from_numpy(pack(bits_of(matrix), by, codes.numpy())))


def _rotated(matrix: Tensor, factors: np.ndarray) -> ByteMatrix:
    if not has_vnni():
        return _packed(avx2.packed_rotated, matrix, factors, len(matrix))
    codes = torch.empty(matrix.shape, dtype=torch.int8)
    steps = narrowing.rotated_bytes(bits_of(matrix), factors, codes.numpy())
    return ByteMatrix(codes, torch.from_numpy(steps))


def channels(tokens: Tensor, kept: Tensor) -> ByteMatrix:
    """tokensᵀ, with zeros for the tokens that are not `kept`."""
    bits, weights = bits_of(tokens), kept.float().numpy()
    if not has_vnni():
        return _packed(avx2.packed_channels, tokens, weights, tokens.shape[1])
    peaks, _ = narrowing.column_statistics(bits, weights)
    steps = torch.from_numpy(peaks).amax(0).clamp_(min=1e-30) / 127
    codes = torch.empty(tokens.shape, dtype=torch.int8)
    narrowing.scaled_bytes(bits, weights, (1 / steps).numpy(), codes.numpy())
    return ByteMatrix(codes.T, steps)


def byte_product(a: ByteMatrix, b: ByteMatrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """a · bᵀ"""
    shape, steps = (len(a.steps), len(b.steps)), (a.steps.numpy(), b.steps.numpy())
    if not has_vnni():
        product, lifted = torch.empty(shape), a.codes ^ avx2.LIFT
        avx2.packed_product(lifted.numpy(), b.codes.numpy(), *steps, product.numpy())
        return product.to(dtype)
    product = torch.empty(shape, dtype=dtype)
    narrowing.scaled_sums(_sums(a.codes, b.codes.T).numpy(), *steps, bits_of(product))
    return product


def _sums(left: Tensor, right: Tensor) -> Tensor:
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # elsewhere this is a plain loop
        return torch._int_mm(left, right)
    ones, zeros = torch.ones(1), torch.zeros(1, dtype=torch.long)
    unsigned = left.contiguous().view(torch.uint8) ^ 128
    sums: Tensor = torch.ops.onednn.qlinear_pointwise(
        unsigned,
        1.0,
        128,
        right.to_mkldnn(),
        ones,
        zeros,
        None,
        1.0,
        0,
        torch.float32,
        "none",
        [],
        "",
    )
    return sums

"""Products of bytes, by oneDNN: twice as fast as bfloat16, and good to about 1%."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quantizers.kernels.cpu import narrowing
from quantizers.kernels.cpu.widening import bits_of

SAMPLED_ROWS = 256


@dataclass(frozen=True)
class ByteMatrix:
    codes: Tensor  # int8
    steps: Tensor  # one for each row

    def rows(self, index: slice) -> "ByteMatrix":
        return ByteMatrix(self.codes[index], self.steps[index])


def rough_linear(x: Tensor, weight: Tensor, most: int, seed: int) -> Tensor:
    """x · weightᵀ, of matrices. The weights' bytes reach ± `most`.

    Size is first shared out between each channel and its column (SmoothQuant, arXiv 2211.10438),
    and both are rotated alike (QuaRot, arXiv 2404.00456). Another seed gives other errors.
    """
    loudness, sizes = (_typical(m[:: max(1, len(m) // SAMPLED_ROWS)]) for m in (x, weight))
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), len(sizes))
    factors = signs * (sizes / loudness).sqrt_().numpy()
    return byte_product(_rotated(x, factors, 127), _rotated(weight, 1 / factors, most), x.dtype)


def _typical(rows: Tensor) -> Tensor:
    """Each column's size, where all rows count alike and no column is far below the mean."""
    weights = 1 / torch.linalg.vector_norm(rows.float(), dim=1).clamp_(min=1e-18)
    _, energies = narrowing.column_statistics(bits_of(rows), weights.numpy())
    total = torch.from_numpy(energies).sum(0)
    return total.add_(total.mean() / 16 + 1e-30).sqrt_()


def _rotated(matrix: Tensor, factors: np.ndarray, most: int) -> ByteMatrix:
    codes = torch.empty(matrix.shape, dtype=torch.int8)
    steps = narrowing.rotated_bytes(bits_of(matrix), factors, most, codes.numpy())
    return ByteMatrix(codes, torch.from_numpy(steps))


def channels(tokens: Tensor, kept: Tensor, most: int) -> ByteMatrix:
    """tokensᵀ, with zeros for the tokens that are not `kept`."""
    bits, weights = bits_of(tokens), kept.float().numpy()
    peaks, _ = narrowing.column_statistics(bits, weights)
    steps = torch.from_numpy(peaks).amax(0).clamp_(min=1e-30) / most
    codes = torch.empty(tokens.shape, dtype=torch.int8)
    narrowing.scaled_bytes(bits, weights, (1 / steps).numpy(), codes.numpy())
    return ByteMatrix(codes.T, steps)


def byte_product(a: ByteMatrix, b: ByteMatrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """a · bᵀ"""
    sums = _sums(a.codes, b.codes.T)
    product = torch.empty(sums.shape, dtype=dtype)
    narrowing.scaled_sums(sums.numpy(), a.steps.numpy(), b.steps.numpy(), bits_of(product))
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

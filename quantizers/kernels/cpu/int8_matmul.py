"""These int8 matmuls are accurate to about 1%. They use oneDNN with VNNI, and else `avx2.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizers.kernels.cpu import avx2, int8_casts
from quantizers.kernels.cpu.instructions import has_vnni
from quantizers.kernels.cpu.mixed_matmul import bits_of

# The columns' sizes are estimated from about this many rows.
SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Int8Matrix:
    codes: Tensor  # int8, or packed for `avx2`
    steps: Tensor  # one for each row

    def rows(self, index: slice) -> "Int8Matrix":
        """Return some of the rows. The first must be at the start of one of `avx2`'s panels."""
        height = 1 if has_vnni() else avx2.PANEL
        codes = self.codes[(index.start or 0) // height : -(-index.stop // height)]
        return Int8Matrix(codes, self.steps[index])


def int8_linear(x: Tensor, weight: Tensor, seed: int) -> Tensor:
    """Return x · weightᵀ for two matrices, computed in int8.

    Each input channel is first smoothed against its column (SmoothQuant, arXiv 2211.10438), and
    both operands get the same random rotation (QuaRot, arXiv 2404.00456). Each seed gives other
    errors, so they average out over calls.
    """
    weight = weight.contiguous()
    x_norms, w_norms = (_column_norms(m[:: max(1, len(m) // SAMPLED_ROWS)]) for m in (x, weight))
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), len(w_norms))
    factors = signs * (w_norms / x_norms).sqrt_().numpy()
    return int8_gemm(_quantize_rotated(x, factors), _quantize_rotated(weight, 1 / factors), x.dtype)


class Int8Linear(torch.autograd.Function):
    """This is `int8_linear` with gradients, which are computed in int8 too."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, seed: int) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        context.seed = seed
        return int8_linear(x, weight, seed)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), (grad,), seed = context.saved_tensors, gradients, context.seed
        grad_weight = None if x is None else int8_linear(grad.T.contiguous(), x.T, seed)
        return int8_linear(grad, weight.T, seed), grad_weight, None


def _column_norms(rows: Tensor) -> Tensor:
    """Return each column's norm over normalized rows, with a floor relative to the mean."""
    weights = 1 / torch.linalg.vector_norm(rows.float(), dim=1).clamp_(min=1e-18)
    _, squares = int8_casts.column_statistics(bits_of(rows), weights.numpy())
    total = torch.from_numpy(squares).sum(0)
    return total.add_(total.mean() / 16 + 1e-30).sqrt_()


def _pack(pack: Callable[..., Any], matrix: Tensor, factors: np.ndarray, rows: int) -> Int8Matrix:
    # The number of chunks is odd. Otherwise the places that the rotation spreads an outlier over
    # would all meet in one sum.
    panels, chunks = -(-rows // avx2.PANEL), -(-len(factors) // avx2.CHUNK) | 1
    codes = torch.empty(panels, chunks, avx2.DEPTH, avx2.PANEL, dtype=torch.int32)
    return Int8Matrix(codes, torch.from_numpy(pack(bits_of(matrix), factors, codes.numpy())))


def _quantize_rotated(matrix: Tensor, factors: np.ndarray) -> Int8Matrix:
    if not has_vnni():
        return _pack(avx2.pack_rotated, matrix, factors, len(matrix))
    codes = torch.empty(matrix.shape, dtype=torch.int8)
    steps = int8_casts.rotate_to_int8(bits_of(matrix), factors, codes.numpy())
    return Int8Matrix(codes, torch.from_numpy(steps))


def quantize_channels(tokens: Tensor, kept: Tensor) -> Int8Matrix:
    """Return tokensᵀ in int8, with zeros for the tokens that are not `kept`."""
    bits, weights = bits_of(tokens), kept.float().numpy()
    if not has_vnni():
        return _pack(avx2.pack_channels, tokens, weights, tokens.shape[1])
    peaks, _ = int8_casts.column_statistics(bits, weights)
    steps = torch.from_numpy(peaks).amax(0).clamp_(min=1e-30) / 127
    codes = torch.empty(tokens.shape, dtype=torch.int8)
    int8_casts.scale_to_int8(bits, weights, (1 / steps).numpy(), codes.numpy())
    return Int8Matrix(codes.T, steps)


def int8_gemm(a: Int8Matrix, b: Int8Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a · bᵀ."""
    shape, steps = (len(a.steps), len(b.steps)), (a.steps.numpy(), b.steps.numpy())
    if not has_vnni():
        product, unsigned = torch.empty(shape), a.codes ^ avx2.LIFT
        avx2.packed_matmul(unsigned.numpy(), b.codes.numpy(), *steps, product.numpy())
        return product.to(dtype)
    product = torch.empty(shape, dtype=dtype)
    int8_casts.scale_sums(_integer_matmul(a.codes, b.codes.T).numpy(), *steps, bits_of(product))
    return product


def _integer_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return left · right, before it is multiplied by the steps."""
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # Without it, this is a slow loop.
        return torch._int_mm(left, right)
    # Each operand has its values, its scale and its zero point. The left one must be unsigned.
    x = left.contiguous().view(torch.uint8) ^ 128, 1.0, 128
    weight = right.to_mkldnn(), torch.ones(1), torch.zeros(1, dtype=torch.long)
    output = 1.0, 0, torch.float32  # its scale, zero point and dtype
    no_activation: tuple[Any, ...] = "none", [], ""
    return torch.ops.onednn.qlinear_pointwise(*x, *weight, None, *output, *no_activation)

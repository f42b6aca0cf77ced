"""This kernel multiplies a few float32 tokens by a 16-bit matrix, converting it in the registers.

For so few tokens, making a float32 copy of the matrix would take longer than the matmul.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from quantizers.kernels.cpu.jit import Floats, kernel

# numba has no 16-bit floats, so it gets their bits as integers, whose sign says which type it is.
_BITS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


def mixed_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return x · weightᵀ."""
    tokens = x.reshape(-1, x.shape[-1]).contiguous()
    return torch.from_numpy(_matmul(tokens.numpy(), bits_of(weight))).view(*x.shape[:-1], -1)


def bits_of(matrix: Tensor) -> NDArray[Any]:
    """Return a float tensor as an array whose elements `to_float32` can read."""
    return matrix.detach().contiguous().view(_BITS.get(matrix.dtype, matrix.dtype)).numpy()


@intrinsic
def to_float32(_: Any, bits: Any) -> Any:
    """Convert an element of `bits_of` to float32."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        if bits == types.float32:
            return values[0]
        if bits.signed:
            return builder.fpext(builder.bitcast(values[0], ir.HalfType()), ir.FloatType())
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(values[0], word), word(16)), ir.FloatType())

    return types.float32(bits), emit


@kernel
def _matmul(tokens: Floats, bits: NDArray[np.uint16 | np.int16]) -> Floats:
    """Multiply in tiles of four rows (a to d) by three tokens (i to k).

    A tile's twelve sums fit AVX2's registers. Past an edge, the last row or token repeats.
    """
    product = np.empty((len(tokens), len(bits)), np.float32)
    last_token, last_row = len(tokens) - 1, len(bits) - 1
    for tile in numba.prange((len(bits) + 3) // 4):
        a = 4 * tile
        b, c, d = min(a + 1, last_row), min(a + 2, last_row), min(a + 3, last_row)
        for i in range(0, len(tokens), 3):
            j, k = min(i + 1, last_token), min(i + 2, last_token)
            ia = ib = ic = id_ = ja = jb = jc = jd = ka = kb = kc = kd = np.float32(0)
            for n in range(tokens.shape[1]):
                x, y, z = tokens[i, n], tokens[j, n], tokens[k, n]
                w = to_float32(bits[a, n])
                ia, ja, ka = ia + x * w, ja + y * w, ka + z * w
                w = to_float32(bits[b, n])
                ib, jb, kb = ib + x * w, jb + y * w, kb + z * w
                w = to_float32(bits[c, n])
                ic, jc, kc = ic + x * w, jc + y * w, kc + z * w
                w = to_float32(bits[d, n])
                id_, jd, kd = id_ + x * w, jd + y * w, kd + z * w
            product[i, a], product[i, b], product[i, c], product[i, d] = ia, ib, ic, id_
            product[j, a], product[j, b], product[j, c], product[j, d] = ja, jb, jc, jd
            product[k, a], product[k, b], product[k, c], product[k, d] = ka, kb, kc, kd
    return product

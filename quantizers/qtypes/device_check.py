"""This module checks a GPU, by quantizing one small matrix there and on the CPU."""

from functools import cache
from itertools import product

import torch
from torch import Tensor

from quantizers.kernels.codebook import Codebook
from quantizers.kernels.hessian import gram
from quantizers.kernels.matmul import fast_dtype
from quantizers.kernels.search import uses_triton
from quantizers.qtypes.error_feedback import can_batch, factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from quantizers.qtypes.qtype import QuantType, integer_qtype

# A row has two batches of columns, so that errors pass from one to the next.
ROWS, COLUMNS, TOKENS = 16, 512, 256
DAMPING = 0.5
# Near ties fall differently on each device, which moves a loss by about 1%.
TOLERANCE = 0.1

_BOOK = Codebook(bytes(sum(product((1, 3, 5, 7), repeat=4), ())).hex(), 4, 3.5, signs="even")
# There is one type for each family of kernels.
QTYPES = {
    "int4": integer_qtype(4, 32, symmetric=False),
    "int4 with one scale for a row": integer_qtype(4, None),
    "a K-quant": QuantType(tuple(range(16)), 32, "minimum", 256, (0, 63)),
    "a codebook type": QuantType(_BOOK.levels, 32, None, 256, (1, 31), codebook=_BOOK),
}


def device_fault(device: torch.device) -> str | None:
    """Say what goes wrong on the device, or return None if its losses are the CPU's."""
    for name, qtype in QTYPES.items():
        expected = _cpu_losses(qtype)
        try:
            found = _losses(qtype, device, fast_dtype(device))
        except Exception as error:  # Compilers and drivers raise errors of every kind.
            reason = " ".join(str(error).split())
            return f"quantizing to {name} raised {type(error).__name__}: {reason:.200}"
        for ours, theirs in zip(found, expected, strict=True):
            if not abs(ours / theirs - 1) <= TOLERANCE:  # also true of NaN
                return f"quantizing to {name} gave {ours / theirs:.3g} times the CPU's loss"
    return None


@cache
def _cpu_losses(qtype: QuantType) -> list[float]:
    return _losses(qtype, torch.device("cpu"), torch.float32)


@torch.no_grad()
def _losses(qtype: QuantType, device: torch.device, dtype: torch.dtype) -> list[float]:
    """Return what GPTQ and round-to-nearest each minimize, measured on the CPU."""
    weight, inputs = _layer()
    on_device, tokens = weight.to(device), inputs.to(device, dtype)
    rows = on_device
    if uses_triton(device) and can_batch(qtype, COLUMNS):  # as a batch of two experts
        rows, tokens = on_device.unflatten(0, (2, -1)), torch.stack([tokens, tokens])
    matrices = (
        quantize_gptq(rows, qtype, factorize(gram(tokens), qtype, DAMPING)),
        quantize_with_search(on_device, qtype),
    )
    by_gptq, by_nearest = (matrix.dequantize().cpu() - weight for matrix in matrices)
    damped = (by_gptq @ inputs.T).square().sum()
    damped += DAMPING * inputs.square().sum(0).median() * by_gptq.square().sum()
    return [float(damped), float(by_nearest.square().sum())]


def _layer() -> tuple[Tensor, Tensor]:
    """Return weights, and inputs that are so correlated that error feedback matters."""
    random = torch.Generator().manual_seed(0)
    shapes = (ROWS, COLUMNS), (TOKENS, 32), (32, COLUMNS)
    weight, sources, mixing = (torch.randn(shape, generator=random) for shape in shapes)
    return 0.05 * weight, sources @ mixing

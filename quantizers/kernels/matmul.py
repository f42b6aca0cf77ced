"""This module multiplies matrices, in the fastest precision and library that the device has.

On a GPU, a matrix here and in the other kernels may be a batch [B, N, K], with one for each expert.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Literal

import torch
from torch import Tensor

from quantizers.kernels.cpu.instructions import converts_float16, has_vnni

CHUNK_ELEMENTS = 1 << 22
# A CPU works in parts that fit its caches. A GPU needs far larger ones, since each operation on
# each part takes time to launch.
GPU_CHUNK_ELEMENTS, GPU_PANEL = 1 << 26, 4096
# A matmul of fewer tokens than this is thin.
THIN_TOKENS = 512
# Up to this many tokens, a 16-bit matrix is converted to float32 inside the matmul kernel.
WIDENING_TOKENS = 32
# If a matmul has a shorter side than this, converting to int8 takes longer than it saves.
MIN_INT8_SIDE = 384
# In a narrower layer than this, int8 saves too little time to be worth its noise.
MIN_INT8_LAYER_SIDE = 768

Matmul = Callable[..., Tensor]  # takes the arguments of `linear`


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device has it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = False  # Apple's GPUs multiply both types at the same speed.
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


@contextmanager
def true_float32() -> Iterator[None]:
    """Forbid TF32, which a program that imports us may have allowed for NVIDIA's matmuls."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def int8_instructions(device: torch.device) -> Literal["vnni", "avx2"] | None:
    """Name the instructions for int8 matmuls, or return None if float matmuls are as fast."""
    features = torch.cpu.get_capabilities()
    if device.type != "cpu" or features.get("amx_bf16") or not torch.backends.mkldnn.is_available():
        return None
    if has_vnni():
        return "vnni"
    return "avx2" if features.get("avx2") else None


def suits_int8(device: torch.device, *sides: int) -> bool:
    """Return whether a matmul with these sides is faster in int8."""
    return min(sides) >= MIN_INT8_SIDE and bool(int8_instructions(device))


def layer_matmul(int8: bool, first_seed: int = 0) -> Matmul:
    """Return the matmul for a model's own layers.

    With `int8`, large ones run in int8 where that is faster. They are then about 1% off, with
    other errors at each call.
    """
    seeds = count(first_seed)

    def int8_where_faster(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if min(weight.shape) < MIN_INT8_LAYER_SIDE or not suits_int8(x.device, x[..., 0].numel()):
            return linear(x, weight, bias)
        from quantizers.kernels.cpu.int8_matmul import Int8Linear

        product: Tensor = Int8Linear.apply(x.flatten(0, -2), weight, next(seeds))
        product = product.view(*x.shape[:-1], -1)
        return product if bias is None else product.add_(bias)

    return int8_where_faster if int8 else linear


def chunks(rows: int, width: int, elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    """Cut `rows` into slices of about `elements` values, so that temporaries stay small."""
    step = max(1, elements // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def row_chunks(matrix: Tensor, cpu_elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    """Cut a matrix's rows into `chunks` of the size that suits its device."""
    elements = cpu_elements if matrix.is_cpu else GPU_CHUNK_ELEMENTS
    return chunks(matrix.shape[-2], matrix.shape[-1], elements)


def panels(square: Tensor, cpu_width: int) -> Iterator[slice]:
    """Cut a square matrix's columns into panels of the width that suits its device."""
    return chunks(square.shape[-1], 1, cpu_width if square.is_cpu else GPU_PANEL)


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return a float32 tensor that no caller may change. Each copy to a GPU would wait for it."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def avoids_mkl(tokens: int) -> bool:
    """Return whether a float32 matmul should go to oneDNN instead of torch's default, MKL.

    MKL is the fastest on Intel. On AMD, oneDNN is twice as fast with AVX-512, and with only AVX2
    it is faster for thin matmuls.
    """
    features = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or "intel" in str(features.get("cpu_name")).lower():
        return False
    return bool(features.get("avx512_f")) or tokens < THIN_TOKENS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x · weightᵀ + bias, in the dtype of x."""
    if weight.ndim == 3:
        return x @ weight.to(x.dtype).mT  # experts have no bias
    if weight.dtype != x.dtype:
        product = _mixed_dtypes(x, weight)
        return product if bias is None else product.add_(bias)
    large = x.dtype == torch.float32 and x.numel() >= 1 << 14
    if large and x.is_cpu and avoids_mkl(x[..., 0].numel()) and not torch.is_grad_enabled():
        return torch.nn.functional.linear(x.to_mkldnn(), weight.contiguous(), bias).to_dense()
    return torch.nn.functional.linear(x, weight, bias)


def _mixed_dtypes(x: Tensor, weight: Tensor) -> Tensor:
    """Return x · weightᵀ for two dtypes, without converting the whole of `weight` at once."""
    few_tokens = x.dtype == torch.float32 and 0 < x[..., 0].numel() <= WIDENING_TOKENS
    has_kernel = x.is_cpu and converts_float16() and not x.requires_grad
    if few_tokens and has_kernel and weight.dtype in (torch.bfloat16, torch.float16):
        # Importing numba at the top would delay every error message about bad input.
        from quantizers.kernels.cpu.mixed_matmul import mixed_linear

        return mixed_linear(x, weight)
    # Each chunk is converted, and then used while it is still in the CPU's cache.
    return torch.cat([linear(x, weight[rows].to(x.dtype)) for rows in row_chunks(weight)], -1)

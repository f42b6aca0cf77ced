"""Matrix products, in the fastest precision that the device has."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from statistics import median
from typing import Literal

import torch
from torch import Tensor

from quantizers.kernels.cpu.instructions import has_vnni, widens_halves

CHUNK_ELEMENTS = 1 << 22
THIN_TOKENS = 512
WIDENING_TOKENS = 32
# With a shorter side than this, making bytes takes longer than they save.
SHORTEST_BYTE_SIDE = 384
# A narrower layer saves too little to be worth its noise.
NARROWEST_ROUGH = 768
TIMING_SECONDS = 0.3

Matmul = Callable[..., Tensor]  # takes the arguments of `linear`


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the device multiplies it natively; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = False  # its cores take as long over either
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def byte_instructions(device: torch.device) -> Literal["vnni", "avx2"] | None:
    """For products of integers, unless floats are as fast."""
    features = torch.cpu.get_capabilities()
    if device.type != "cpu" or features.get("amx_bf16") or not torch.backends.mkldnn.is_available():
        return None
    if has_vnni():
        return "vnni"
    return "avx2" if features.get("avx2") else None


def suits_bytes(device: torch.device, *sides: int) -> bool:
    return min(sides) >= SHORTEST_BYTE_SIDE and bool(byte_instructions(device))


def layer_matmul(int8: bool) -> Matmul:
    """Return the matmul for a model's own layers.

    With `int8`, large ones run in int8 where that is faster. They are then about 1% off, with
    other errors at each call.
    """
    seeds = count()

    def int8_where_faster(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if min(weight.shape) < NARROWEST_ROUGH or not suits_bytes(x.device, x[..., 0].numel()):
            return linear(x, weight, bias)
        from quantizers.kernels.cpu.int8_matmul import RoughLinear

        product: Tensor = RoughLinear.apply(x.flatten(0, -2), weight, next(seeds))
        product = product.view(*x.shape[:-1], -1)
        return product if bias is None else product.add_(bias)

    return int8_where_faster if int8 else linear


def chunks(rows: int, width: int, elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    """Cut `rows` into runs of about `elements` values, so that temporaries stay small."""
    step = max(1, elements // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def is_intel() -> bool:
    return "intel" in str(torch.cpu.get_capabilities().get("cpu_name")).lower()


def avoids_mkl(tokens: int) -> bool:
    """torch sends float32 products to MKL, which is the fastest on Intel.

    On AMD, oneDNN is twice as fast with AVX-512. With only AVX2 it wins just the thin products.
    """
    features = torch.cpu.get_capabilities()
    both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not both or is_intel():
        return False
    return bool(features.get("avx512_f")) or tokens < THIN_TOKENS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · weightᵀ + bias, in the type of x."""
    if weight.dtype != x.dtype:
        product = _mixed_product(x, weight)
        return product if bias is None else product.add_(bias)
    large = x.dtype == torch.float32 and x.numel() >= 1 << 14
    if large and x.is_cpu and avoids_mkl(x[..., 0].numel()) and not torch.is_grad_enabled():
        return torch.nn.functional.linear(x.to_mkldnn(), weight.contiguous(), bias).to_dense()
    return torch.nn.functional.linear(x, weight, bias)


@cache
def operations_a_second(dtype: torch.dtype) -> float:
    """Of `linear` on this CPU. A long build keeps up the usual speed, not the best."""
    x, seconds = torch.ones(1024, 1024, dtype=dtype), list[float]()
    while len(seconds) < 3 or sum(seconds) < TIMING_SECONDS:
        started = time.perf_counter()
        with torch.no_grad():
            linear(x, x)
        seconds.append(time.perf_counter() - started)
    return 2 * len(x) ** 3 / median(seconds)


def _mixed_product(x: Tensor, weight: Tensor) -> Tensor:
    few = x.dtype == torch.float32 and 0 < x[..., 0].numel() <= WIDENING_TOKENS
    compiled = x.is_cpu and widens_halves() and not x.requires_grad
    if few and compiled and weight.dtype in (torch.bfloat16, torch.float16):
        # Imported on first use, since numba would delay every refusal.
        from quantizers.kernels.cpu.widening import widening_product

        return widening_product(x, weight)
    # A slab is converted and used while it is still in the processor's cache.
    return torch.cat(
        [linear(x, weight[rows].to(x.dtype)) for rows in chunks(*weight.shape)], dim=-1
    )

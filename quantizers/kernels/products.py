"""Matrix products, in the fastest precision that the device has."""

import time
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

SLAB_ELEMENTS = 1 << 22
GRAM_PANEL = 512
HEAVY_TOKEN = 4.0
THIN_TOKENS = 512
WIDENING_TOKENS = 32


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the device multiplies it natively; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def slabs(rows: int, width: int, elements: int = SLAB_ELEMENTS) -> Iterator[slice]:
    """Cut `rows` into runs of about `elements` values, so that temporaries stay small."""
    step = max(1, elements // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _avoids_mkl(tokens: int) -> bool:
    """torch sends float32 products to MKL, which is the fastest on Intel.

    On AMD, oneDNN is twice as fast with AVX-512. With only AVX2 it wins just the thin products.
    """
    features = torch.cpu.get_capabilities()
    both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not both or "intel" in str(features.get("cpu_name")).lower():
        return False
    return bool(features.get("avx512_f")) or tokens < THIN_TOKENS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · weightᵀ + bias, in the type of x."""
    if weight.dtype != x.dtype:
        product = _mixed_product(x, weight)
        return product if bias is None else product.add_(bias)
    large = x.dtype == torch.float32 and x.numel() >= 1 << 14
    if large and x.is_cpu and _avoids_mkl(x[..., 0].numel()) and not torch.is_grad_enabled():
        return torch.nn.functional.linear(x.to_mkldnn(), weight.contiguous(), bias).to_dense()
    return torch.nn.functional.linear(x, weight, bias)


@cache
def operations_a_second(dtype: torch.dtype) -> float:
    """Of `linear` on this CPU, measured in a fraction of a second."""
    x, seconds = torch.ones(1024, 1024, dtype=dtype), []
    for _ in range(5):
        started = time.perf_counter()
        with torch.no_grad():
            linear(x, x)
        seconds.append(time.perf_counter() - started)
    return 2 * len(x) ** 3 / min(seconds)


def _mixed_product(x: Tensor, weight: Tensor) -> Tensor:
    few = x.dtype == torch.float32 and 0 < x[..., 0].numel() <= WIDENING_TOKENS
    compiled = x.is_cpu and torch.cpu.get_capabilities().get("avx2") and not x.requires_grad
    if few and compiled and weight.dtype in (torch.bfloat16, torch.float16):
        # Imported on first use, since numba would delay every refusal.
        from quantizers.kernels.cpu.widening import widening_product

        return widening_product(x, weight)
    # A slab is converted and used while it is still in the processor's cache.
    return torch.cat([linear(x, weight[rows].to(x.dtype)) for rows in slabs(*weight.shape)], dim=-1)


def add_cross(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add aᵀb, a sum over tokens, to a float32 `total`."""
    if a.dtype == torch.float32 and not (a.is_cpu and _avoids_mkl(len(a))):
        total.addmm_(a.T, b)
    else:
        total += linear(a.T, b.T)


def add_gram(total: Tensor, tokens: Tensor) -> None:
    """Add tokensᵀ·tokens to the lower triangle of `total`; `mirrored` completes the sum."""
    if tokens.dtype != torch.float32:
        # A few tokens are hundreds of times longer than the rest. Their share, rounded to
        # bfloat16, would bury all the others.
        lengths = torch.linalg.vector_norm(tokens, dim=1).float()
        heavy = lengths > HEAVY_TOKEN * lengths.median()
        if heavy.any():
            exact = tokens[heavy].float()
            total.addmm_(exact.T, exact)
            tokens = tokens[~heavy]
    for panel in slabs(len(total), 1, GRAM_PANEL):
        add_cross(total[panel, : panel.stop], tokens[:, panel], tokens[:, : panel.stop])


def gram(tokens: Tensor) -> Tensor:
    """tokensᵀ·tokens, in float32."""
    total = tokens.new_zeros(tokens.shape[1], tokens.shape[1], dtype=torch.float32)
    if len(tokens):
        add_gram(total, tokens)
    return mirrored(total)


def mirrored(lower: Tensor) -> Tensor:
    """Make a matrix symmetric, in place, from its lower triangle."""
    for panel in slabs(len(lower), 1, GRAM_PANEL):
        lower[panel, panel] = lower[panel, panel].tril() + lower[panel, panel].tril(-1).T
        lower[: panel.start, panel] = lower[panel, : panel.start].T
    return lower

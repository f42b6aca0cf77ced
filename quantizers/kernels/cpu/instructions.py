"""What the CPU can do. Unlike its neighbours, this does not import numba."""

import torch


def has_vnni() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))


def widens_halves() -> bool:
    """Whether one instruction turns float16 into float32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx2", "neon")))

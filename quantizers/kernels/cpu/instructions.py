"""This module detects CPU features. Unlike its neighbours, it does not import numba."""

import torch


def has_vnni() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))


def converts_float16() -> bool:
    """Return whether the CPU converts float16 to float32 in one instruction."""
    return any(map(torch.cpu.get_capabilities().get, ("avx2", "neon")))

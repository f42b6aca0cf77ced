"""The inner loops of rounding, on any device. Those in `cpu/` document the arguments."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizers.kernels.codebook import Codebook
from quantizers.kernels.gpu import batched, vectors

Levels = tuple[int, ...]
WIDEST_FUSED = 256  # a wider group does not fit in the registers


def nearest(levels: Levels, *inputs: Tensor) -> tuple[Tensor, ...]:
    if not inputs[0].is_cpu:
        tables = _tables_on(inputs[0].device, levels)
        return tuple(_card_loops(inputs[0]).quantize_nearest(*tables, *inputs))
    from quantizers.kernels.cpu.rounding import quantize_nearest

    uniform = levels[-1] - levels[0] == len(levels) - 1
    return _compiled(quantize_nearest, inputs, *_tables(levels), uniform)


def with_feedback(levels: Levels, *inputs: Tensor) -> tuple[Tensor, ...]:
    if not inputs[0].is_cpu:
        tables = _tables_on(inputs[0].device, levels)
        return tuple(_card_loops(inputs[0]).quantize_gptq(*tables, *inputs))
    from quantizers.kernels.cpu.rounding import quantize_gptq

    return _compiled(quantize_gptq, inputs, np.array(levels, np.float32), _tables(levels)[1])


def on_codebook(book: Codebook, *inputs: Tensor) -> tuple[Tensor, ...]:
    if not inputs[0].is_cpu:
        return vectors.quantize_vectors(book, *inputs)
    from quantizers.kernels.cpu.vectors import quantize_vectors

    rules = book.shifts, book.signs is not None, book.signs == "even"
    return _compiled(quantize_vectors, inputs, book.tree, *rules, *_tables(book.levels))


def _card_loops(groups: Tensor) -> ModuleType:
    if groups.device.type != "cuda" or groups.shape[-1] > WIDEST_FUSED or not can_fuse():
        return batched
    from quantizers.kernels.gpu import fused

    return fused


@cache
def can_fuse() -> bool:
    """torch brings Triton on Linux only. It needs Ampere, and builds its launchers from C."""
    headers = os.path.exists(sysconfig.get_path("include") + "/Python.h")
    compiler = shutil.which("gcc") or shutil.which("clang")
    return bool(
        find_spec("triton") and headers and compiler
    ) and torch.cuda.get_device_capability() >= (8, 0)


def _compiled(
    kernel: Callable[..., Any], inputs: tuple[Tensor, ...], *tables: object
) -> tuple[Tensor, ...]:
    arrays = (tensor.contiguous().numpy() for tensor in inputs)
    return tuple(map(torch.from_numpy, kernel(*arrays, *tables)))


@cache
def _tables(levels: Levels) -> tuple[np.ndarray, np.ndarray]:
    """The nearest level, and its code, for each half-step from the lowest level to the highest."""
    values = np.array(levels, np.float32)
    middles = np.arange(2 * values[0], 2 * values[-1] + 1) / 2 + 0.25
    codes = np.abs(middles[:, None] - values).argmin(axis=1)
    return values[codes], codes.astype(np.uint8)


@cache
def _tables_on(device: torch.device, levels: Levels) -> tuple[Tensor, Tensor, tuple[int, int]]:
    values, codes = (torch.from_numpy(table).to(device) for table in _tables(levels))
    return values, codes, (levels[0], levels[-1])

"""This module runs the inner loops of quantization on the device that holds their inputs.

Each loop quantizes groups under several candidate scales, and keeps each group's best. The CPU
kernel of the same name documents the inputs and the results.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizers.kernels.codebook import Codebook
from quantizers.kernels.gpu import codebook_search, scalar_search

Levels = tuple[int, ...]

_triton_failed = False


def search_nearest(levels: Levels, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Round to nearest. The inputs are groups, importance, steps and bases."""
    groups = inputs[0]
    if uses_triton(groups.device):
        from quantizers.kernels.gpu import triton_search

        return triton_search.search_nearest(gpu_tables(groups.device, levels), *inputs)
    if not groups.is_cpu:
        return scalar_search.search_nearest(gpu_tables(groups.device, levels), *inputs)
    from quantizers.kernels.cpu.scalar_search import search_nearest

    uniform = levels[-1] - levels[0] == len(levels) - 1
    return _run_on_cpu(search_nearest, inputs, *lookup_tables(levels), uniform)


def shortlist_nearest(levels: Levels, count: int, *inputs: Tensor) -> Tensor:
    """Return each row's best candidates, given a group, importance, steps and bases on the CPU."""
    from quantizers.kernels.cpu.scalar_search import shortlist_nearest

    return _run_on_cpu(shortlist_nearest, inputs, np.array(levels, np.float32), count)[0]


def search_gptq(levels: Levels, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Run GPTQ through one group, given weights, carried, feedback, loss weights, steps, bases."""
    if not inputs[0].is_cpu:
        return scalar_search.search_gptq(gpu_tables(inputs[0].device, levels), *inputs)
    from quantizers.kernels.cpu.scalar_search import search_gptq

    return _run_on_cpu(search_gptq, inputs, np.array(levels, np.float32), lookup_tables(levels)[1])


def search_codebook(book: Codebook, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Quantize to a codebook. The inputs are groups, feedback, metrics and steps."""
    if not inputs[0].is_cpu:
        return codebook_search.search_codebook(book, *inputs)
    from quantizers.kernels.cpu.codebook_search import search_codebook

    rules = book.shifts, book.signs is not None, book.signs == "even"
    return _run_on_cpu(search_codebook, inputs, book.tree, *rules, *lookup_tables(book.levels))


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" and not _triton_failed and has_triton()


def disable_triton() -> None:
    """Use torch operations in place of the Triton kernels, for the rest of this process."""
    global _triton_failed
    _triton_failed = True


@cache
def has_triton() -> bool:
    """Return whether Triton can run.

    torch installs it on Linux only. It needs Ampere or later, and compiles its launchers from C.
    """
    headers = os.path.exists(sysconfig.get_path("include") + "/Python.h")
    compiler = shutil.which("gcc") or shutil.which("clang")
    installed = bool(find_spec("triton") and headers and compiler)
    return installed and torch.cuda.get_device_capability() >= (8, 0)


def _run_on_cpu(
    kernel: Callable[..., Any], inputs: tuple[Tensor, ...], *constants: object
) -> tuple[Tensor, ...]:
    arrays = (tensor.contiguous().numpy() for tensor in inputs)
    return tuple(map(torch.from_numpy, kernel(*arrays, *constants)))


@cache
def lookup_tables(levels: Levels) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest level, and its code, for each half step from the lowest level upwards.

    Levels are integers, so the nearest level is the same throughout a half step.
    """
    values = np.array(levels, np.float32)
    middles = np.arange(2 * values[0], 2 * values[-1] + 1) / 2 + 0.25
    codes = np.abs(middles[:, None] - values).argmin(axis=1)
    return values[codes], codes.astype(np.uint8)


@cache
def gpu_tables(device: torch.device, levels: Levels) -> scalar_search.LookupTables:
    values, codes = (torch.from_numpy(table).to(device) for table in lookup_tables(levels))
    return values, codes, (levels[0], levels[-1])

"""These are the numba decorators and array types that all CPU kernels use."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

# torch's threads are OpenMP's. A second pool would spin against them on the same cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
# numba would start a thread for each logical CPU, and doing so changes torch's number too.
_THREADS = torch.get_num_threads()
numba.set_num_threads(min(_THREADS, numba.config.NUMBA_NUM_THREADS))
torch.set_num_threads(_THREADS)

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]
Indices = NDArray[np.int64]

# Full fastmath assumes that there is no NaN, so one in the weights could index outside a table.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz", "arcp"}, "error_model": "numpy"}
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()

inline = numba.njit(inline="always", **_OPTIONS)
# A subroutine allocates nothing, so its slices need no reference counting.
subroutine = numba.njit(_nrt=False, **_OPTIONS)


def kernel(function: Callable[..., Any], **overrides: Any) -> Any:
    """Compile a multithreaded kernel on its first call, and cache the machine code on disk.

    numba discards cached code only when the function's own file changes, although that code also
    holds functions and constants from other files. It names the cache's files after the function,
    so a hash of the whole `kernels` package in the name makes any change there compile afresh.
    """
    function.__qualname__ += f"_{_SOURCE_HASH[:16]}"
    options = _OPTIONS | {"parallel": True} | overrides
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither the installation nor the user's cache folder is writable.
        return numba.njit(function, **options)


# This keeps float operations in the order written. With fastmath, LLVM can order a product of three
# factors one way in freshly compiled code and another in the cached copy, so that a first build
# would write other bytes than a second.
strict_kernel = partial(kernel, fastmath=False)

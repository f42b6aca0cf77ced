"""Compile the Triton kernels for an H100, with the arguments that quantizing gives them.

Run it as a module, with names of GGUF types. Triton must not be in its interpreter's mode.
"""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from converters.gguf.blocks import QTYPES
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.qtype import integer_qtype

H100 = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
)


def compiled_kernels(qtype):
    """Return the kernels that GPTQ would launch for a type."""
    kernels = {}

    def compile_only(kernel, grid):
        def launch(*args, **options):
            kernels[kernel.__name__] = kernel.warmup(*args, grid=grid, **options)

        return launch

    triton.runtime.driver.set_active(H100)
    with (
        patch.object(triton.JITFunction, "__getitem__", compile_only),
        patch("quantizers.qtypes.error_feedback.uses_triton", lambda _: True),
        patch("quantizers.kernels.search.uses_triton", lambda _: True),
        # No kernel runs, so no candidate is chosen.
        patch("quantizers.qtypes.candidates.Candidates.select", lambda *_: torch.ones(2, 1, 1)),
    ):
        quantize_gptq(torch.ones(1, 512), qtype, factorize(torch.eye(512), qtype, 0.5))
    return kernels


if __name__ == "__main__":
    qtypes = QTYPES | {"int4-row": integer_qtype(4, None, symmetric=False)}
    for name in sys.argv[1:]:
        print(*(k for k, each in compiled_kernels(qtypes[name]).items() if each.asm["cubin"]))

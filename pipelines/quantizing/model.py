"""This module describes the unquantized model, without regard to the files that it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from pipelines.store.scratch import scratch_tensor
from quantizers.kernels.matmul import int8_instructions
from quantizers.kernels.search import uses_triton
from quantizers.model.decoder import Decoder
from quantizers.model.forward import Weights

# A further stream goes to the GPU only if this many fit, which leaves room for the shared buffers.
SPARE_ROOM = 6


@dataclass(frozen=True)
class FloatModel:
    decoder: Decoder
    weight: Weights  # reads one tensor at a time
    weights_hash: str  # of the values that `weight` returns, after any decoding and merging
    device: torch.device
    dtype: torch.dtype  # for matmuls
    cache: Path
    fits_on_gpu: Callable[[int], bool]  # whether so many more bytes can stay on the device
    on_lattice: frozenset[str] = frozenset()  # the matrices that QAT has left on Q4_0's lattice

    @property
    def cache_key(self) -> object:
        """Return all that a result depends on, of the model and of the hardware."""
        arithmetic = (self.device, self.dtype, int8_instructions(self.device))
        return self.decoder, self.weights_hash, arithmetic, uses_triton(self.device)

    def on_device(self, name: str) -> Tensor:
        return self.weight(name).to(self.device)

    def allocate(
        self, folder: Path, shape: Sequence[int], dtype: torch.dtype, mapped: bool = False
    ) -> Tensor:
        """Allocate a buffer on the GPU if it fits there, and else in memory or in `folder`.

        A `mapped` buffer is one of many. It takes no memory, and only spare room on the GPU.
        """
        if self.fits_on_gpu(prod(shape) * dtype.itemsize * (SPARE_ROOM if mapped else 1)):
            return torch.empty(shape, dtype=dtype, device=self.device)
        return scratch_tensor(folder, shape, dtype, mapped)

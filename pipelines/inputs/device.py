"""Choose the device for calibration and quantization, and tell what fits in a GPU's memory."""

from math import prod

import psutil
import torch

from converters.errors import InputError
from pipelines.progress import say
from quantizers.kernels.search import disable_triton, uses_triton
from quantizers.model.decoder import Decoder, block_shapes
from quantizers.qtypes.device_check import device_fault

DEVICES = ("auto", "cpu", "cuda", "mps")
MIN_CAPABILITY = (7, 5)  # the oldest GPUs that torch's usual builds have kernels for
# Working on a block takes this many bytes for each of its weights, this many copies of its largest
# Hessian, and this many bytes for a batch's temporaries or the sampler's KV cache.
BLOCK_BYTES, HESSIAN_COPIES, BATCH_BYTES = 8, 3, 3 << 30


def check_device(name: str) -> None:
    if name not in DEVICES:
        raise InputError(f"The device must be auto, cpu, cuda or mps, not {name!r:.60}.")
    if name == "cuda" and not torch.cuda.is_available():
        cause = (
            "torch finds no NVIDIA GPU. Check the driver and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} was built without CUDA. Install its CUDA build"
        )
        raise InputError(f"--device cuda: {cause}, or use --device cpu.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps needs Apple silicon and macOS 14. Here, use --device cpu.")


def select_device(name: str, decoder: Decoder) -> torch.device:
    """Resolve a device name. `auto` picks an NVIDIA GPU if a block's work fits in its memory."""
    if name != "auto":
        return torch.device(name)
    gpu = torch.device("cuda")
    nvidia = torch.cuda.is_available() and not torch.version.hip
    supported = nvidia and torch.cuda.get_device_capability() >= MIN_CAPABILITY
    return gpu if supported and fits_on_gpu(gpu, decoder, 0) else torch.device("cpu")


def working_device(name: str, decoder: Decoder) -> torch.device:
    """Select a device, and check that a GPU quantizes as the CPU does.

    If it does not, Triton is given up first. Then `auto` gives up the GPU. A GPU that was asked for
    by name is refused instead, since the CPU could take hours longer than the user expects.
    """
    device = select_device(name, decoder)
    fault = None if device.type == "cpu" else device_fault(device)
    if fault and uses_triton(device):
        say(f"Warning: Triton's kernels failed a check: {fault}. Going on without them.")
        disable_triton()
        fault = device_fault(device)
    if not fault:
        return device
    if name != "auto":
        raise InputError(f"--device {name}: the GPU failed a check: {fault}. Use --device cpu.")
    say(f"Warning: The GPU failed a check: {fault}. Going on with the CPU.")
    return torch.device("cpu")


def fits_on_gpu(device: torch.device, decoder: Decoder, size: int) -> bool:
    """Return whether the device is a GPU that can hold `size` more bytes and work on a block."""
    return device.type != "cpu" and size + working_bytes(decoder) <= _free_bytes(device)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached
    # Apple's GPU shares the machine's memory, and may use only a part of it.
    held = torch.mps.driver_allocated_memory()
    available = min(torch.mps.recommended_max_memory() - held, psutil.virtual_memory().available)
    return int(available) + held - torch.mps.current_allocated_memory()


def empty_cache(device: torch.device) -> None:
    """Free the GPU memory that torch has cached, since an engine may need it."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def working_bytes(decoder: Decoder) -> int:
    """Return the peak GPU memory for one block, or for the head in float32 if that is more."""
    shapes = [block_shapes(block).values() for block in set(decoder.blocks)]
    block = max(sum(map(prod, tensors)) for tensors in shapes)
    widest = max(shape[-1] for tensors in shapes for shape in tensors)
    quantizing = BLOCK_BYTES * block + HESSIAN_COPIES * 4 * widest**2
    return BATCH_BYTES + max(quantizing, 4 * decoder.vocab * decoder.hidden)

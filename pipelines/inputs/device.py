"""Where calibrated work runs, and what a card has room to keep."""

from math import prod

import psutil
import torch

from converters.errors import InputError
from quantizers.model.decoder import Decoder, block_shapes

DEVICES = ("auto", "cpu", "cuda", "mps")
OLDEST_CARD = (7, 5)  # that torch's usual builds have kernels for
# To work on a block: bytes for each of its weights, copies of its largest Hessian, and a batch's
# temporaries or the sampler's keys and values.
BLOCK_BYTES, HESSIAN_COPIES, BATCH_BYTES = 8, 3, 3 << 30


def check_device(name: str) -> None:
    if name not in DEVICES:
        raise InputError(f"The device must be auto, cpu, cuda or mps, not {name!r:.60}.")
    if name == "cuda" and not torch.cuda.is_available():
        cause = (
            "torch finds no NVIDIA card. Check the driver and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} was built without CUDA. Install its CUDA build"
        )
        raise InputError(f"--device cuda: {cause}, or use --device cpu.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps takes Apple silicon and macOS 14. Here, use --device cpu.")


def chosen_device(name: str, decoder: Decoder) -> torch.device:
    """`auto` takes an NVIDIA card that has room to work on a block."""
    if name != "auto":
        return torch.device(name)
    card, nvidia = torch.device("cuda"), torch.cuda.is_available() and not torch.version.hip
    able = nvidia and torch.cuda.get_device_capability() >= OLDEST_CARD
    return card if able and fits_on_gpu(card, decoder, 0) else torch.device("cpu")


def fits_on_gpu(device: torch.device, decoder: Decoder, size: int) -> bool:
    """Whether it is a card that can keep `size` bytes more, and still work on a block."""
    return device.type != "cpu" and size + working_bytes(decoder) <= _free_bytes(device)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + idle
    # Apple's GPU shares the machine's memory, and may use only a part of it.
    held = torch.mps.driver_allocated_memory()
    more = min(torch.mps.recommended_max_memory() - held, psutil.virtual_memory().available)
    return int(more) + held - torch.mps.current_allocated_memory()


def release(device: torch.device) -> None:
    """Hand back the memory that torch keeps for later, since an engine may want it."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def working_bytes(decoder: Decoder) -> int:
    shapes = [block_shapes(block).values() for block in set(decoder.blocks)]
    block = max(sum(map(prod, each)) for each in shapes)
    widest = max(shape[-1] for each in shapes for shape in each)
    rounding = BLOCK_BYTES * block + HESSIAN_COPIES * 4 * widest**2
    return BATCH_BYTES + max(rounding, 4 * decoder.vocab * decoder.hidden)

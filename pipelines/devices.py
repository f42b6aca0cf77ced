"""Where statistics, sampling and rounding run."""

import torch

from converters.errors import InputError


def checked_device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise InputError(f"The device must be cpu or cuda, not {name!r:.60}.")
    if name == "cuda" and not torch.cuda.is_available():
        cause = (
            "torch finds no NVIDIA card. Check the driver and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} was built without CUDA. Install its CUDA build"
        )
        raise InputError(f"--device cuda: {cause}, or use --device cpu.")
    return torch.device(name)

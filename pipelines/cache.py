"""Results of long steps, stored under a hash of their inputs and of the code that made them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from functools import cache
from os import PathLike
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from converters.checkpoint.shards import map_shard
from converters.errors import InputError
from pipelines.child import ROOT

# The code whose changes can change a stored result.
COMPUTING_CODE = (
    *("quantizers/*.py", "converters/families/*.py", "converters/checkpoint/*.py"),
    *("pipelines/calibration.py", "pipelines/mixing.py", "pipelines/rounding.py"),
    "pipelines/validation/reference.py",
)


def writable_folder(path: str | PathLike[str], flag: str) -> Path:
    folder = Path(os.path.expanduser(path))
    nearest = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written. Choose another {flag}.")
    return folder


def cache_folder(chosen: str | PathLike[str] | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quantkiln"
    return writable_folder(chosen or default, "--cache")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*inputs: object) -> str:
    """Of JSON values, tensors, and dataclasses, whose `repr` holds all their fields."""

    def plain(value: object) -> object:
        return value.tolist() if isinstance(value, Tensor) else repr(value)

    return hashlib.sha256(json.dumps(inputs, default=plain, sort_keys=True).encode()).hexdigest()


@cache
def _code_version() -> str:
    files = sorted(path for pattern in COMPUTING_CODE for path in ROOT.glob(pattern))
    return digest(torch.__version__, [file_hash(path) for path in files])


def cached_folder(root: Path, kind: str, inputs: object, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` writes for these inputs. It exists only once it is whole."""
    entry = root / kind / digest(inputs, _code_version())[:32]
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if not entry.is_dir():
            partial = entry.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(entry)
    return entry


def cached_tensors(
    root: Path, kind: str, inputs: object, compute: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    name = "tensors.safetensors"
    folder = cached_folder(root, kind, inputs, lambda into: save_tensors(into / name, compute()))
    return map_shard(folder / name)


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(
            {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}, path
        )
    except SafetensorError as error:
        raise OSError(f"{path} cannot be written ({error}). Free space, or move --cache.") from None

"""Weight files, mapped into memory: a tensor is read from disk when its values are used."""

import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from converters.checkpoint.config import read_json
from converters.errors import InputError
from quantizers.decoder import Decoder

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def weights_entry(files: Collection[str], origin: object) -> str:
    """The file among `files` that holds the weights, or lists the shards that do."""
    for name in WEIGHT_FILES:
        if name in files:
            return name
    raise InputError(f"{origin} has no weights. It needs one of: {', '.join(WEIGHT_FILES)}.")


def shard_names(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    shards = read_json(entry).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{entry} has no weight_map. Download it again.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise InputError(f"{entry} names {name!r}. Shards must lie beside their index.")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    entry = folder / weights_entry({path.name for path in folder.iterdir()}, folder)
    return [folder / name for name in shard_names(entry)]


def map_shard(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download the whole checkpoint.")
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as shard:
                return {name: shard.get_tensor(name) for name in shard.keys()}  # noqa: SIM118
        if not zipfile.is_zipfile(path):
            raise ValueError("not a whole PyTorch archive")
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        tensors = None
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as weights ({error}). It may be cut short, or a Git LFS "
            "pointer: download it again, or run `git lfs pull`."
        ) from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise InputError(
            f"{path} holds more than tensors, and loading it could run code. "
            "Save the model as safetensors."
        )
    return {name: tensor.detach() for name, tensor in tensors.items()}


def decoder_tensors(
    stored: Mapping[str, Tensor],
    names: Mapping[str, tuple[str, ...]],
    decoder: Decoder,
    origin: Path,
) -> dict[str, Tensor]:
    """Views of the stored tensors under the decoder's names. Every stored tensor must be used."""
    shapes = decoder.shapes()
    expected = {
        pattern.format(index): [f"{index}.{part}" if "{}" in pattern else part for part in parts]
        for pattern, parts in names.items()
        for index in range(decoder.blocks if "{}" in pattern else 1)
    }
    views: dict[str, Tensor] = {}
    for name, parts in expected.items():
        if parts[0] not in shapes:
            continue
        if name not in stored:
            raise InputError(f"{origin} lacks the tensor {name}. Download the whole checkpoint.")
        tensor, rows = stored[name], [shapes[part][0] for part in parts]
        shape = (sum(rows), *shapes[parts[0]][1:])
        if tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{origin}: {name} is {tensor.dtype}. Start from the float checkpoint."
            )
        if tensor.shape != shape:
            raise InputError(
                f"{origin}: {name} has shape {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that was saved with these weights."
            )
        views.update(zip(parts, tensor.split(rows), strict=True))
    if surplus := [name for name in stored if name not in expected and "inv_freq" not in name]:
        raise InputError(
            f"{origin} has {len(surplus)} tensor(s) that config.json has no place for, such as "
            f"{surplus[0]}. Use the config.json that was saved with these weights."
        )
    return views

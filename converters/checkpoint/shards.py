"""Find and memory-map weight files, so that a tensor is read from disk only when it is used."""

import json
import mmap
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from converters.errors import InputError, collect_errors
from converters.files import check_not_lfs_pointer, check_size, read_json

# These are in order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD = re.compile(
    r"((?:model|model\.safetensors|pytorch_model)-)\d{5}(-of-(\d{5})\.(?:safetensors|bin))"
)
VISION_MODULES = re.compile(
    r"(^|\.)(vision_tower|vision_model|visual|multi_modal_projector|connector"
    r"|embed_vision|vision_embedder)\."
)
DRAFT_MODULES = re.compile(r"(^|\.)mtp\.")
# This also matches an audio encoder and a draft head.
OTHER_MODELS = re.compile(rf"{VISION_MODULES.pattern}|(^|\.)(mtp|audio_tower|embed_audio)\.")
STORED_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16}
STORED_TYPES |= {
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
STORED_TYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_RESAVE = "The files are not all from one save: download or save the model again"


@dataclass(frozen=True)
class Folder:
    """This is the folder of a model or adapter. Its weight files may still be on the Hub."""

    path: Path
    # Each weight file that is still on the Hub maps to its meta tensors, or to None if it is
    # pickled.
    headers: Mapping[str, dict[str, Tensor] | None] = field(default_factory=dict)

    def names(self) -> set[str]:
        return {path.name for path in self.path.iterdir()}.union(self.headers)

    def entry(self, choices: tuple[str, ...] = WEIGHT_FILES) -> Path:
        return self.path / weights_entry(self.names(), self.path, choices)

    def shard(self, name: str) -> dict[str, Tensor] | None:
        return self.headers[name] if name in self.headers else mmap_shard(self.path / name)


def holds_model(files: Collection[str]) -> bool:
    """Return whether the files include a whole model, and not just an adapter.

    Weights alone do not show that: TRL saves a value head as pytorch_model.bin beside an adapter.
    """
    return "config.json" in files and any(f in WEIGHT_FILES or _SHARD.fullmatch(f) for f in files)


def weights_entry(
    files: Collection[str], origin: object, choices: tuple[str, ...] = WEIGHT_FILES
) -> str:
    """Return the name of the weight file, of the shards' index, or else of the first shard."""
    for name in choices:
        if name in files:
            return name
    if choices == WEIGHT_FILES and (shards := sorted(filter(_SHARD.fullmatch, files))):
        return _first_shard([s for s in shards if s.endswith(".safetensors")] or shards, origin)
    if "zero_to_fp32.py" in files:
        raise InputError(
            f"{origin} holds only DeepSpeed's partitioned state. Gather the weights with its "
            "zero_to_fp32.py, into this folder."
        )
    raise InputError(f"{origin} has no weights. It needs one of: {', '.join(choices)}.")


def _first_shard(shards: list[str], origin: object) -> str:
    expected = _sibling_shards(shards[0])
    if others := sorted(set(shards) - set(expected)):
        raise InputError(
            f"{origin} has no index, and shards of several saves, such as {shards[0]} and "
            f"{others[-1]}. Remove the old ones."
        )
    if missing := sorted(set(expected) - set(shards)):
        raise InputError(f"{origin} lacks the shard {missing[0]}. Download the whole checkpoint.")
    return shards[0]


def _sibling_shards(name: str) -> list[str]:
    """Return the names of all the shards that were saved with this file."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    return [f"{match[1]}{number:05}{match[2]}" for number in range(1, int(match[3]) + 1)]


def shard_names(entry: Path, modules: re.Pattern[str] | None = None) -> list[str]:
    """Return the shards that hold any of these modules, or by default of the language model."""
    if entry.suffix != ".json":
        return _sibling_shards(entry.name)
    shards = _read_weight_map(entry)
    wanted = filter(modules.search, shards) if modules else filterfalse(OTHER_MODELS.search, shards)
    return sorted({shards[name] for name in wanted})


def _read_weight_map(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{path} has no weight_map. Download it again.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name or name in ("", ".."):
            raise InputError(f"{path} names {name!r:.80}. Shards must lie beside their index.")
    return shards


def stored_tensors(
    folder: Folder, modules: re.Pattern[str] | None = None
) -> dict[str, Tensor] | None:
    """Return the tensors of `shard_names` by name, or None if pickled ones are still on the Hub."""
    entry = folder.entry()
    shards = {}
    with collect_errors() as defer_error:
        for name in shard_names(entry, modules):
            with defer_error():
                shards[name] = folder.shard(name)
    index = _read_weight_map(entry) if entry.suffix == ".json" else None
    stored: dict[str, Tensor] = {}
    for name, tensors in shards.items():
        if tensors is None:
            return None
        listed = {key for key, shard in index.items() if shard == name} if index else set(tensors)
        if missing := sorted(listed - tensors.keys()):
            raise InputError(f"{entry} lists {missing[0]} in {name}, which lacks it. {_RESAVE}.")
        if unlisted := sorted(tensors.keys() - listed):
            raise InputError(f"{entry} omits {unlisted[0]} of {name}. {_RESAVE}.")
        if repeated := sorted(stored.keys() & tensors.keys()):
            raise InputError(f"{folder.path} has {repeated[0]:.200} in two shards. {_RESAVE}.")
        stored |= tensors
    return stored


def mmap_shard(path: Path, fix: str = "Save the model as safetensors") -> dict[str, Tensor]:
    """Memory-map a weight file. `fix` is the advice for one that cannot be loaded as it is."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Download the whole checkpoint.")
    try:
        check_not_lfs_pointer(path)
        if path.suffix == ".safetensors":
            return _map_safetensors(path)
        return _map_pickle(path, fix)
    except PermissionError:
        raise InputError(f"{path} may not be read. Change its permissions.") from None
    except (SafetensorError, zipfile.BadZipFile, RuntimeError, ValueError, EOFError) as error:
        if "unable to mmap" in str(error):
            raise InputError(f"{path} is larger than this machine's memory. {fix}.") from None
        raise InputError(
            f"{path} is cut short, or is not a file of weights ({error!s:.200}). Download it again."
        ) from None


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length <= path.stat().st_size:
            check_size(f"The header of {path}", length)
        with safe_open(path, framework="np"):  # checks the header
            header = json.loads(file.read(length))
        # safetensors maps a file copy-on-write, for all of which Windows and Linux reserve memory.
        # A read-only map needs none.
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def tensor(dtype: str, shape: list[int], data_offsets: list[int], **_: object) -> Tensor:
        start, end = (8 + length + offset for offset in data_offsets)
        torch_dtype = STORED_TYPES.get(dtype, torch.uint8)
        if start == end:
            return torch.empty(shape, dtype=torch_dtype)
        values = torch.frombuffer(memoryview(data)[start:end], dtype=torch_dtype)
        return values[: prod(shape)].view(shape)

    with warnings.catch_warnings(action="ignore"):  # torch warns that the buffer is read-only
        return {name: tensor(**info) for name, info in header.items() if name != "__metadata__"}


def _map_pickle(path: Path, fix: str) -> dict[str, Tensor]:
    unsafe = InputError(f"{path} holds more than tensors, and loading it could run code. {fix}.")
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:
            raise InputError(
                f"{path} is a bare pickle, as PyTorch wrote before 1.6, and loading it could run "
                f"code. {fix}."
            )
    with zipfile.ZipFile(path) as archive:
        sizes = (part.file_size for part in archive.infolist() if part.filename.endswith(".pkl"))
        check_size(f"The header of {path}", sum(sizes))
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise unsafe from None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(t, Tensor) for name, t in tensors.items()
    ):
        raise unsafe
    return {name: tensor.detach() for name, tensor in tensors.items()}

"""Tensors in the cache. They come back mapped, and so take no memory of their own."""

from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from converters.tensors import Stored
from pipelines.cache import entry, find_part, store_part
from quantizers.grids import Grid, Quantized


def cached_tensors(
    root: Path, kind: str, inputs: object, compute: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    with entry(root, kind, inputs) as folder:
        return find_tensors(folder, "tensors") or store_tensors(folder, "tensors", compute())


def find_tensors(folder: Path, name: str) -> dict[str, Tensor] | None:
    path = find_part(folder, name)
    return _mapped(path) if path else None


def store_tensors(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    copies = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
    try:
        return _mapped(store_part(folder, name, lambda path: save_file(copies, path)))
    except SafetensorError as error:
        raise OSError(str(error)) from None


def flattened(result: Mapping[str, Stored]) -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}
    for name, value in result.items():
        if isinstance(value, Quantized):
            flat |= {f"{name}:{field}": tensor for field, tensor in value.tensors().items()}
        else:
            flat[name] = value
    return flat


def unflattened(flat: Mapping[str, Tensor], name: str, grid: Grid) -> Quantized:
    fields = {key.split(":")[1]: t for key, t in flat.items() if key.startswith(f"{name}:")}
    return Quantized(grid, **fields)


def _mapped(path: Path) -> dict[str, Tensor]:
    with safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

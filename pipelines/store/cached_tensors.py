"""Tensors in the cache. They come back mapped, and so take no memory of their own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from converters.converter import Part
from pipelines.store.cache import drop_parts, entry, find_part, store_part


def cached_tensors(
    root: Path, kind: str, inputs: object, compute: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    with entry(root, kind, inputs) as folder:
        return find_tensors(folder, "tensors") or store_tensors(folder, "tensors", compute())


def resumed(
    root: Path,
    kind: str,
    inputs: object,
    count: int,
    compute: Callable[[Path, Sequence[Part]], Iterator[tuple[int, Part]]],
) -> list[Part]:
    """A result in `count` parts, each kept as it is finished.

    `compute` is given the entry's folder and the parts so far. It may go back to an earlier one,
    and keep its own `state-*` there until all are done.
    """
    with entry(root, kind, inputs) as folder:
        found = (find_tensors(folder, f"part-{index}") for index in range(count))
        done = list(filter(None, takewhile(bool, found)))
        for index, part in compute(folder, tuple(done)) if len(done) < count else ():
            done[index:] = [store_tensors(folder, f"part-{index}", part)]
            del part
        drop_parts(folder, "state-*")
    return done


def find_tensors(folder: Path, name: str) -> dict[str, Tensor] | None:
    path = find_part(folder, name)
    return _mapped(path) if path else None


def store_tensors(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    copies = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
    try:
        return _mapped(store_part(folder, name, lambda path: save_file(copies, path)))
    except SafetensorError as error:
        raise OSError(str(error)) from None


def _mapped(path: Path) -> dict[str, Tensor]:
    with safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

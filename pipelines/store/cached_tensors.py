"""This module caches tensors. They are returned memory-mapped, so they take no private memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from pipelines.store.cache import delete_parts, entry, find_part, store_part

Part = dict[str, Tensor]  # the content of one file of an entry


def tensor_hash(tensor: Tensor) -> str:
    """Hash a tensor that is too large for `digest`."""
    data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return f"{tensor.dtype} {list(tensor.shape)} {xxh3_128_hexdigest(data)}"


def cached_tensors(root: Path, kind: str, inputs: object, compute: Callable[[], Part]) -> Part:
    """Return the cached tensors, and call `compute` for them if there are none."""
    return cached_parts(root, kind, inputs, 1, lambda folder, done: [(0, compute())])[0]


def cached_parts(
    root: Path,
    kind: str,
    inputs: object,
    count: int,
    compute: Callable[[Path, Sequence[Part]], Iterable[tuple[int, Part]]],
) -> list[Part]:
    """Return a result of `count` parts. Each is stored when it is done, so the work can resume.

    `compute` gets the entry's folder and the parts that are already stored, and yields each further
    part with its index. It may restart from an earlier index. It may also store parts named
    `state-*` in the folder, which are deleted at the end.
    """
    with entry(root, kind, inputs) as folder:
        done: list[Part] = []
        while len(done) < count and (path := find_part(folder, f"part-{len(done)}")):
            done.append(map_tensors(path))
        for index, part in compute(folder, tuple(done)) if len(done) < count else ():
            done[index:] = [store_tensors(folder, f"part-{index}", part)]
            del part
        delete_parts(folder, "state-*")
    return done


def save_state(folder: Path, index: int, tensors: Iterable[Tensor]) -> None:
    """Replace an entry's checkpoint by these tensors, as they are before step `index`."""

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(chunk.cpu().numpy().data for chunk in _state_chunks(tensors))

    saved = store_part(folder, f"state-{index}", write)
    for path in set(folder.glob("state-*")) - {saved}:
        path.unlink()


def restore_state(folder: Path, latest: int, tensors: Iterable[Tensor]) -> int:
    """Fill the tensors from the checkpoint, if it is at most at step `latest`. Return its step."""
    for index in range(latest, 0, -1):
        if path := find_part(folder, f"state-{index}"):
            with path.open("rb") as file:
                for chunk in _state_chunks(tensors):
                    buffer = torch.empty(chunk.shape, dtype=chunk.dtype)
                    file.readinto(buffer.numpy().data)
                    chunk.copy_(buffer)
            return index
    return 0


def _state_chunks(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield views of the tensors, since a state is too large to copy whole."""
    return (chunk for tensor in tensors for chunk in tensor.view(-1).split(1 << 22))


def store_tensors(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> Part:
    copies = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
    try:
        return map_tensors(store_part(folder, name, lambda path: save_file(copies, path)))
    except SafetensorError as error:
        raise OSError(str(error)) from None


def map_tensors(path: Path) -> Part:
    with safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

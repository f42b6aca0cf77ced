"""What an artifact holds, read back from its files, whoever made it.

Each format's `contents` module has a `read_contents(path, source)` that gives one.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from converters.export.tensors import ROTATED, rows_by_halves
from converters.readback.header import Claim
from converters.tokenizer.settings import read_settings
from quantizers.kernels.matmul import chunks
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention

Rows = NDArray[np.int64]
CHUNK_ELEMENTS = 1 << 19
DEFAULT_TEMPLATE = "default"


@dataclass(frozen=True)
class FileTensor:
    """A matrix [outputs, inputs] or a vector. It is decoded only as its rows are asked for."""

    shape: tuple[int, ...]
    bits: int  # for each weight, scales not counted
    decode: Callable[[Rows], NDArray[Any]]
    run: int = 32  # how many inputs share a step where an engine rounds them to 8 bits
    transposed: bool = False  # `decode` gives columns
    group: int = 32  # how many weights share a scale, at most

    def taking(self, rows: Rows) -> "FileTensor":
        shape = (len(rows), *self.shape[1:])
        return replace(self, shape=shape, decode=lambda index: self.decode(rows[index]))

    def times(self, columns: NDArray[Any]) -> "FileTensor":
        return replace(self, decode=lambda index: self.decode(index) * columns)

    def values(self) -> Tensor:
        shape = self.shape[::-1] if self.transposed else self.shape
        values, rows = np.empty(shape, np.float32), np.arange(shape[0])

        def fill(run: slice) -> None:
            with np.errstate(all="ignore"):  # a damaged file is judged by its values
                values[run] = self.decode(rows[run])

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, chunks(len(rows), prod(shape[1:]), CHUNK_ELEMENTS)))
        return torch.from_numpy(values.T if self.transposed else values)


@dataclass(frozen=True)
class Contents:
    # By the decoder's names, with rows in the source's order. A tied head is here as `head` too.
    tensors: Mapping[str, FileTensor]
    claims: Sequence[Claim]
    context: int  # as declared
    # The chat templates by name, as `quantkiln chat` reads them. None if they are not read back.
    templates: Mapping[str, str] | None = None

    @property
    def least_bits(self) -> int:
        return min(tensor.bits for tensor in self.tensors.values())


def folder_templates(folder: Path) -> dict[str, str]:
    settings = read_settings(folder)
    default = {DEFAULT_TEMPLATE: text} if (text := settings.get("chat_template")) else {}
    return {**default, **settings.get("named_templates", {})}


def plain_tensor(array: NDArray[Any]) -> FileTensor:
    return FileTensor(array.shape, 8 * array.itemsize, array.__getitem__)


def split_rows(decoder: Decoder, names: Sequence[str], stack: FileTensor) -> dict[str, FileTensor]:
    """The tensors that are stacked in one. Rows that the source does not have go to the last."""
    counts = [decoder.shapes().get(name, (0,))[0] for name in names[:-1]]
    runs = np.split(np.arange(stack.shape[0]), np.cumsum(counts, dtype=np.int64))
    return {name: stack.taking(rows) for name, rows in zip(names, runs, strict=True)}


def in_source_order(
    decoder: Decoder, tensors: Mapping[str, FileTensor], interleaved: bool
) -> dict[str, FileTensor]:
    """Undo the reordering of q and k for an engine that pairs rotated channels the other way."""
    ordered = dict(tensors)
    for name, shape in decoder.shapes().items():
        layer = decoder.layer_of(name) if name.endswith(ROTATED) else None
        if not isinstance(layer, Attention) or interleaved == layer.rope.interleaved:
            continue
        if name in tensors and tensors[name].shape == shape:
            rows = rows_by_halves(layer, shape[0])
            ordered[name] = tensors[name].taking(rows if interleaved else rows.argsort())
    return ordered

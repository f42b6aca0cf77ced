"""Define `Contents`: the tensors and the header of an artifact, which any tool may have made.

Each format's `contents` module has a `read_contents(path, source)` that returns one.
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

from converters.export.tensors import ROTATED, permute_to_halves
from converters.export.value_heads import value_order
from converters.readback.header import HeaderField
from converters.tokenizer.settings import read_settings
from quantizers.kernels.matmul import chunks
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention

Rows = NDArray[np.int64]
CHUNK_ELEMENTS = 1 << 19
DEFAULT_TEMPLATE = "default"


@dataclass(frozen=True)
class FileTensor:
    """This is a stored matrix [outputs, inputs] or vector, whose rows are dequantized on demand."""

    shape: tuple[int, ...]
    bits: int  # per weight, without the scales
    decode: Callable[[Rows], NDArray[Any]]
    activation_group: int = 32  # how many inputs share a scale when an engine makes them int8
    transposed: bool = False  # if true, `decode` returns columns
    group: int = 32  # how many weights share a scale, at most

    def select_rows(self, rows: Rows) -> "FileTensor":
        shape = (len(rows), *self.shape[1:])
        return replace(self, shape=shape, decode=lambda index: self.decode(rows[index]))

    def select_columns(self, columns: Rows) -> "FileTensor":
        return replace(self, decode=lambda index: self.decode(index)[:, columns])

    def split_rows(self, decoder: Decoder, names: Sequence[str]) -> dict[str, "FileTensor"]:
        """Split a fused tensor into the named ones. Any surplus rows go to the last."""
        counts = [decoder.shapes().get(name, (0,))[0] for name in names[:-1]]
        parts = np.split(np.arange(self.shape[0]), np.cumsum(counts, dtype=np.int64))
        return {name: self.select_rows(rows) for name, rows in zip(names, parts, strict=True)}

    def scale_columns(self, columns: NDArray[Any]) -> "FileTensor":
        return replace(self, decode=lambda index: self.decode(index) * columns)

    def values(self) -> Tensor:
        """Dequantize the whole tensor to float32."""
        shape = self.shape[::-1] if self.transposed else self.shape
        values, rows = np.empty(shape, np.float32), np.arange(shape[0])

        def fill(chunk: slice) -> None:
            with np.errstate(all="ignore"):  # a damaged file is judged by its values
                values[chunk] = self.decode(rows[chunk])

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, chunks(len(rows), prod(shape[1:]), CHUNK_ELEMENTS)))
        return torch.from_numpy(values.T if self.transposed else values)


@dataclass(frozen=True)
class Contents:
    """This is what an artifact's files hold."""

    # These have the decoder's names, and the source's order of rows. A tied head is `head` too.
    tensors: Mapping[str, FileTensor]
    header_fields: Sequence[HeaderField]
    context: int  # the context length that the artifact declares
    # These are the chat templates by name, as `quantkiln chat` reads them, or None if not read.
    templates: Mapping[str, str] | None = None

    @property
    def min_bits(self) -> int:
        return min(tensor.bits for tensor in self.tensors.values())

    def in_source_order(self, decoder: Decoder, interleaved: bool) -> "Contents":
        """Undo the reordering of q and k for an engine whose RoPE pairs channels differently."""
        tensors = dict(self.tensors)
        for name, shape in decoder.shapes().items():
            layer = decoder.layer_of(name) if name.endswith(ROTATED) else None
            if not isinstance(layer, Attention) or interleaved == layer.rope.interleaved:
                continue
            if name in tensors and tensors[name].shape == shape:
                rows = permute_to_halves(layer, shape[0])
                tensors[name] = tensors[name].select_rows(rows if interleaved else rows.argsort())
        return replace(self, tensors=tensors)

    def with_our_value_order(self, decoder: Decoder) -> "Contents":
        """Reorder a Gated DeltaNet's value heads, in a file that has the checkpoint's order."""
        tensors = dict(self.tensors)
        for name, shape in decoder.shapes().items():
            if (
                (order := value_order(decoder, name))
                and name in tensors
                and tensors[name].shape == shape
            ):
                select = tensors[name].select_columns if order[0] else tensors[name].select_rows
                tensors[name] = select(order[1].numpy())
        return replace(self, tensors=tensors)


def folder_templates(folder: Path) -> dict[str, str]:
    """Return the chat templates in a folder's tokenizer files, by name."""
    settings = read_settings(folder)
    default = {DEFAULT_TEMPLATE: text} if (text := settings.get("chat_template")) else {}
    return {**default, **settings.get("named_templates", {})}


def plain_tensor(array: NDArray[Any]) -> FileTensor:
    return FileTensor(array.shape, 8 * array.itemsize, array.__getitem__)

"""Writing a PowerInfer file, one tensor at a time, and the counts that go beside it."""

import io
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.gguf import writer as plain
from converters.gguf.blocks import TYPE_NAMES
from converters.powerinfer import MAGIC
from converters.powerinfer.plan import file_tensors, stored_shapes, with_predictors
from converters.tensors import Tensors
from quantizers.grids import Grid

THRESHOLD_KEY = "powerinfer.sparse_threshold"
COUNTS = "activation"


def write(
    path: Path,
    source: Source,
    kind: str,
    types: Mapping[str, str],
    ranks: Sequence[int],
    threshold: float,
    tensors: Tensors,
) -> None:
    decoder = source.decoder
    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        _describe(writer, source, kind, types, ranks, threshold)
        plain.write_header(writer)
        for name in file_tensors(decoder.blocks, decoder.head).values():
            tensor = tensors(name)
            if name.endswith(".down") and isinstance(tensor, Tensor):
                tensor = tensor.T
            writer.write_tensor_data(plain.tensor_data(source, name, tensor, types))
    with path.open("r+b") as file:
        file.write(MAGIC)


def write_counts(folder: Path, firings: Sequence[Tensor]) -> None:
    """How often each neuron fired. The engine keeps the busiest on the GPU."""
    (folder / COUNTS).mkdir()
    for index, counts in enumerate(firings):
        saved = io.BytesIO()
        torch.save(counts.float(), saved)
        (folder / COUNTS / f"activation_{index}.pt").write_bytes(saved.getvalue())


def matrix_types(
    source: Source, kind: str, grids: Mapping[str, Grid], ranks: Sequence[int]
) -> dict[str, str]:
    decoder, grids = source.decoder, with_predictors(grids, kind, ranks)
    shapes = stored_shapes(decoder, ranks)
    return {
        name: TYPE_NAMES[grids[name].stored] if name in grids else "F16"
        for name in file_tensors(decoder.blocks, decoder.head).values()
        if len(shapes[name]) == 2
    }


def file_bytes(source: Source, kind: str, types: Mapping[str, str], ranks: Sequence[int]) -> int:
    writer = gguf.GGUFWriter(None, "llama")
    _describe(writer, source, kind, types, ranks, 0)
    sizes = [tensor.nbytes for tensor in writer.tensors[0].values()]
    return plain.written_header_bytes(writer) + sum(map(plain.aligned, sizes))


def _describe(
    writer: gguf.GGUFWriter,
    source: Source,
    kind: str,
    types: Mapping[str, str],
    ranks: Sequence[int],
    threshold: float,
) -> None:
    decoder, shapes = source.decoder, stored_shapes(source.decoder, ranks)
    plain.add_keys(writer, source, kind)
    writer.add_float32(THRESHOLD_KEY, threshold)
    for name, ours in file_tensors(decoder.blocks, decoder.head).items():
        plain.declare(writer, name, shapes[ours], types.get(ours, "F32"))

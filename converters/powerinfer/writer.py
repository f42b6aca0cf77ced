"""This module writes a PowerInfer file, one tensor at a time, and the firing counts beside it."""

import io
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gguf
import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.gguf import writer as dense
from converters.gguf.blocks import TYPE_NAMES
from converters.powerinfer import MAGIC
from converters.powerinfer.plan import file_tensors, predictor_qtype
from quantizers.model.names import Shapes
from quantizers.qtypes.qtype import QuantType, Tensors
from quantizers.sparse.feed_forward import PREDICTOR_ROLES

THRESHOLD_KEY = "powerinfer.sparse_threshold"
COUNTS_FOLDER = "activation"


@dataclass(frozen=True)
class SparseWriter:
    """Its fields decide the file's header, so it can also tell the size before any writing."""

    source: Source
    type_name: str
    qtypes: Mapping[str, QuantType]  # of the model's own matrices
    ranks: Sequence[int]  # of each block's predictor
    threshold: float = 0.0

    @cached_property
    def names(self) -> dict[str, str]:
        return file_tensors(len(self.source.decoder.blocks), self.source.decoder.head)

    @cached_property
    def shapes(self) -> Shapes:
        """Return each tensor's shape in the file, where `down` is transposed."""
        shapes = self.source.decoder.shapes()
        ffn, hidden = shapes["0.up"]
        for index, rank in enumerate(self.ranks):
            shapes[f"{index}.down"] = ffn, hidden
            shapes[f"{index}.fc1"], shapes[f"{index}.fc2"] = (rank, hidden), (ffn, rank)
        return shapes

    @cached_property
    def types(self) -> dict[str, str]:
        """Return the name of each matrix's type."""
        qtypes = dict(self.qtypes)
        for index, rank in enumerate(self.ranks):
            if qtype := predictor_qtype(self.type_name, rank):
                qtypes |= {f"{index}.{role}": qtype for role in PREDICTOR_ROLES}
        floats = {name: "F16" for name in self.names.values() if len(self.shapes[name]) == 2}
        return floats | {name: TYPE_NAMES[qtype.stored] for name, qtype in qtypes.items()}

    def file_bytes(self) -> int:
        return dense.header_and_data_bytes(self._gguf_writer(None))

    def write(self, path: Path, tensors: Tensors) -> None:
        with closing(self._gguf_writer(path)) as writer:
            dense.write_header(writer)
            for name in self.names.values():
                tensor = tensors(name)
                if name.endswith(".down") and isinstance(tensor, Tensor):
                    tensor = tensor.T
                writer.write_tensor_data(dense.tensor_data(self.source, name, tensor, self.types))
        with path.open("r+b") as file:
            file.write(MAGIC)

    def _gguf_writer(self, path: Path | None) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(path, "llama")
        dense.add_keys(writer, self.source, self.type_name)
        writer.add_float32(THRESHOLD_KEY, self.threshold)
        for name, ours in self.names.items():
            dense.declare(writer, name, self.shapes[ours], self.types.get(ours, "F32"))
        return writer


def write_counts(folder: Path, firings: Sequence[Tensor]) -> None:
    """Write how often each neuron fired. The engine keeps the most active ones on the GPU."""
    (folder / COUNTS_FOLDER).mkdir()
    for index, counts in enumerate(firings):
        saved = io.BytesIO()
        torch.save(counts.float(), saved)
        (folder / COUNTS_FOLDER / f"activation_{index}.pt").write_bytes(saved.getvalue())

"""This module reads a PowerInfer file back, without the predictors, which the source lacks."""

from dataclasses import replace
from pathlib import Path

from converters.checkpoint.source import Source
from converters.gguf.contents import described, file_tensor
from converters.powerinfer.reader import read_file
from converters.readback.contents import Contents, FileTensor
from quantizers.sparse.feed_forward import PREDICTOR_ROLES


def read_contents(path: Path, source: Source) -> Contents:
    file = read_file(path)
    tensors = {
        name: _transposed(file_tensor(raw)) if name.endswith(".down") else file_tensor(raw)
        for name, raw in file.tensors.items()
        if not name.endswith(PREDICTOR_ROLES)
    }
    return described(file.keys, {}, tensors, source)


def _transposed(stored: FileTensor) -> FileTensor:
    return replace(stored, shape=stored.shape[::-1], transposed=True)

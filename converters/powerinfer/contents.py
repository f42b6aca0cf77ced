"""This module reads a PowerInfer file back, without the predictors, which the source lacks."""

from dataclasses import replace
from pathlib import Path

from converters.checkpoint.source import Source
from converters.gguf.contents import contents_from_header, file_tensor
from converters.powerinfer.reader import read_file
from converters.readback.contents import Contents
from quantizers.sparse.feed_forward import PREDICTOR_ROLES


def read_contents(path: Path, source: Source) -> Contents:
    file = read_file(path)
    names = (name for name in file.tensors if not name.endswith(PREDICTOR_ROLES))
    tensors = {name: file_tensor(file.tensors[name]) for name in names}
    for name, stored in tensors.items():
        if name.endswith(".down"):
            tensors[name] = replace(stored, shape=stored.shape[::-1], transposed=True)
    return contents_from_header(file.keys, {}, tensors, source)

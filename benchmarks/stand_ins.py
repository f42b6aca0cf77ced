"""Checkpoints in a family's published layout, for families whose weights are not at hand."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from converters.checkpoint.config import read_config
from converters.checkpoint.source import describe

SHARD_BYTES = 2e9


def write_weights(folder: Path, weight: Callable[[str], Tensor], pickled: bool) -> None:
    """Shards and their index for the folder's config.json, from tensors in the decoder's names."""
    family, decoder = describe(read_config(folder))
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    index: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"{stem}-{len(set(index.values())) + 1:05}.{suffix}"
        (torch.save if pickled else save_file)(shard, folder / file)
        index.update(dict.fromkeys(shard, file))
        shard.clear()

    shapes = decoder.shapes()
    for pattern, parts in family.tensors.items():
        for block in range(decoder.blocks if "{}" in pattern else 1):
            names = [f"{block}.{part}" if "{}" in pattern else part for part in parts]
            if names[0] in shapes:
                if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
                    flush()
                shard[pattern.format(block)] = torch.cat([weight(name) for name in names])
    flush()
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": index}))

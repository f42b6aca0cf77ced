"""Predictors in the form that PowerInfer's authors publish: a `model_N.pt` for each block."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.shards import map_shard
from converters.errors import InputError
from converters.export.tensors import as_float
from converters.files import read_json
from quantizers.model.decoder import Decoder
from quantizers.model.layers.mlp import MLP
from quantizers.sparse.feed_forward import PREDICTOR_ROLES

CONFIG = "config.json"
CURE = "Name the predictors of this model, or leave out predictors to train them."


@dataclass(frozen=True)
class Published:
    tensors: Mapping[str, Tensor]  # views of mapped files, as `<block>.fc1` and `<block>.fc2`
    ranks: tuple[int, ...]
    threshold: float


def predictor_files(present: Collection[str], blocks: int, origin: object) -> list[str]:
    wanted = [f"model_{index}.pt" for index in range(blocks)]
    found = {name for name in present if re.fullmatch(r"model_\d+\.pt", name)}
    if found != set(wanted):
        raise InputError(
            f"{origin} has {len(found)} files model_N.pt, and the model needs {wanted[0]} to "
            f"{wanted[-1]}. {CURE}"
        )
    return wanted


def read_published(folder: Path, decoder: Decoder) -> Published:
    names = predictor_files([path.name for path in folder.iterdir()], len(decoder.blocks), folder)
    tensors: dict[str, Tensor] = {}
    ffn, ranks = decoder.common(MLP, "intermediate"), []
    for index, name in enumerate(names):
        state = map_shard(folder / name, "Save its state_dict() with torch.save")
        match {key: tuple(t.shape) for key, t in state.items() if t.is_floating_point()}:
            case {"fc1.weight": (rank, decoder.hidden), "fc2.weight": (rows, inner)} if (
                rows == ffn and rank == inner > 0 and len(state) == 2
            ):
                ranks.append(rank)
            case shapes:
                raise InputError(
                    f"{folder / name} must hold just fc1.weight (R, {decoder.hidden}) and "
                    f"fc2.weight ({ffn}, R), not {shapes!s:.200}. {CURE}"
                )
        tensors |= {f"{index}.{part}": state[f"{part}.weight"] for part in PREDICTOR_ROLES}
    threshold = read_json(folder / CONFIG).get("sparse_threshold") or 0
    if type(threshold) not in (int, float) or not math.isfinite(threshold):
        raise InputError(f"{folder / CONFIG}: sparse_threshold is not a number. Correct it.")
    return Published(tensors, tuple(ranks), float(threshold))


def check_range(published: Published) -> None:
    for name, tensor in published.tensors.items():
        as_float(f"{name} of the predictors", tensor, torch.float16)

"""This module reads predictors as PowerInfer's authors publish them: a `model_N.pt` per block."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from converters.checkpoint.shards import mmap_shard
from converters.errors import InputError
from converters.files import read_json
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP
from quantizers.sparse.feed_forward import PREDICTOR_ROLES

CONFIG = "config.json"
HINT = "Name the predictors of this model, or leave out predictors to train them."


@dataclass(frozen=True)
class ImportedPredictors:
    blocks: list[dict[str, Tensor]]  # each block's `fc1` and `fc2`, as views of mapped files
    threshold: float


def predictor_files(present: Collection[str], blocks: int, origin: object) -> list[str]:
    expected = [f"model_{index}.pt" for index in range(blocks)]
    actual = {name for name in present if re.fullmatch(r"model_\d+\.pt", name)}
    if actual != set(expected):
        raise InputError(
            f"{origin} has {len(actual)} files model_N.pt, and the model needs {expected[0]} to "
            f"{expected[-1]}. {HINT}"
        )
    return expected


def read_imported(folder: Path, decoder: Decoder) -> ImportedPredictors:
    names = predictor_files([path.name for path in folder.iterdir()], len(decoder.blocks), folder)
    ffn = decoder.common(MLP, "intermediate")
    blocks = []
    for name in names:
        state = mmap_shard(folder / name, "Save its state_dict() with torch.save")
        match {key: tuple(t.shape) for key, t in state.items() if t.is_floating_point()}:
            case {"fc1.weight": (rank, decoder.hidden), "fc2.weight": (rows, inner)} if (
                rows == ffn and rank == inner > 0 and len(state) == 2
            ):
                blocks.append({role: state[f"{role}.weight"] for role in PREDICTOR_ROLES})
            case shapes:
                raise InputError(
                    f"{folder / name} must hold just fc1.weight (R, {decoder.hidden}) and "
                    f"fc2.weight ({ffn}, R), not {shapes!s:.200}. {HINT}"
                )
    threshold = read_json(folder / CONFIG).get("sparse_threshold") or 0
    if type(threshold) not in (int, float) or not math.isfinite(threshold):
        raise InputError(f"{folder / CONFIG}: sparse_threshold is not a number. Correct it.")
    return ImportedPredictors(blocks, float(threshold))

"""How a model's makers want it sampled, from generation_config.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from converters.checkpoint.config import Config
from converters.checkpoint.files import read_json

# Under transformers' names.
Sampling = Mapping[str, float]
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_sampling(folders: Sequence[Path]) -> Sampling:
    """An adapter's folder comes last, and overrides the base's."""
    paths = [folder / "generation_config.json" for folder in folders]
    path = next(filter(Path.is_file, reversed(paths)), paths[0])
    config = Config(str(path), read_json(path))
    keys = SAMPLING_KEYS if config.flag("do_sample", False) else ("repetition_penalty",)
    return {
        key: config.count(key) if key == "top_k" else config.number(key)
        for key in keys
        if config.values.get(key)
    }


def generation_keys(sampling: Sampling) -> dict[str, float]:
    """For OpenVINO's generation_config.json."""
    return {"do_sample": bool(sampling.keys() - {"repetition_penalty"}), **sampling}

"""Read a model's default sampling settings, with the meaning that transformers gives them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from converters.config import Config
from converters.files import read_json

# The keys are those of transformers. A temperature of 0 means greedy decoding, and a top_k of 0
# means no limit. If the source sets nothing, this is empty and each engine uses its defaults.
Sampling = Mapping[str, float]
# These are transformers' defaults. Each engine has different ones.
DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
GREEDY = {"temperature": 0.0}


def read_sampling(folders: Sequence[Path]) -> Sampling:
    """Read the last folder's generation_config.json, so that an adapter's overrides its base's.

    If no folder has one, config.json is read, where early models kept these settings.
    """
    paths = [folders[0] / "config.json", *(folder / "generation_config.json" for folder in folders)]
    path = next(filter(Path.is_file, reversed(paths)))
    config = Config(str(path), read_json(path))
    penalty = _number(config, "repetition_penalty", 1) or 1
    penalties = {"repetition_penalty": penalty} if penalty != 1 else {}
    if config.values.get("do_sample") is None:
        return penalties
    if not config.flag("do_sample", False):
        return GREEDY | penalties
    temperature, top_k, top_p, min_p = (_number(config, *default) for default in DEFAULTS.items())
    # Each of these values amounts to greedy decoding, and each is rejected by some engine.
    if temperature == 0 or top_p == 0 or min_p >= 1:
        return GREEDY | penalties
    model_config = read_json(paths[0])
    vocab_size = model_config.get("padded_vocab_size") or model_config.get("vocab_size") or math.inf
    # onnxruntime-genai rejects a top_k that is larger than the vocabulary.
    values = (temperature, int(top_k) if 0 < top_k < vocab_size else 0, min(top_p, 1.0), min_p)
    return dict(zip(DEFAULTS, values, strict=True)) | penalties


def to_generation_config(sampling: Sampling) -> dict[str, float]:
    """Return the settings as the keys of a generation_config.json.

    Greedy decoding becomes `do_sample: false`, since openvino-genai and transformers reject a
    temperature of 0.
    """
    do_sample = bool(sampling.get("temperature"))
    kept = {key: value for key, value in sampling.items() if do_sample or key not in DEFAULTS}
    return {"do_sample": do_sample} | kept


def _number(config: Config, key: str, default: float) -> float:
    value = config.values.get(key)
    if value is None:
        return default
    # vLLM writes a top_k of -1 to mean no limit.
    if type(value) not in (int, float) or not (-1 if key == "top_k" else 0) <= value < 1e30:
        raise config.error(f"{key} must be a number from 0, not {value!r:.60}", "Correct it")
    return float(value)

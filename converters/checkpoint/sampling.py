"""How a model's makers want it sampled, as transformers reads that."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from converters.config import Config
from converters.files import read_json

# Under transformers' names. A temperature of 0 takes the likeliest token, and a top_k of 0 all.
# Where the source says nothing it is empty, and each engine does as it usually does.
Sampling = Mapping[str, float]
# What transformers samples with where a key is left out. Each engine has other values of its own.
USUAL = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
GREEDY = {"temperature": 0.0}


def read_sampling(folders: Sequence[Path]) -> Sampling:
    """An adapter's folder comes last, and overrides the base's. Early models used config.json."""
    paths = [folders[0] / "config.json", *(each / "generation_config.json" for each in folders)]
    path = next(filter(Path.is_file, reversed(paths)))
    config = Config(str(path), read_json(path))
    penalty = _number(config, "repetition_penalty", 1) or 1
    penalties = {"repetition_penalty": penalty} if penalty != 1 else {}
    if config.values.get("do_sample") is None:
        return penalties
    if not config.flag("do_sample", False):
        return GREEDY | penalties
    temperature, top_k, top_p, min_p = (_number(config, *usual) for usual in USUAL.items())
    # Each of these leaves one token, and some engine refuses each.
    if temperature == 0 or top_p == 0 or min_p >= 1:
        return GREEDY | penalties
    model = read_json(paths[0])
    # onnxruntime-genai refuses a top_k beyond the vocabulary.
    cuts = 0 < top_k < (model.get("padded_vocab_size") or model.get("vocab_size") or math.inf)
    chosen = (temperature, int(top_k) if cuts else 0, min(top_p, 1.0), min_p)
    return dict(zip(USUAL, chosen, strict=True)) | penalties


def generation_keys(sampling: Sampling) -> dict[str, float]:
    """For a generation_config.json. openvino-genai and transformers refuse a temperature of 0."""
    draws = bool(sampling.get("temperature"))
    return {"do_sample": draws} | {k: v for k, v in sampling.items() if draws or k not in USUAL}


def _number(config: Config, key: str, usual: float) -> float:
    value = config.values.get(key)
    if value is None:
        return usual
    # vLLM writes -1 for all tokens.
    if type(value) not in (int, float) or not (-1 if key == "top_k" else 0) <= value < 1e30:
        raise config.refuse(f"{key} must be a number from 0, not {value!r:.60}", "Correct it")
    return float(value)

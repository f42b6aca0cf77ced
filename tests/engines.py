"""Building an artifact and running it on its stock engine, inside the test's process."""

from pathlib import Path

import torch

import pipelines
from converters.engine import EngineSettings
from pipelines.artifacts import find_artifact
from pipelines.calibration import own_windows
from pipelines.model import open_model
from pipelines.output import LOCK
from pipelines.recipe import Recipe
from pipelines.rounding import rounded_tensors
from pipelines.targets import needs_text, plan_target
from pipelines.validation.probe import load_engine
from quantizers.decoder import final_states, logits
from quantizers.grids import Quantized

FLOAT_TARGETS = {
    "gguf": {"format": "gguf", "type": "f16"},
    "onnx": {"format": "onnx", "type": "fp32"},
    "openvino": {"format": "openvino", "type": "fp16"},
}
LITTLE_TEXT = {"samples": 4, "context": 64}


def build(source, /, output, targets, validate=False, **sections):
    recipe = {"source": str(source), "calibration": LITTLE_TEXT, "validation": LITTLE_TEXT}
    return pipelines.build(recipe | {"targets": targets} | sections, output, validate=validate)


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != LOCK)


def engine_for(folder, context=256):
    return load_engine(find_artifact(Path(folder)), EngineSettings(context, 1, float32=True))


def random_ids(count, vocabulary=500):
    return torch.randint(3, vocabulary, (count,), generator=torch.Generator().manual_seed(1))


def oracle_logits(oracle, ids):
    with torch.no_grad():
        return oracle(ids[None]).logits[0]


def rounded_logits(folder, target, ids):
    """Our own decoder's logits with the values that a target's codes stand for."""
    recipe = Recipe.model_validate({"source": {"path": str(folder)}, "targets": {"t": target}})
    model, target = open_model(recipe.source), recipe.targets["t"]

    def windows():
        return own_windows(model, **LITTLE_TEXT)

    grids, calibration = (
        plan_target(model.source, target).grids,
        needs_text(target, False) and windows,
    )
    tensors = rounded_tensors(model, target.method, grids, calibration or None)

    def weights(name):
        tensor = tensors(name)
        return tensor.dequantize() if isinstance(tensor, Quantized) else tensor

    decoder = model.source.decoder
    return logits(decoder, weights, final_states(decoder, weights, ids[None], lambda: None))[0]


def kld(expected, found):
    expected, found = (torch.as_tensor(x).double().log_softmax(-1) for x in (expected, found))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def failed_checks(record):
    return {check["name"]: check["detail"] for check in record["checks"] if not check["passed"]}

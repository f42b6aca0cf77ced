"""Building an artifact and running it on its stock engine, inside the test's process."""

from pathlib import Path

import torch

import pipelines
from converters.registry import find_artifact
from converters.running.engine import EngineOptions
from pipelines.building.calibration import default_sequences
from pipelines.building.quantization import quantized_tensors
from pipelines.inputs.model import open_model
from pipelines.planning.jobs import plan_job
from pipelines.recipe.sections import Recipe
from pipelines.store.output import LOCK
from quantizers.model.forward import final_states, logits
from quantizers.qtypes.qtype import as_values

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
    artifact = find_artifact(Path(folder))
    options = EngineOptions(context, threads=1, scoring=True, float32=True)
    return artifact.format.engine(artifact.path, options)


def random_ids(count, vocabulary=500, seed=1):
    return torch.randint(3, vocabulary, (count,), generator=torch.Generator().manual_seed(seed))


def oracle_logits(oracle, ids):
    with torch.no_grad():
        return oracle(ids[None]).logits[0]


def as_slices(decoder, stacks):
    """As the forward pass reads them."""
    pieces = {}
    for name, stack in stacks.items():
        names = decoder.slices_of(name)
        pieces |= zip(names, as_values(stack).chunk(len(names)), strict=True)
    return pieces.__getitem__


def quantized_logits(folder, target, ids):
    """Our own decoder's logits with the values that a target's codes stand for."""
    recipe = Recipe.model_validate({"source": {"path": str(folder)}, "targets": {"t": target}})
    model, target = open_model(recipe.source), recipe.targets["t"]

    def sequences():
        return default_sequences(model, **LITTLE_TEXT)

    job = plan_job(model.source, "t", target, text_given=False)
    tensors = quantized_tensors(model, target.method, job.file.qtypes, sequences)

    decoder = model.source.decoder
    weights = as_slices(decoder, {name: tensors(name) for name in decoder.shapes()})
    return logits(decoder, weights, final_states(decoder, weights, ids[None], lambda: None))[0]


def kld(expected, found):
    expected, found = (torch.as_tensor(x).double().log_softmax(-1) for x in (expected, found))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def failed_checks(record):
    return {check["name"]: check["detail"] for check in record["checks"] if not check["passed"]}

"""These helpers build an artifact and run it on its stock engine, inside the test's process."""

from pathlib import Path

import torch

import pipelines
from converters.registry import find_artifact
from converters.runtime.engine import EngineOptions
from pipelines.building.calibration import default_sequences
from pipelines.building.scan import float_model
from pipelines.inputs.model import open_model
from pipelines.planning.jobs import plan_job
from pipelines.quantizing.quantization import quantize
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
    """Return weights for the forward pass, which reads stacked experts one slice at a time."""
    slices = {}
    for name, stack in stacks.items():
        names = decoder.slices_of(name)
        slices |= zip(names, as_values(stack).chunk(len(names)), strict=True)
    return slices.__getitem__


def quantized_logits(folder, target, ids):
    """Quantize the model for a target, and return our own decoder's logits for the result."""
    recipe = Recipe.model_validate({"source": {"path": str(folder)}, "targets": {"t": target}})
    model, target = open_model(recipe.source), recipe.targets["t"]
    job, decoder = plan_job(model.source, "t", target, text_given=False), model.source.decoder
    sequences = default_sequences(model, **LITTLE_TEXT) if job.calibrated else None
    tensors = quantize(float_model(model), job.quant_config(decoder, job.file.qtypes), sequences)
    weights = as_slices(decoder, {name: tensors(name) for name in decoder.shapes()})
    return logits(decoder, weights, final_states(decoder, weights, ids[None], lambda: None))[0]


def kld(expected, actual):
    expected, actual = (torch.as_tensor(x).double().log_softmax(-1) for x in (expected, actual))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def failed_checks(record):
    return {check["name"]: check["detail"] for check in record["checks"] if not check["passed"]}

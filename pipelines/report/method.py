"""How a manifest's files were made and measured, as its report and its card tell it."""

from collections import defaultdict
from collections.abc import Iterator

import yaml

from pipelines.output import Manifest
from pipelines.recipe import Recipe

ENGINES = {
    "gguf": "llama.cpp and Ollama",
    "onnx": "onnxruntime-genai",
    "openvino": "OpenVINO",
    "powerinfer": "PowerInfer",
}
FIGURES = (
    "KLD is the mean KL divergence of the file's next-token probabilities from those of the source "
    "in float32: lower is better, and 0 is no loss. Top-1 is how often both have the same "
    "likeliest token. The second half of each window is scored, and ± is one standard error, "
    "taken over the windows. Speeds are a guide, from the machine that built the files."
)


def recipe_text(manifest: Manifest) -> str:
    """With the targets as they were built, and the source held to its commit."""
    source, given = manifest["source"], manifest["recipe"]
    adapter = source["adapter"] or {}
    pinned = given["source"] | {
        "path": source["path"],
        "revision": source["revision"],
        "adapter": "@".join(filter(None, map(adapter.get, ("path", "revision")))) or None,
    }
    targets = {name: _pinned(record) for name, record in manifest["targets"].items()}
    recipe = Recipe.model_validate(given | {"source": pinned, "targets": targets})
    values = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"publish"})
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=100)


def _pinned(record: Manifest) -> Manifest:
    origin = record.get("predictors", {})
    held = {"predictors": "{path}@{revision}".format(**origin)} if origin.get("revision") else {}
    return dict(record["settings"]) | held


def conditions(manifest: Manifest) -> list[str]:
    """A sentence for each way in which some of the targets were calibrated or scored."""
    names = defaultdict(list)
    for name, record in manifest["targets"].items():
        for sentence in _conditions(record):
            names[sentence].append(name)
    return [f"{', '.join(names[sentence])}: {sentence}" for sentence in sorted(names)]


def _conditions(record: Manifest) -> Iterator[str]:
    if record.get("earlier_recipe"):
        yield "built before the recipe changed, which may not reproduce it."
    for key, verb in (("calibration", "calibrated"), ("validation", "scored")):
        if text := record.get(key):
            windows = f"{text['samples']} windows of {text['context']} tokens"
            yield f"{verb} on {windows}; text: {text['text']}."
    if len(record.get("search", {}).get("steps", ())) > 1:
        yield "its size was raised until it met max_kld on the scored text."
    if engine := record.get("engine"):
        settings = "".join(f", {key} {value}" for key, value in engine["settings"].items())
        yield f"run by {engine['name']} {engine['version']} on {engine['device']}{settings}."

"""Check that SmolLM2-135M quantizes as well in other families' layouts as in Llama's.

python -m benchmarks.layouts TEXTS [LAYOUT...]

Some families cannot express its weights: they normalize heads or outputs, or start each text with
tokens of their own.
"""

import json
import shutil
import sys
from pathlib import Path

import torch

from benchmarks.running import WORK, build, conclude, print_table
from converters.checkpoint.source import describe
from converters.config import read_config
from fixtures.faults import FOUR_BIT_TYPES
from fixtures.layouts import write_weights
from fixtures.sources import SMALL_MODEL, fetch_model, open_source
from quantizers.model.names import role_of, unsliced

TARGETS = {kind: {"format": kind, "type": name} for kind, name in FOUR_BIT_TYPES.items()}
LAYOUTS: dict[str, dict[str, object]] = {
    "llama": {},
    "phi3": {},
    "aquila": {},
    "qwen2": {},
    "mistral": {"sliding_window": None},
    "smollm3": {"no_rope_layers": [1] * 30},  # llama.cpp cannot run this.
    "granite": {"attention_multiplier": 1 / 64, "residual_multiplier": 1 / 4}
    | {"embedding_multiplier": 8, "logits_scaling": 1 / 8},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
# These factors on the weights cancel Granite's multipliers.
GRANITE_FACTORS = {"q": 8, "o": 4, "down": 4, "embedding": 1 / 8}


def convert_layout(original: Path, folder: Path, model_type: str, **changes: object) -> None:
    """Save the model as another family, with zero biases, a random router and identical experts."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = {**read_config(original).values, "model_type": model_type, **changes}
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    source = open_source(original, "original")
    shapes = describe(read_config(folder))[1].sliced_shapes()
    factors = GRANITE_FACTORS if model_type == "granite" else {}
    torch.manual_seed(0)

    def weight(name: str) -> torch.Tensor:
        if unsliced(name) in source.saved.tensors:
            return source.weight(unsliced(name)) * factors.get(role_of(name), 1)
        return torch.randn(shapes[name]) * (0.1 if name.endswith("router") else 0)

    write_weights(folder, weight, pickled=model_type == "aquila")


def main(texts: str, *names: str) -> None:
    work, original, results = WORK / "layouts", fetch_model(SMALL_MODEL), {}
    shutil.rmtree(work, ignore_errors=True)
    recipe = {
        section: {"text": str(Path(texts, f"wikitext-{use}.txt").resolve()), "samples": 4}
        for section, use in (("calibration", "calibration"), ("validation", "eval"))
    }
    for name in dict.fromkeys(("llama", *(names or LAYOUTS))):
        folder = (work / f"{name}-source").resolve()
        convert_layout(original, folder, name, **LAYOUTS[name])
        targets = {k: t for k, t in TARGETS.items() if (name, k) != ("smollm3", "gguf")}
        results[name] = build(work / name, recipe | {"source": str(folder), "targets": targets})[0]
    rows = [
        (name, *(f"{records[kind]['kld']:.4f}" if kind in records else "" for kind in TARGETS))
        for name, records in results.items()
    ]
    print_table(("Layout", *TARGETS), rows)
    llama, goals = results.pop("llama"), {}
    for name, records in results.items():
        for kind, record in records.items():
            met = record["passed"] and record["kld"] <= 1.05 * llama[kind]["kld"]
            goals[f"{name} to {kind} passes, at most 5% over Llama's KLD"] = met
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""This benchmark trains a small ReLU model and scores it on PowerInfer. It also plans the 70B.

QUANTKILN_POWERINFER=BUILD python -m benchmarks.sparse TEXTS
"""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import relu_model
from benchmarks.running import WORK, build, conclude, print_table, quantkiln, score
from converters.powerinfer.library import BUILD_HINT, THRESHOLD_VARIABLE, library_path
from fixtures.layouts import RELU_70B, published_outline, write_hollow_weights

TEXT_SIZE = {"samples": 256, "context": 128}
ALL_NEURONS = {THRESHOLD_VARIABLE: "-1e30"}
TARGETS = {
    "f16": {"format": "powerinfer", "type": "f16"},
    "Q4_0": {"format": "powerinfer", "type": "Q4_0"},
    "Q4_0-rtn": {"format": "powerinfer", "type": "Q4_0", "method": "rtn"},
}


def plan_of_70b(work: Path, families: Path) -> dict[str, Any]:
    folder = work / "70b"
    published_outline(folder, families / "llama2", RELU_70B)
    write_hollow_weights(folder)
    flags = ("--source", folder, "--output", work / "70b-out", "--json")
    planned = quantkiln("plan", "relullama-70b", *flags, cache=work / "cache").output
    shutil.rmtree(folder)
    return dict(json.loads(planned)["targets"]["q4_0"])


def main(texts: Path) -> None:
    if not library_path():
        sys.exit(BUILD_HINT)
    work = (WORK / "sparse").absolute()
    shutil.rmtree(work, ignore_errors=True)
    source = work / "relu"
    train_text, eval_text = texts / "wikitext-calibration.txt", texts / "wikitext-eval.txt"
    relu_model.train(source, train_text.read_text(encoding="utf-8"))
    recipe = {"source": str(source), "targets": TARGETS}
    recipe |= {"calibration": {"text": str(train_text), **TEXT_SIZE}}
    recipe |= {"validation": {"text": str(eval_text), **TEXT_SIZE}}
    records, _ = build(work / "built", recipe)
    paths = {name: work / "built" / record["path"] for name, record in records.items()}
    with mock.patch.dict(os.environ, ALL_NEURONS):
        flags = [f"--{key}={value}" for key, value in TEXT_SIZE.items()]
        all_neurons = score(work, str(source), paths, "--text", eval_text, *flags)

    dense = records["f16"]["validation"]["source_perplexity"]
    print_table(
        ("File", "MB", "Perplexity", "Simulated", "KLD", "KLD, all neurons"),
        [("source", "", f"{dense:.2f}", "", "", "")]
        + [
            (
                name,
                f"{r['weight_bytes'] / 1e6:.2f}",
                *(f"{r[key]:.2f}" for key in ("perplexity", "sparse_pass_perplexity")),
                *(f"{each['kld']:.6f}" for each in (r, all_neurons[name])),
            )
            for name, r in records.items()
        ],
    )
    layers = [
        (name, index, rank, 1 - layer["sparsity"], 1 - layer["predicted_sparsity"], layer["recall"])
        for name, r in records.items()
        for index, (rank, layer) in enumerate(
            zip(r["predictors"]["ranks"], r["sparsity"], strict=True)
        )
    ]
    print_table(
        ("File", "Block", "Rank", "Fire", "Predicted", "Recall"),
        [(*row[:3], *(f"{share:.1%}" for share in row[3:])) for row in layers],
    )

    plan = plan_of_70b(work, texts.parent / "families")
    keys = ("min_bytes", "weight_bytes", "building_memory_bytes", "engine_memory_bytes")
    sizes = [f"{plan[key] / 1e9:.1f}" for key in keys]
    print_table(
        ("70B: tensors", *(f"{key} / 1e9" for key in keys)), [(plan["tensor_count"], *sizes)]
    )
    conclude(
        {
            "Every file passes on the engine": all(r["passed"] for r in records.values()),
            "With all neurons, f16 is the dense model": all_neurons["f16"]["kld"] < 1e-4,
            "The engine's perplexity is within 2% of the simulation's": all(
                abs(r["perplexity"] / r["sparse_pass_perplexity"] - 1) <= 0.02
                for r in records.values()
            ),
            "Perplexity is within 3% of dense": all(
                records[name]["perplexity"] <= 1.03 * dense for name in ("f16", "Q4_0")
            ),
            "Every block's recall is 95% or more": all(row[5] >= 0.95 for row in layers),
            "No block predicts over twice what fires": all(row[4] <= 2 * row[3] for row in layers),
            "The 70B has 883 tensors": plan["tensor_count"] == 883,
            "Its plan's peak is under 16 GB": max(plan[key] for key in keys[2:]) < 16e9,
        }
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

"""SmolLM2-135M's trained weights laid out as Phi-3 and as Aquila must quantize as well as Llama.

python -m benchmarks.layouts TEXTS
"""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.running import WORK, build, conclude, print_table
from stand_ins.layouts import write_weights
from stand_ins.planting import FOUR_BIT_TYPES
from stand_ins.sources import SMALL_MODEL, fetch_model, open_source

TARGETS = {kind: {"format": kind, "type": name} for kind, name in FOUR_BIT_TYPES.items()}


def main(texts: str) -> None:
    work = WORK / "layouts"
    shutil.rmtree(work, ignore_errors=True)
    original = fetch_model(SMALL_MODEL)
    sources = {"llama": original}
    for family in ("phi3", "aquila"):
        sources[family] = folder = (work / f"{family}-source").resolve()
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        config = json.loads((original / "config.json").read_bytes()) | {"model_type": family}
        (folder / "config.json").write_text(json.dumps(config))
        write_weights(folder, open_source(original, "original").weight, pickled=family == "aquila")

    recipe = {
        section: {"text": str(Path(texts, f"wikitext-{use}.txt").resolve()), "samples": 4}
        for section, use in (("calibration", "calibration"), ("validation", "eval"))
    }
    results = {
        family: build(work / family, recipe | {"source": str(folder), "targets": TARGETS})[0]
        for family, folder in sources.items()
    }
    rows = [
        (family, *(f"{r['kld']:.4f}" for r in records.values()))
        for family, records in results.items()
    ]
    print_table(("Layout", *TARGETS), rows)
    conclude(
        {
            f"{family} to {kind} passes, within 5% of Llama's KLD": record["passed"]
            and abs(record["kld"] / results["llama"][kind]["kld"] - 1) <= 0.05
            for family in ("phi3", "aquila")
            for kind, record in results[family].items()
        }
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

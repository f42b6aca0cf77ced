"""The memory that each method takes on SmolLM2-1.7B: python -m benchmarks.large TEXTS"""

import shutil
import sys
from pathlib import Path

from benchmarks.running import WORK, build, conclude, print_table

SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TYPES = {"gguf": "Q4_K_M", "onnx": "int4", "openvino": "int4"}
MOST_BYTES = {"rtn": 3.4e9, "gptq": 5e9}
# With gptq, ONNX and OpenVINO differ from GGUF only in their writers and engines, so little text
# will do. Nor does an engine's memory depend on how many windows it scores.
BUILDS = (
    *(("rtn", [kind], 1) for kind in TYPES),
    ("gptq", ["gguf"], 64),
    ("gptq", ["onnx", "openvino"], 2),
)


def main(texts: str) -> None:
    work, rows, goals = WORK / "large", [], {}
    shutil.rmtree(work, ignore_errors=True)
    calibration, scoring = (
        str(Path(texts, f"wikitext-{use}.txt").resolve()) for use in ("calibration", "eval")
    )
    for method, kinds, samples in BUILDS:
        recipe = {
            "source": SOURCE,
            "calibration": {"text": calibration, "samples": samples},
            "validation": {"text": scoring, "samples": 1},
            "targets": {k: {"format": k, "type": TYPES[k], "method": method} for k in kinds},
        }
        records, run = build(work / f"{method}-{kinds[0]}", recipe)
        name, most = f"{method} to {', '.join(kinds)}", MOST_BYTES[method]
        rows.append((name, f"{run.peak_bytes / 1e9:.2f}"))
        goals[f"{name}: under {most / 1e9} GB"] = run.peak_bytes < most
        goals[f"{name}: passes"] = all(record["passed"] for record in records.values())
    print_table(("Build", "Peak GB"), rows)
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])

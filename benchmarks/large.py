"""Measure the memory that each method takes on SmolLM2-1.7B.

python -m benchmarks.large TEXTS
"""

import shutil
import sys
from pathlib import Path

from benchmarks.running import WORK, build, conclude, print_table

SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TYPES = {"gguf": "Q4_K_M", "onnx": "int4", "openvino": "int4"}
MAX_BYTES = {"rtn": 3.4e9, "gptq": 5e9}
# With gptq, ONNX and OpenVINO differ from GGUF only in their writers and engines, so little text
# will do. Nor does an engine's memory depend on how many sequences it scores.
BUILDS = (
    *(("rtn", [format_name], 1) for format_name in TYPES),
    ("gptq", ["gguf"], 64),
    ("gptq", ["onnx", "openvino"], 2),
)


def main(texts: str) -> None:
    work = WORK / "large"
    rows, goals = [], {}
    shutil.rmtree(work, ignore_errors=True)
    calibration, scoring = (
        str(Path(texts, f"wikitext-{use}.txt").resolve()) for use in ("calibration", "eval")
    )
    for method, formats, samples in BUILDS:
        recipe = {
            "source": SOURCE,
            "calibration": {"text": calibration, "samples": samples},
            "validation": {"text": scoring, "samples": 1},
            "targets": {f: {"format": f, "type": TYPES[f], "method": method} for f in formats},
        }
        records, run = build(work / f"{method}-{formats[0]}", recipe)
        name, limit = f"{method} to {', '.join(formats)}", MAX_BYTES[method]
        rows.append((name, f"{run.peak_bytes / 1e9:.2f}"))
        goals[f"{name}: under {limit / 1e9} GB"] = run.peak_bytes < limit
        goals[f"{name}: passes"] = all(record["passed"] for record in records.values())
    print_table(("Build", "Peak GB"), rows)
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""SmolLM2-1.7B: Q4_K_M against llama.cpp's, and the memory that each method takes.

python -m benchmarks.large TEXTS [SAMPLES], where SAMPLES windows of 512 calibrate both (default 64)
"""

import shutil
import sys
from pathlib import Path

from benchmarks.running import WORK, build, conclude, print_table, score, with_imatrix

SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TYPES = {"gguf": "Q4_K_M", "onnx": "int4", "openvino": "int4"}
MOST_BYTES = {"rtn": 3.4e9, "gptq": 5e9}
MOST_SHARE = 0.7


def main(texts: str, samples: str = "64") -> None:
    work = WORK / "large"
    shutil.rmtree(work, ignore_errors=True)
    calibration, scoring = (
        Path(texts, f"wikitext-{use}.txt").resolve() for use in ("calibration", "eval")
    )
    recipe = {
        "source": SOURCE,
        "calibration": {"text": str(calibration), "samples": int(samples)},
        "validation": {"text": str(scoring)},
    }

    def built(name: str, method: str, formats: list[str], windows: int) -> tuple[dict, float, int]:
        targets = {
            kind: {"format": kind, "type": TYPES[kind], "method": method} for kind in formats
        }
        flags = ("--set", f"validation.samples={windows}")
        records, result = build(work / name, recipe | {"targets": targets}, *flags)
        print(f"{name}: {result.seconds:.0f} s, {result.peak_bytes / 1e9:.2f} GB", flush=True)
        return records, result.seconds, result.peak_bytes

    # An engine's memory does not depend on how many windows it scores, so one does for most.
    runs = {("gptq", "gguf"): built("ours", "gptq", ["gguf"], 16)}
    ours = runs["gptq", "gguf"][0]["gguf"]
    floats, _ = build(
        work / "f16",
        recipe | {"targets": {"t": {"format": "gguf", "type": "f16"}}},
        "--no-validate",
    )
    path = work / "f16" / "Q4_K_M.gguf"
    seconds = with_imatrix(
        work / "f16" / floats["t"]["path"], "Q4_K_M", calibration, int(samples), path
    )
    peer = score(work, SOURCE, {"peer": path}, "--text", scoring)["peer"]
    print_table(
        ("Q4_K_M by", "Bytes", "KLD", "Perplexity", "Top-1", "Build s"),
        [
            (
                name,
                r["weight_bytes"],
                f"{r['kld']:.4f} ± {r['kld_stderr']:.4f}",
                f"{r['perplexity']:.3f}",
                f"{r['top1']:.1%}",
                f"{s:.0f}",
            )
            for name, r, s in (
                ("Quantkiln", ours, ours["build_seconds"]),
                ("llama.cpp", peer, seconds),
            )
        ],
    )

    runs |= {("rtn", kind): built(f"rtn-{kind}", "rtn", [kind], 1) for kind in TYPES}
    # These differ from the first build only in their writers and engines, so little text will do.
    recipe["calibration"] = {"text": str(calibration), "samples": 2}
    runs["gptq", "onnx, openvino"] = built("gptq", "gptq", ["onnx", "openvino"], 1)
    print_table(
        ("Method", "Format", "Peak GB"),
        [(*key, f"{run[2] / 1e9:.2f}") for key, run in runs.items()],
    )
    conclude(
        {
            f"KLD at most {MOST_SHARE} of llama.cpp's": ours["kld"] <= MOST_SHARE * peer["kld"],
            "no more bytes": ours["weight_bytes"] <= peer["weight_bytes"],
            "all pass": all(r["passed"] for run in runs.values() for r in run[0].values()),
            **{
                f"{method} to {kind} under {MOST_BYTES[method] / 1e9} GB": run[2]
                < MOST_BYTES[method]
                for (method, kind), run in runs.items()
            },
        }
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

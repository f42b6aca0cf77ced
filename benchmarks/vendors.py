"""Our files and the vendors' on SmolLM2-135M, built in one run and scored alike.

python -m benchmarks.vendors TEXTS, a folder with wikitext-calibration.txt and wikitext-eval.txt
"""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.running import (
    WORK,
    build,
    conclude,
    llama_cpp,
    print_table,
    run,
    score,
    with_imatrix,
)
from pipelines.hub import fetch_model
from pipelines.validation.reference import KINDS

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = {
    "gguf": {"format": "gguf", "type": "Q4_0"},
    "onnx": {"format": "onnx", "type": "int4", "group_size": 32, "symmetric": True},
    "openvino": {"format": "openvino", "type": "int4", "group_size": 32, "symmetric": True},
}
OTHER_METHODS = {method: OURS["onnx"] | {"method": method} for method in ("awq", "rtn")}
FLOATS = {
    "gguf": {"format": "gguf", "type": "f16"},
    "onnx": {"format": "onnx", "type": "fp32"},
    "openvino": {"format": "openvino", "type": "fp16"},
}
PEERS = {
    "gguf": "llama-quantize Q4_0, imatrix",
    "onnx": "onnxruntime-genai builder, k_quant_last",
    "openvino": "NNCF, ratio 0.8, group 64, AWQ, scale estimation",
}
MOST_BYTES = {"gguf": 91.9e6, "onnx": 103.2e6, "openvino": 98.0e6}
MOST_KLD = 0.072


def build_peers(
    work: Path, float_gguf: Path, text: Path
) -> tuple[dict[str, Path], dict[str, float]]:
    work.mkdir()
    paths = {"gguf": work / "Q4_0.gguf", "onnx": work / "onnx", "openvino": work / "openvino"}
    folder, _ = fetch_model(SOURCE, None)
    builder = (
        "onnxruntime_genai.models.builder",
        "-i",
        folder,
        "-o",
        paths["onnx"],
        "-c",
        work / "tmp",
    )
    options = ("-p", "int4", "-e", "cpu", "--extra_options", "algo_config=k_quant_last")
    return paths, {
        "gguf": with_imatrix(float_gguf, "Q4_0", text, 64, paths["gguf"]),
        "onnx": run(sys.executable, "-m", *builder, *options).seconds,
        "openvino": run(
            sys.executable, "-m", "benchmarks.peers", folder, text, paths["openvino"]
        ).seconds,
    }


def row(kind: str, made_by: str, record: dict[str, Any], seconds: float | None) -> list[str]:
    return [
        kind,
        made_by,
        f"{record['weight_bytes'] / 1e6:.2f}",
        f"{record['kld']:.4f} ± {record['kld_stderr']:.4f}",
        f"{record['perplexity']:.2f}",
        f"{record['top1']:.1%}",
        f"{record['tokens_per_second']:.0f}",
        f"{seconds:.0f}" if seconds else "",
    ]


def main(texts: str) -> None:
    work = WORK / "vendors"
    shutil.rmtree(work, ignore_errors=True)
    calibration, scoring = (
        Path(texts, f"wikitext-{use}.txt").resolve() for use in ("calibration", "eval")
    )
    wiki = {"source": SOURCE, "calibration": {"text": str(calibration)}}
    wiki["validation"] = {"text": str(scoring)}

    exact = {"validation": {"text": str(scoring), "engine_precision": "f32"}, "targets": FLOATS}
    floats, _ = build(work / "floats", wiki | exact)
    ours, _ = build(work / "ours", wiki | {"targets": OURS | OTHER_METHODS})
    default, _ = build(work / "default", {"source": SOURCE, "targets": OURS})
    paths, seconds = build_peers(
        work / "peers", work / "floats" / floats["gguf"]["path"], calibration
    )
    peers = score(work, SOURCE, paths, "--text", scoring)
    peers_by_kind = score(work, SOURCE, paths)
    windows = ("-f", scoring, "-c", 512, "--chunks", 16)
    printed = llama_cpp("perplexity", "-m", work / "ours" / ours["gguf"]["path"], *windows)
    (theirs,) = map(float, re.findall(r"PPL = ([\d.]+)", printed.output + printed.log))

    rows = []
    for kind, peer in PEERS.items():
        rows.append(row(kind, "Quantkiln, gptq", ours[kind], ours[kind]["build_seconds"]))
        rows.append(row(kind, peer, peers[kind], seconds[kind]))
    rows += [
        row("onnx", f"Quantkiln, {m}", ours[m], ours[m]["build_seconds"]) for m in OTHER_METHODS
    ]
    print_table(
        ("Format", "Made by", "MB", "KLD", "Perplexity", "Top-1", "Tokens/s", "Build s"), rows
    )
    print_table(
        ("Format", "Made by", *KINDS),
        [
            (kind, name, *(f"{records[kind]['kld_by_kind'][text]:.4f}" for text in KINDS))
            for kind in OURS
            for name, records in (("Quantkiln", default), ("vendor", peers_by_kind))
        ],
    )
    print_table(("Unquantized", "KLD"), [(kind, f"{r['kld']:.1e}") for kind, r in floats.items()])
    print(f"\nSource perplexity {ours['gguf']['validation']['source_perplexity']:.3f}.")
    print(
        f"Our GGUF: perplexity {ours['gguf']['perplexity']:.3f}; by llama-perplexity {theirs:.3f}."
    )

    goals = {}
    for kind, most in MOST_BYTES.items():
        mine, vendor = default[kind]["kld_by_kind"], peers_by_kind[kind]["kld_by_kind"]
        goals |= {
            f"{kind}: at most {most / 1e6} MB": ours[kind]["weight_bytes"] <= most,
            f"{kind}: KLD at most {MOST_KLD}": ours[kind]["kld"] <= MOST_KLD,
            f"{kind}: ahead on every kind of text": all(mine[k] < vendor[k] for k in KINDS),
            f"{kind}: unquantized KLD under 0.002": floats[kind]["kld"] < 0.002,
        }
    goals["awq beats rtn"] = ours["awq"]["kld"] < ours["rtn"]["kld"]
    goals["within 1% of llama-perplexity"] = abs(ours["gguf"]["perplexity"] / theirs - 1) < 0.01
    goals["all of ours pass"] = all(
        r["passed"] for b in (floats, ours, default) for r in b.values()
    )
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compare our files with other tools', at equal sizes, with the same calibration text and scoring.

python -m benchmarks.vendors TEXTS MODEL [--only CASE...] [--samples N] [--resume]

With --resume, the other tools' files are kept, and so are ours while our code is unchanged.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.comparison import (
    MODELS,
    Comparison,
    Entry,
    built,
    fastest_float_type,
    llama_cpp_quantizer,
    made,
)
from benchmarks.running import WORK, conclude, print_table
from benchmarks.scoring import (
    KINDS,
    LONG_CONTEXT,
    decoding_speeds,
    passes_checks,
    with_accuracy,
    with_klds,
)
from pipelines.store.hashes import build_version

ATTENTION = ("attn_q", "attn_k", "attn_output", "attn_v")
# A publisher's mix widens the embedding, attention and `ffn_down`. These are its types, and the
# narrower ones that it takes in turn until it fits the preset's size.
PUBLISHERS_MIXES = {
    "Q4_K_M": (
        dict.fromkeys(("ffn_gate", "ffn_up"), "Q4_K")
        | dict.fromkeys((*ATTENTION, "ffn_down"), "Q5_K")
        | dict.fromkeys(("token_embd", "attn_v"), "Q6_K"),
        [(kind, "IQ4_XS") for kind in ("ffn_gate", "ffn_up", "attn_q", "ffn_down")],
    ),
    "IQ2_M": (
        {"ffn_gate": "IQ2_S", "ffn_up": "IQ2_S", "ffn_down": "IQ3_XXS"}
        | dict.fromkeys(ATTENTION, "IQ4_XS")
        | dict.fromkeys(("token_embd", "attn_v"), "Q5_K"),
        [
            *((kind, "IQ2_XS") for kind in ("ffn_gate", "ffn_up")),
            *((kind, "IQ3_XXS") for kind in ("attn_q", "attn_output")),
            ("ffn_down", "IQ2_S"),
            *((kind, "IQ2_S") for kind in ("attn_q", "attn_k")),
        ],
    ),
}
TWO_BITS = "IQ2_M"
# Each case has a goal for our KLD on the worst kind of text, as a share of the first peer's.
# `best-N` is the size of TWO_BITS with `effort: best` on N tokens.
GOALS: dict[str, dict[str, float | None]] = {
    "3B": {"Q4_K_M": 0.6, "IQ2_M": 0.6, "onnx": 0.5, "openvino": 0.5, "best-131072": 0.53},
    "Granite": {"IQ2_M": 0.6, "best-32768": None, "best-131072": None, "best-524288": 0.48},
    "1.7B": dict.fromkeys(("Q4_K_M", "IQ2_M", "onnx", "openvino")),
    # Its rows of 576 weights take none of the types of the two presets.
    "135M": dict.fromkeys(("onnx", "openvino")),
}


def peer_files(setup: Comparison, case: str) -> Iterator[Entry]:
    """Yield the other tools' files of a format or of a GGUF preset. The first sets the size."""
    text = setup.checkpoint, setup.calibration_text, setup.samples
    if case == "onnx":
        yield made(setup, "olive", partial(peers.olive, *text)) | {"label": "Olive"}
    elif case == "openvino":
        yield made(setup, "nncf", partial(peers.nncf, *text)) | {"label": "NNCF"}
    else:
        quantize = llama_cpp_quantizer(setup, fastest_float_type(setup))
        preset = quantize(case, case)
        yield preset | {"label": f"llama.cpp, {case}"}
        size = Path(preset["path"]).stat().st_size
        mix = quantize(f"{case}-mix", case, *PUBLISHERS_MIXES[case], size)
        yield mix | {"label": "llama.cpp, a publisher's mix"}


def compare(setup: Comparison, case: str) -> list[Entry]:
    """Return our scored file, and then the peers'."""
    _, _, tokens = case.partition("best-")
    rival = TWO_BITS if tokens else case
    theirs = [with_klds(setup, entry) for entry in peer_files(setup, rival)]
    target = {"format": "gguf" if rival in PUBLISHERS_MIXES else rival, "size": theirs[0]["bytes"]}
    name, label = f"ours-{case}-{build_version()[:8]}", "**Quantkiln**"
    if tokens:
        ours = built(setup, name, target | {"effort": "best"}, distillation_tokens=int(tokens))
        label += f", `effort: best` on {int(tokens):,} tokens"
    else:
        ours = built(setup, name, target)
    entries = [with_klds(setup, ours) | {"label": label}, *theirs]
    return [with_accuracy(setup, each) for each in entries] if rival == TWO_BITS else entries


def worst_ratio(ours: Entry, theirs: Entry) -> float:
    return float(max(ours["klds"][kind] / theirs["klds"][kind] for kind in KINDS))


def print_case(entries: Sequence[Entry], speeds: Sequence[float]) -> None:
    ours = entries[0]
    columns: dict[str, Callable[[Entry], str]] = {
        "Made by": lambda e: e["label"],
        "MB": lambda e: f"{e['bytes'] / 1e6:,.1f}",
        **{kind.title(): partial(_kld, kind) for kind in KINDS},
        f"At {LONG_CONTEXT:,} tokens": lambda e: f"{e['long_kld']:#.3g}",
        "Ratio": lambda e: "" if e is ours else f"{worst_ratio(ours, e):.2f}",
        "Decoding": lambda e: f"{speeds[entries.index(e)]:.2f}",
        "Minutes": lambda e: f"{e['seconds'] / 60:.1f}",
    }
    if "accuracy" in ours:
        columns[f"Task (source: {ours['source_accuracy']:.1%})"] = lambda e: f"{e['accuracy']:.1%}"
    print_table(list(columns), ([cell(each) for cell in columns.values()] for each in entries))


def _kld(kind: str, entry: Entry) -> str:
    return f"{entry['klds'][kind]:#.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="has wikitext-eval.txt")
    parser.add_argument("model", choices=GOALS)
    parser.add_argument("--only", nargs="+", metavar="CASE", help="such as IQ2_M, or onnx")
    parser.add_argument("--samples", type=int, default=32, help="to calibrate each tool on")
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    args = parser.parse_args()
    limits, work = GOALS[args.model], WORK.resolve() / f"{args.model}-{args.samples}"
    if not limits.keys() >= set(args.only or ()):
        parser.error(f"the cases of {args.model} are {', '.join(limits)}")
    if not args.resume:
        shutil.rmtree(work, ignore_errors=True)
    setup = Comparison(MODELS[args.model], args.texts.resolve(), args.samples, work, varied=True)

    goals = {}
    for case in args.only or limits:
        ours, first, *_ = entries = compare(setup, case)
        print_case(entries, decoding_speeds(setup, entries))
        goals[f"{case}: our file passes validation"] = passes_checks(setup, ours)
        if limit := limits[case]:
            ratio = worst_ratio(ours, first)
            goals[f"{case}: {ratio:.3f} of the KLD of {first['label']} ≤ {limit}"] = ratio <= limit
    conclude(goals)


if __name__ == "__main__":
    main()

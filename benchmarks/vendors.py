"""Compare our files with other tools' on SmolLM2, at equal sizes and with the same scoring.

python -m benchmarks.vendors TEXTS MODEL [--samples N] [--resume]
"""

import argparse
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.comparison import (
    KINDS,
    OURS,
    Comparison,
    Entry,
    built,
    decoding_speeds,
    llama_cpp_quantizer,
    made,
    once,
    score_entry,
    with_config,
)
from benchmarks.report import Match, lowest_kld, plot, print_files, print_matches
from benchmarks.running import WORK, conclude, llama_cpp

INT4 = {"type": "int4", "group_size": 32, "symmetric": True}
AUTOROUND_STEPS = 50
# AutoRound counts bits in its own way. This many make a file of 91.9 MB.
AUTOROUND_BITS = 5.48
# Each of llama.cpp's presets has a mix by hand: its types, and the narrower ones that make it fit.
NARROWED = ("attn_q", "attn_k", "ffn_gate", "ffn_up", "ffn_down")
LARGE_MIXES = {
    "Q4_K_M": ({"*": "Q5_K", "token_embd": "Q6_K"}, [(kind, "IQ4_XS") for kind in NARROWED]),
    "Q3_K_M": ({"*": "IQ4_XS", "token_embd": "Q5_K"}, [(kind, "Q3_K") for kind in NARROWED]),
    "IQ2_M": (
        {"*": "IQ3_XXS", "attn_v": "IQ3_S", "token_embd": "IQ4_XS"},
        [(kind, "IQ2_XS" if kind.startswith("attn") else "IQ2_S") for kind in NARROWED],
    ),
    "IQ2_XXS": (
        {"*": "IQ2_XS", "attn_v": "IQ2_S", "attn_output": "IQ2_S", "token_embd": "IQ3_S"},
        [(kind, "IQ1_M" if kind.startswith("attn") else "IQ2_XXS") for kind in NARROWED],
    ),
}
Results = tuple[list[Entry], list[Match], dict[str, bool]]


def match(
    setup: Comparison, vendors: list[Entry], size: object, max_ratios: tuple[float, float]
) -> Match:
    """Build our two files of a size, and time their decoding against the vendor's usual and best.

    The usual file is the first of `vendors`.
    """
    kind = vendors[0]["format"]
    name, target = f"{kind}-{size}", {"format": kind, "size": size}
    same = score_entry(setup, built(setup, name, target, cold=kind == "gguf"), every_kind=False)
    own = score_entry(setup, built(setup, f"{name}-own", target, "own"))
    rivals = {e["name"]: e for e in (vendors[0], lowest_kld(vendors))}
    speeds = decoding_speeds(setup, [same, own, *rivals.values()])
    return Match(same, own, vendors, speeds, max_ratios)


def time_goal(what: str, seconds: float, theirs: float, limit: float) -> dict[str, bool]:
    ratio = seconds / theirs
    return {f"{what}: {seconds:.1f} s / {theirs:.1f} s = {ratio:.2f} ≤ {limit}": ratio <= limit}


def rtn_goal(setup: Comparison) -> dict[str, bool]:
    """Time `rtn` against llama.cpp, by the best of three runs each, since they take seconds."""

    def convert_and_quantize(folder: Path) -> peers.PeerFile:
        floats, first = peers.llama_convert(setup.checkpoint, folder / "float.gguf")
        path, second = peers.llama_quantize(floats, "Q4_0", folder / "Q4_0.gguf")
        floats.unlink()
        return path, first + second

    target = {"format": "gguf", "type": "Q4_0", "method": "rtn"}
    runs = [
        (
            built(setup, f"rtn-{i}", target, cold=True)["seconds"],
            made(setup, f"plain-{i}", ("gguf", "llama.cpp", ""), convert_and_quantize)["seconds"],
        )
        for i in range(3)
    ]
    ours, theirs = map(min, zip(*runs, strict=True))
    return time_goal("rtn to Q4_0", ours, theirs, 1)


def scaling_goal(setup: Comparison) -> dict[str, bool]:
    target = {"format": "gguf", "type": "Q4_0"}
    few, many = (
        built(replace(setup, samples=count), f"tokens-{count}", target, cold=True)
        for count in (16, 160)
    )
    peaks = f"{few['peak_bytes'] / 1e9:.2f} to {many['peak_bytes'] / 1e9:.2f} GB"
    return time_goal(f"16 to 160 samples, {peaks}", many["seconds"], few["seconds"], 10)


def measurement_goals(setup: Comparison, entry: Entry) -> dict[str, bool]:
    """Check the scoring itself, against `llama-perplexity` and on unquantized files."""

    def their_perplexity(_: Path) -> Entry:
        flags = ("-f", setup.scoring_text, "-c", peers.CONTEXT, "--chunks", 16)
        printed = llama_cpp("perplexity", "-m", entry["path"], *flags)
        (found,) = re.findall(r"PPL = ([\d.]+)", printed.output + printed.log)
        return {"perplexity": float(found)}

    ours, theirs = entry["perplexity"], once(setup, "perplexity", their_perplexity)["perplexity"]
    goals = {f"perplexity {ours:.3f}, llama.cpp's {theirs:.3f}": abs(ours / theirs - 1) < 0.01}
    for kind, floats in {"gguf": "f16", "onnx": "fp32", "openvino": "fp16"}.items():
        unquantized = built(setup, f"{kind}-float", {"format": kind, "type": floats})
        kld = score_entry(setup, unquantized, "--engine-precision", "f32", every_kind=False)["kld"]
        goals[f"{kind}, unquantized: KLD {kld:.0e} < 0.002"] = kld < 0.002
    return goals


def builder(setup: Comparison, name: str, *options: str) -> Entry:
    about, source = ("onnx", "genai builder", name), setup.checkpoint
    return made(setup, name, about, lambda f: peers.genai_builder(source, f, *options))


def nncf(setup: Comparison, name: str, settings: str, *options: str) -> Entry:
    about = ("openvino", "NNCF", f"ratio 0.8, group 64, {settings}")
    text = (setup.checkpoint, setup.calibration_text, setup.samples)
    return score_entry(setup, made(setup, name, about, lambda f: peers.nncf(*text, f, *options)))


def small_model(setup: Comparison) -> Results:
    """Compare on the 135M. Its rows of 576 take no K-quants, so presets use the older types."""
    source, quantize = setup.checkpoint, llama_cpp_quantizer(setup)
    text = (source, setup.calibration_text, setup.samples)
    on_wikipedia = partial(score_entry, setup, every_kind=False)

    fallbacks = [("attn_q", "IQ4_NL"), ("ffn_gate", "IQ4_NL"), ("ffn_up", "IQ4_NL")]
    mixes = [{"*": "Q5_0"}, {"*": "Q5_0", "ffn_down": "Q5_K", "token_embd": "Q5_1"}]
    ggufs = [
        *(quantize(preset, preset) for preset in ("Q4_0", "IQ4_NL")),
        *(quantize(f"mix-{i}", "Q5_0", mix, fallbacks, 91_900_000) for i, mix in enumerate(mixes)),
    ]
    matches = [match(setup, [score_entry(setup, e) for e in ggufs], "91.9MB", (0.33, 0.45))]
    fixed = on_wikipedia(built(setup, "fixed", {"format": "gguf", "type": "Q4_0"}, cold=True))
    goals = time_goal("size", matches[0].same_text["seconds"], ggufs[0]["seconds"], 2)
    goals |= time_goal("fixed type", fixed["seconds"], ggufs[0]["seconds"], 1.25)
    goals |= rtn_goal(setup) | scaling_goal(setup)

    def autoround(name: str, *bits: float) -> Entry:
        def make(folder: Path) -> peers.PeerFile:
            return peers.autoround(*text, folder, AUTOROUND_STEPS, *bits)

        about = ("gguf", "AutoRound", f"{name}, {AUTOROUND_STEPS} steps")
        return score_entry(setup, made(setup, f"autoround-{name}", about, make))

    onnx = score_entry(setup, builder(setup, "k_quant_last", "algo_config=k_quant_last"))
    matches.append(match(setup, [onnx], "103.2MB", (0.25, 0.33)))
    irs = [
        nncf(setup, "nncf", "AWQ, scale estimation"),
        nncf(setup, "nncf-gptq", "the same and GPTQ", "gptq"),
    ]
    matches.append(match(setup, irs, "98.0MB", (0.33, 0.45)))

    tuned = [autoround("Q4_0"), autoround("AutoScheme", AUTOROUND_BITS)]
    goals["ahead of AutoRound on every kind of text"] = all(
        kld < entry["klds"][kind]
        for entry in tuned
        for kind, kld in matches[0].own_text["klds"].items()
    )

    sizes = [("gguf", "82MB"), ("gguf", "105.4MB"), ("onnx", "86.4MB")]
    others = [
        *(built(setup, f"{kind}-{size}", {"format": kind, "size": size}) for kind, size in sizes),
        *(quantize(preset, preset) for preset in ("Q2_K", "Q4_K_S", "Q4_K_M")),
        builder(setup, "defaults"),
        *(built(setup, m, {"format": "onnx", **INT4, "method": m}) for m in ("awq", "rtn")),
    ]
    goals |= measurement_goals(setup, fixed)
    return [fixed, *tuned, *map(on_wikipedia, others)], matches, goals


def best_effort(setup: Comparison, rivals: Match, limit: float) -> tuple[Entry, dict[str, bool]]:
    size = rivals.vendors[0]["weight_bytes"]
    target = {"format": "gguf", "size": size, "effort": "best"}
    tuned = score_entry(setup, built(setup, f"gguf-{size}-best", target, "own"))
    ratio = max(rivals.ratio(tuned, kind) for kind in KINDS)
    return tuned, {f"{size / 1e6:.1f} MB, effort: best, {ratio:.3f} ≤ {limit}": ratio <= limit}


def llama_cpp_files(setup: Comparison, preset: str) -> list[Entry]:
    """Return llama.cpp's file of a preset, and a mix by hand of the same size."""
    quantize = llama_cpp_quantizer(setup)
    usual = score_entry(setup, quantize(preset, preset))
    by_hand = quantize(f"mix-{preset}", preset, *LARGE_MIXES[preset], usual["weight_bytes"])
    return [usual, score_entry(setup, by_hand)]


def untied_goal(setup: Comparison) -> tuple[list[Entry], dict[str, bool]]:
    setup = with_config(setup, "untied", tie_word_embeddings=False)
    usual = score_entry(setup, llama_cpp_quantizer(setup)("Q4_K_M", "Q4_K_M"))
    target = {"format": "gguf", "size": usual["weight_bytes"]}
    ours = score_entry(setup, built(setup, "ours", target, "own"))
    ratio = max(ours["klds"][kind] / usual["klds"][kind] for kind in KINDS)
    entries = [each | {"settings": f"untied, {each['settings']}"} for each in (ours, usual)]
    return entries, {f"untied, against Q4_K_M: {ratio:.3f} ≤ 0.65": ratio <= 0.65}


def large_model(setup: Comparison) -> Results:
    matches: list[Match] = []
    goals: dict[str, bool] = {}
    kld_limits, time_limits = (0.65, 0.55, 0.6, 0.6), (2, 2, 1, 1)
    for preset, limit, slowdown in zip(LARGE_MIXES, kld_limits, time_limits, strict=True):
        theirs = llama_cpp_files(setup, preset)
        matches.append(match(setup, theirs, theirs[0]["weight_bytes"], (limit, limit)))
        seconds = matches[-1].same_text["seconds"], theirs[0]["seconds"]
        goals |= time_goal(f"{preset}'s size", *seconds, slowdown)

    usual, target = matches[0].vendors[0], {"format": "gguf", "type": "Q4_K_M"}
    fixed = score_entry(setup, built(setup, "fixed", target, cold=True), every_kind=False)
    goals |= time_goal("fixed type", fixed["seconds"], usual["seconds"], 1.25) | rtn_goal(setup)
    ratio = fixed["kld"] / usual["kld"]
    goals[f"Q4_K_M against Q4_K_M: {ratio:.3f} ≤ 0.7"] = ratio <= 0.7
    others = [fixed]
    for rivals, limit in zip(matches, (0.5, 0.45, 0.45, 0.4), strict=True):
        tuned, goal = best_effort(setup, rivals, limit)
        others.append(tuned)
        goals |= goal
    onnx = score_entry(setup, builder(setup, "k_quant_last", "algo_config=k_quant_last"))
    for theirs in ([onnx], [nncf(setup, "nncf", "AWQ, scale estimation")]):
        matches.append(match(setup, theirs, theirs[0]["weight_bytes"], (0.5, 0.5)))
    entries, goal = untied_goal(setup)
    return others + entries, matches, goals | goal


MODELS = {"135M": small_model, "1.7B": large_model}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="has wikitext-calibration.txt, wikitext-eval.txt")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--samples", type=int, default=64, help="to calibrate each tool on")
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    args = parser.parse_args()
    name, work = f"SmolLM2-{args.model}-Instruct", WORK / f"{args.model}-{args.samples}"
    if not args.resume:
        shutil.rmtree(work, ignore_errors=True)
    setup = Comparison(f"HuggingFaceTB/{name}", args.texts.resolve(), args.samples, work)

    others, matches, goals = MODELS[args.model](setup)
    entries = [e for m in matches for e in (m.same_text, m.own_text, *m.vendors)] + others
    print_files(entries)
    goals = print_matches(matches) | goals
    goals["all of ours pass"] = all(e["passed"] for e in entries if e["tool"] == OURS)
    shown = [e for e in entries if e["tool"] != OURS or re.fullmatch(r"size: \S+", e["settings"])]
    plot(shown, name, work / "kld.png")
    print(f"\nThe plot is {work / 'kld.png'}.")
    conclude(goals)


if __name__ == "__main__":
    main()

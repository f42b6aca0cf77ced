"""Our files and the other tools' on SmolLM2, at equal bytes, built in one run and scored alike.

python -m benchmarks.vendors TEXTS MODEL [--samples N] [--resume]
"""

import argparse
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.contest import (
    KINDS,
    OURS,
    Contest,
    Entry,
    built,
    by_llama_cpp,
    decoding_speeds,
    made,
    once,
    scored,
    untied,
)
from benchmarks.report import Match, best, plot, print_files, print_matches
from benchmarks.running import WORK, conclude, llama_cpp

INT4 = {"type": "int4", "group_size": 32, "symmetric": True}
TUNING_STEPS = 50
# AutoRound counts bits in its own way. This many make a file of 91.9 MB.
AUTOROUND_BITS = 5.48
# For each of llama.cpp's presets, a mix by hand: its types, and what it narrows in order to fit.
SAVERS = ("attn_q", "attn_k", "ffn_gate", "ffn_up", "ffn_down")
LARGE_MIXES = {
    "Q4_K_M": ({"*": "Q5_K", "token_embd": "Q6_K"}, [(kind, "IQ4_XS") for kind in SAVERS]),
    "Q3_K_M": ({"*": "IQ4_XS", "token_embd": "Q5_K"}, [(kind, "Q3_K") for kind in SAVERS]),
    "IQ2_M": (
        {"*": "IQ3_XXS", "attn_v": "IQ3_S", "token_embd": "IQ4_XS"},
        [(kind, "IQ2_XS" if kind.startswith("attn") else "IQ2_S") for kind in SAVERS],
    ),
    "IQ2_XXS": (
        {"*": "IQ2_XS", "attn_v": "IQ2_S", "attn_output": "IQ2_S", "token_embd": "IQ3_S"},
        [(kind, "IQ1_M" if kind.startswith("attn") else "IQ2_XXS") for kind in SAVERS],
    ),
}
Results = tuple[list[Entry], list[Match], dict[str, bool]]


def match(
    contest: Contest, vendors: list[Entry], size: object, most_shares: tuple[float, float]
) -> Match:
    """Our decoding is timed against the vendor's first file, its usual one, and its best."""
    kind = vendors[0]["format"]
    name, target = f"{kind}-{size}", {"format": kind, "size": size}
    same = scored(contest, built(contest, name, target, cold=kind == "gguf"), every_kind=False)
    own = scored(contest, built(contest, f"{name}-own", target, "own"))
    rivals = {e["name"]: e for e in (vendors[0], best(vendors))}
    speeds = decoding_speeds(contest, [same, own, *rivals.values()])
    return Match(same, own, vendors, speeds, most_shares)


def time_goal(what: str, seconds: float, theirs: float, most: float) -> dict[str, bool]:
    ratio = seconds / theirs
    return {f"{what}: {seconds:.1f} s / {theirs:.1f} s = {ratio:.2f} ≤ {most}": ratio <= most}


def rtn_goal(contest: Contest) -> dict[str, bool]:
    """The best of three runs each, since these take seconds."""

    def convert_and_quantize(folder: Path) -> peers.Made:
        floats, first = peers.llama_convert(contest.checkpoint, folder / "float.gguf")
        path, second = peers.llama_quantize(floats, "Q4_0", folder / "Q4_0.gguf")
        floats.unlink()
        return path, first + second

    target = {"format": "gguf", "type": "Q4_0", "method": "rtn"}
    runs = [
        (
            built(contest, f"rtn-{i}", target, cold=True)["seconds"],
            made(contest, f"plain-{i}", ("gguf", "llama.cpp", ""), convert_and_quantize)["seconds"],
        )
        for i in range(3)
    ]
    ours, theirs = map(min, zip(*runs, strict=True))
    return time_goal("rtn to Q4_0", ours, theirs, 1)


def scaling_goal(contest: Contest) -> dict[str, bool]:
    target = {"format": "gguf", "type": "Q4_0"}
    few, many = (
        built(replace(contest, samples=count), f"tokens-{count}", target, cold=True)
        for count in (16, 160)
    )
    peaks = f"{few['peak_bytes'] / 1e9:.2f} to {many['peak_bytes'] / 1e9:.2f} GB"
    return time_goal(f"16 to 160 windows, {peaks}", many["seconds"], few["seconds"], 10)


def measurement_goals(contest: Contest, entry: Entry) -> dict[str, bool]:
    """Checks on the scoring itself."""

    def their_perplexity(_: Path) -> Entry:
        windows = ("-f", contest.scoring_text, "-c", peers.CONTEXT, "--chunks", 16)
        printed = llama_cpp("perplexity", "-m", entry["path"], *windows)
        (found,) = re.findall(r"PPL = ([\d.]+)", printed.output + printed.log)
        return {"perplexity": float(found)}

    ours, theirs = entry["perplexity"], once(contest, "perplexity", their_perplexity)["perplexity"]
    goals = {f"perplexity {ours:.3f}, llama.cpp's {theirs:.3f}": abs(ours / theirs - 1) < 0.01}
    for kind, floats in {"gguf": "f16", "onnx": "fp32", "openvino": "fp16"}.items():
        exact = built(contest, f"{kind}-float", {"format": kind, "type": floats})
        kld = scored(contest, exact, "--engine-precision", "f32", every_kind=False)["kld"]
        goals[f"{kind}, unquantized: KLD {kld:.0e} < 0.002"] = kld < 0.002
    return goals


def builder(contest: Contest, name: str, *options: str) -> Entry:
    about, source = ("onnx", "genai builder", name), contest.checkpoint
    return made(contest, name, about, lambda f: peers.genai_builder(source, f, *options))


def nncf(contest: Contest, name: str, settings: str, *options: str) -> Entry:
    about = ("openvino", "NNCF", f"ratio 0.8, group 64, {settings}")
    text = (contest.checkpoint, contest.calibration_text, contest.samples)
    return scored(contest, made(contest, name, about, lambda f: peers.nncf(*text, f, *options)))


def small_model(contest: Contest) -> Results:
    """Rows of 576 take no K-quants, so its presets are made of the older types."""
    source, quantized = contest.checkpoint, by_llama_cpp(contest)
    text = (source, contest.calibration_text, contest.samples)
    on_wikipedia = partial(scored, contest, every_kind=False)

    savings = [("attn_q", "IQ4_NL"), ("ffn_gate", "IQ4_NL"), ("ffn_up", "IQ4_NL")]
    mixes = [{"*": "Q5_0"}, {"*": "Q5_0", "ffn_down": "Q5_K", "token_embd": "Q5_1"}]
    ggufs = [
        *(quantized(preset, preset) for preset in ("Q4_0", "IQ4_NL")),
        *(quantized(f"mix-{i}", "Q5_0", mix, savings, 91_900_000) for i, mix in enumerate(mixes)),
    ]
    matches = [match(contest, [scored(contest, e) for e in ggufs], "91.9MB", (0.33, 0.45))]
    fixed = on_wikipedia(built(contest, "fixed", {"format": "gguf", "type": "Q4_0"}, cold=True))
    goals = time_goal("size", matches[0].same_text["seconds"], ggufs[0]["seconds"], 2)
    goals |= time_goal("fixed type", fixed["seconds"], ggufs[0]["seconds"], 1.25)
    goals |= rtn_goal(contest) | scaling_goal(contest)

    def autoround(name: str, *bits: float) -> Entry:
        about, how = ("gguf", "AutoRound", f"{name}, {TUNING_STEPS} steps"), (TUNING_STEPS, *bits)
        entry = made(contest, f"autoround-{name}", about, lambda f: peers.autoround(*text, f, *how))
        return scored(contest, entry)

    onnx = scored(contest, builder(contest, "k_quant_last", "algo_config=k_quant_last"))
    matches.append(match(contest, [onnx], "103.2MB", (0.25, 0.33)))
    irs = [
        nncf(contest, "nncf", "AWQ, scale estimation"),
        nncf(contest, "nncf-gptq", "the same and GPTQ", "gptq"),
    ]
    matches.append(match(contest, irs, "98.0MB", (0.33, 0.45)))

    tuned = [autoround("Q4_0"), autoround("AutoScheme", AUTOROUND_BITS)]
    goals["ahead of AutoRound on every kind of text"] = all(
        kld < entry["klds"][kind]
        for entry in tuned
        for kind, kld in matches[0].own_text["klds"].items()
    )

    sizes = [("gguf", "82MB"), ("gguf", "105.4MB"), ("onnx", "86.4MB")]
    others = [
        *(built(contest, f"{kind}-{size}", {"format": kind, "size": size}) for kind, size in sizes),
        *(quantized(preset, preset) for preset in ("Q2_K", "Q4_K_S", "Q4_K_M")),
        builder(contest, "defaults"),
        *(built(contest, m, {"format": "onnx", **INT4, "method": m}) for m in ("awq", "rtn")),
    ]
    goals |= measurement_goals(contest, fixed)
    return [fixed, *tuned, *map(on_wikipedia, others)], matches, goals


def best_effort(contest: Contest, rivals: Match, most: float) -> tuple[Entry, dict[str, bool]]:
    size = rivals.vendors[0]["weight_bytes"]
    target = {"format": "gguf", "size": size, "effort": "best"}
    tuned = scored(contest, built(contest, f"gguf-{size}-best", target, "own"))
    share = max(rivals.share(tuned, kind) for kind in KINDS)
    return tuned, {f"{size / 1e6:.1f} MB, effort: best, {share:.3f} ≤ {most}": share <= most}


def llama_cpps_files(contest: Contest, preset: str) -> list[Entry]:
    """The preset, and a mix by hand of its size."""
    quantized = by_llama_cpp(contest)
    usual = scored(contest, quantized(preset, preset))
    by_hand = quantized(f"mix-{preset}", preset, *LARGE_MIXES[preset], usual["weight_bytes"])
    return [usual, scored(contest, by_hand)]


def untied_goal(contest: Contest) -> tuple[list[Entry], dict[str, bool]]:
    contest = untied(contest)
    usual = scored(contest, by_llama_cpp(contest)("Q4_K_M", "Q4_K_M"))
    target = {"format": "gguf", "size": usual["weight_bytes"]}
    ours = scored(contest, built(contest, "ours", target, "own"))
    share = max(ours["klds"][kind] / usual["klds"][kind] for kind in KINDS)
    entries = [each | {"settings": f"untied, {each['settings']}"} for each in (ours, usual)]
    return entries, {f"untied, against Q4_K_M: {share:.3f} ≤ 0.65": share <= 0.65}


def large_model(contest: Contest) -> Results:
    matches: list[Match] = []
    goals: dict[str, bool] = {}
    for preset, most, slower in zip(LARGE_MIXES, (0.65, 0.55, 0.6, 0.6), (2, 2, 1, 1), strict=True):
        theirs = llama_cpps_files(contest, preset)
        matches.append(match(contest, theirs, theirs[0]["weight_bytes"], (most, most)))
        seconds = matches[-1].same_text["seconds"], theirs[0]["seconds"]
        goals |= time_goal(f"{preset}'s size", *seconds, slower)

    usual, target = matches[0].vendors[0], {"format": "gguf", "type": "Q4_K_M"}
    fixed = scored(contest, built(contest, "fixed", target, cold=True), every_kind=False)
    goals |= time_goal("fixed type", fixed["seconds"], usual["seconds"], 1.25) | rtn_goal(contest)
    share = fixed["kld"] / usual["kld"]
    goals[f"Q4_K_M against Q4_K_M: {share:.3f} ≤ 0.7"] = share <= 0.7
    others = [fixed]
    for rivals, most in zip(matches, (0.5, 0.45, 0.45, 0.4), strict=True):
        tuned, goal = best_effort(contest, rivals, most)
        others.append(tuned)
        goals |= goal
    onnx = scored(contest, builder(contest, "k_quant_last", "algo_config=k_quant_last"))
    for theirs in ([onnx], [nncf(contest, "nncf", "AWQ, scale estimation")]):
        matches.append(match(contest, theirs, theirs[0]["weight_bytes"], (0.5, 0.5)))
    entries, goal = untied_goal(contest)
    return others + entries, matches, goals | goal


MODELS = {"135M": small_model, "1.7B": large_model}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="has wikitext-calibration.txt, wikitext-eval.txt")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--samples", type=int, default=64, help="calibration windows, for all")
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    wanted = parser.parse_args()
    name, work = f"SmolLM2-{wanted.model}-Instruct", WORK / f"{wanted.model}-{wanted.samples}"
    if not wanted.resume:
        shutil.rmtree(work, ignore_errors=True)
    contest = Contest(f"HuggingFaceTB/{name}", wanted.texts.resolve(), wanted.samples, work)

    others, matches, goals = MODELS[wanted.model](contest)
    entries = [e for m in matches for e in (m.same_text, m.own_text, *m.vendors)] + others
    print_files(entries)
    goals = print_matches(matches) | goals
    goals["all of ours pass"] = all(e["passed"] for e in entries if e["maker"] == OURS)
    drawn = [e for e in entries if e["maker"] != OURS or re.fullmatch(r"size: \S+", e["settings"])]
    plot(drawn, name, work / "kld.png")
    print(f"\nThe plot is {work / 'kld.png'}.")
    conclude(goals)


if __name__ == "__main__":
    main()

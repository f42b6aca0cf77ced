"""Which files validation passes, on SmolLM2-135M: ours with a fault planted, and sound ones.

python -m benchmarks.faults TEXTS [--resume]
"""

import argparse
import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.contest import Contest, Entry, built, made, once
from benchmarks.running import WORK, conclude, print_table
from converters.registry import find_artifact
from pipelines.inputs.model import open_model
from pipelines.recipe.sections import SourceSettings, Validation
from pipelines.validation.artifact import validate_artifact
from pipelines.validation.reference import scoring_text, source_reference
from stand_ins.planting import FOUR_BIT_TYPES, Plant, header_faults, tensor_faults
from stand_ins.sources import SMALL_MODEL

CALIBRATION_WINDOWS = 8
DAMAGED_BLOCKS = (0, 15, 29)
# A fault must show without the scores' help, so little text is scored, and under no limit.
BRIEFLY = Validation(samples=1, context=256, max_kld=1e9, max_perplexity_ratio=1e300)
RTN = {"method": "rtn"}
OURS: dict[str, list[Entry]] = {
    "gguf": [
        *({"type": kind} | RTN for kind in ("f16", "Q8_0", "Q4_K_M", "Q4_0", "Q2_K")),
        *({"type": "Q4_0"}, {"size": "76MB"}),
    ],
    "onnx": [
        *({"type": "int8"} | RTN, {"type": "int4"} | RTN),
        {"type": "int4", "group_size": 128} | RTN,
        {"type": "int4", "provider": "dml", "symmetric": False} | RTN,
        {"type": "int4", "method": "awq", "group_size": 64},
    ],
    "openvino": [
        *({"type": "fp16"}, {"type": "int8"} | RTN, {"type": "int4"} | RTN, {"type": "int4"}),
        {"type": "int4", "method": "nncf", "group_size": 64},
    ],
}


def validated(contest: Contest, path: Path, wanted: Validation) -> Entry:
    model = open_model(SourceSettings(path=str(contest.checkpoint)), cache=contest.work / "cache")
    reference = source_reference(model, scoring_text(model.source, wanted))
    record = validate_artifact(path.name, find_artifact(path), reference, wanted)
    return record.plain() | {"failed": [c.name for c in record.checks if not c.passed]}


def ours(contest: Contest, kind: str, target: Entry) -> Entry:
    name = "-".join(map(str, (kind, *target.values())))
    return built(contest, name, {"format": kind} | target)


def vendors(contest: Contest) -> Iterator[Entry]:
    source = contest.checkpoint
    about = ("gguf", "llama.cpp", "the converter's")
    floats = made(contest, "converted", about, lambda f: peers.llama_convert(source, f / "a.gguf"))
    yield floats

    def quantize(preset: str, folder: Path) -> peers.Made:
        return peers.llama_quantize(Path(floats["path"]), preset, folder / "a.gguf")

    def build_onnx(options: tuple[str, ...], folder: Path) -> peers.Made:
        return peers.genai_builder(source, folder, *options)

    for preset in ("Q8_0", "Q4_K_M", "Q4_0", "Q2_K"):
        yield made(contest, preset, ("gguf", "llama.cpp", preset), partial(quantize, preset))
    for name, options in {"defaults": (), "k_quant_last": ("algo_config=k_quant_last",)}.items():
        yield made(contest, name, ("onnx", "genai builder", name), partial(build_onnx, options))
    text = (source, contest.calibration_text, contest.samples)
    about = ("openvino", "NNCF", "ratio 0.8, AWQ, scale estimation")
    yield made(contest, "nncf", about, lambda folder: peers.nncf(*text, folder))


def planted(contest: Contest, kind: str) -> dict[str, list[str]]:
    """The checks that each fault fails."""
    entry = ours(contest, kind, {"type": FOUR_BIT_TYPES[kind]} | RTN)
    sound = find_artifact(Path(entry["path"])).folder
    source = open_model(SourceSettings(path=str(contest.checkpoint))).source

    def attempt(plant: Plant, folder: Path) -> Entry:
        plant(copy := shutil.copytree(sound, folder / "copy"))
        record = validated(contest, copy, BRIEFLY)
        shutil.rmtree(copy)
        return record

    faults = tensor_faults(kind, source, DAMAGED_BLOCKS) | header_faults(kind, sound)
    return {
        name: once(contest, f"{kind} faults/{name.replace(':', '')}", partial(attempt, plant))[
            "failed"
        ]
        for name, plant in ({"nothing": lambda _: None} | faults).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="has wikitext-calibration.txt")
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    wanted, work = parser.parse_args(), WORK / "faults"
    if not wanted.resume:
        shutil.rmtree(work, ignore_errors=True)
    contest = Contest(SMALL_MODEL, wanted.texts.resolve(), CALIBRATION_WINDOWS, work)

    rows, goals = [], {}
    for kind in FOUR_BIT_TYPES:
        results = planted(contest, kind)
        goals[f"{kind} passes with nothing planted"] = not results.pop("nothing")
        for verb, count in Counter(name.split()[0] for name in results).items():
            failed = [checks for name, checks in results.items() if name.startswith(verb)]
            firsts = Counter(checks[0] for checks in failed if checks)
            by = ", ".join(f"{check} {times}" for check, times in firsts.most_common())
            rows.append((kind, verb, count, firsts.total(), by))
        missed = [name for name, checks in results.items() if not checks]
        goals[f"{kind}: all {len(results)} faults fail; missed: {missed}"] = not missed
    print_table(("Format", "Fault", "Planted", "Failed", "First by"), rows)

    def judge(entry: Entry) -> Entry:
        path, name = Path(entry["path"]), f"{entry['name']}/verdict"
        return entry | once(contest, name, lambda _: validated(contest, path, Validation()))

    entries = [ours(contest, kind, target) for kind, each in OURS.items() for target in each]
    sound = list(map(judge, [*entries, *vendors(contest)]))
    shown = ("format", "maker", "settings", "kld", "failed")
    print_table([key.capitalize() for key in shown], ([e[key] for key in shown] for e in sound))
    conclude(goals | {f"all {len(sound)} sound files pass": all(e["passed"] for e in sound)})


if __name__ == "__main__":
    main()

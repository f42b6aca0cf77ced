"""Checks on SmolLM2-135M that validation fails damaged files, and passes intact ones.

python -m benchmarks.faults TEXTS [--resume] [--only PATTERN] [--samples N]
"""

import argparse
import re
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.comparison import Comparison, Entry, built, made, once
from benchmarks.running import WORK, conclude, print_table
from converters.registry import find_artifact
from fixtures.faults import FOUR_BIT_TYPES, Fault, header_faults, row_faults, tensor_faults
from fixtures.lora import write_adapter
from fixtures.sources import SMALL_MODEL
from pipelines.inputs.model import Model, open_model
from pipelines.recipe.sections import SourceSettings, Validation
from pipelines.validation.artifact import validate_artifact
from pipelines.validation.fidelity.checks import readable_contents, weight_checks
from pipelines.validation.fidelity.inspection import inspect
from pipelines.validation.reference import scoring_text, source_reference

CALIBRATION_SAMPLES = 8
DAMAGED_BLOCKS = (0, 15, 29)
NO_LIMITS: Entry = {"max_kld": 1e9, "max_perplexity_ratio": 1e300}
# A fault must show without the scores' help, so little text is scored, and under no limit.
SHORT_VALIDATION = Validation(samples=1, context=256, **NO_LIMITS)
# These are intact, but a model this small loses more in them than the default limits allow.
TOO_COARSE = ("gguf-IQ1_S", "onnx-56MB-best", "openvino-int4--1-True")
RTN = {"method": "rtn"}
# The adapter changes each matrix by this share of its norm, a thirtieth of the error of 4 bits.
ADAPTER_SIZE = 0.003
FLOATS: dict[str, Entry] = {"gguf": {"type": "f16"} | RTN}
FLOATS |= {kind: {"type": "fp16"} for kind in ("onnx", "openvino")}
CALIBRATED: dict[str, list[Entry]] = {"gguf": [{"type": "Q4_0"}]}
OUR_TARGETS: dict[str, list[Entry]] = {
    "gguf": [
        *({"type": kind} | RTN for kind in ("f16", "Q8_0", "Q4_K_M", "Q4_0", "Q2_K")),
        *({"type": kind} for kind in ("Q4_0", "IQ1_S")),
        {"size": "76MB"},
    ],
    "onnx": [
        *({"type": kind} | RTN for kind in ("int8", "int4")),
        {"type": "int4", "group_size": 128} | RTN,
        {"type": "int4", "provider": "dml", "symmetric": False} | RTN,
        {"type": "int4", "method": "awq", "group_size": 64},
        {"size": "56MB", "effort": "best"},
    ],
    "openvino": [
        *({"type": kind} | RTN for kind in ("int8", "int4")),
        *({"type": kind} for kind in ("fp16", "int4")),
        {"type": "int4", "method": "nncf", "group_size": 64},
        {"type": "int4", "group_size": -1, "all_layers": True},
    ],
}


def load_model(comparison: Comparison) -> Model:
    return open_model(
        SourceSettings(path=str(comparison.checkpoint)), cache=comparison.work / "cache"
    )


def validate(comparison: Comparison, path: Path, settings: Validation) -> Entry:
    model = load_model(comparison)
    reference = source_reference(model, scoring_text(model.source, settings))
    record = validate_artifact(path.name, find_artifact(path), reference, settings)
    return record.plain() | {"failed": [c.name for c in record.checks if not c.passed]}


def check_weights(comparison: Comparison, path: Path) -> Entry:
    """Run only validation's checks of the weights, which need no engine."""
    source = load_model(comparison).source
    contents = readable_contents(find_artifact(path), source)
    checks = weight_checks(source, contents, inspect(source, contents, [], lambda: None))
    failed = {check.name: check.detail for check in checks if not check.passed}
    return {"failed": list(failed), "details": failed}


def four_bits(kind: str) -> Entry:
    return {"type": FOUR_BIT_TYPES[kind]} | RTN


def name_of(kind: str, target: Entry) -> str:
    return "-".join(map(str, (kind, *target.values())))


def build_target(comparison: Comparison, kind: str, target: Entry) -> Entry:
    return built(comparison, name_of(kind, target), {"format": kind} | target)


def intact_files(comparison: Comparison) -> dict[str, Callable[[], Entry]]:
    """Return, by name, a function that makes each intact file."""
    source = comparison.checkpoint

    def converted() -> Entry:
        return made(comparison, "converted", lambda f: peers.llama_convert(source, f / "a.gguf"))

    def quantize(preset: str, folder: Path) -> peers.PeerFile:
        return peers.llama_quantize(Path(converted()["path"]), preset, folder / "a.gguf")

    def build_onnx(options: tuple[str, ...], folder: Path) -> peers.PeerFile:
        return peers.genai_builder(source, folder, *options)

    files: dict[str, Callable[[], Entry]] = {
        name_of(kind, target): partial(build_target, comparison, kind, target)
        for kind, targets in OUR_TARGETS.items()
        for target in targets
    }
    files["converted"] = converted
    for preset in ("Q8_0", "Q4_K_M", "Q4_0", "Q2_K"):
        files[preset] = partial(made, comparison, preset, partial(quantize, preset))
    for name, options in {"defaults": (), "k_quant_last": ("algo_config=k_quant_last",)}.items():
        files[name] = partial(made, comparison, name, partial(build_onnx, options))
    text = (source, comparison.calibration_text, comparison.samples)
    return files | {"nncf": partial(made, comparison, "nncf", partial(peers.nncf, *text))}


def with_adapter(comparison: Comparison) -> Comparison:
    def step(folder: Path) -> Entry:
        base = comparison.checkpoint
        write_adapter(folder, base, load_model(comparison).source, ADAPTER_SIZE)
        return {"path": str(folder.resolve())}

    adapter = once(comparison, "adapter", step)["path"]
    return replace(comparison, source=adapter, work=comparison.work / "merged")


def fault_trials(comparison: Comparison, kind: str) -> dict[str, Callable[[Path], Entry]]:
    """Return, by name, a function that injects each fault and returns the checks that fail."""
    intact = find_artifact(Path(build_target(comparison, kind, four_bits(kind))["path"])).folder
    source = load_model(comparison).source

    def attempt(
        inject: Fault, evaluate: Callable[[Comparison, Path], Entry], folder: Path
    ) -> Entry:
        inject(copy := shutil.copytree(intact, folder / "copy"))
        record = evaluate(comparison, copy)
        shutil.rmtree(copy)
        return record

    def without_adapter(target: Entry, _: Path) -> Entry:
        path = Path(build_target(comparison, kind, target)["path"])
        return check_weights(with_adapter(comparison), path)

    validate_briefly = partial(validate, settings=SHORT_VALIDATION)
    in_weights = tensor_faults(kind, source, DAMAGED_BLOCKS)
    in_weights |= row_faults(kind, source, DAMAGED_BLOCKS)
    in_header: dict[str, Fault] = {"nothing": lambda _: None} | header_faults(kind, intact)
    return {
        **{name: partial(attempt, inject, validate_briefly) for name, inject in in_header.items()},
        **{name: partial(attempt, inject, check_weights) for name, inject in in_weights.items()},
        **{
            f"adapter-missing {name_of(kind, target)}": partial(without_adapter, target)
            for target in (FLOATS[kind], four_bits(kind), *CALIBRATED.get(kind, ()))
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="has wikitext-calibration.txt")
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    parser.add_argument(
        "--only", type=re.compile, default="", help="run the steps whose names match this pattern"
    )
    parser.add_argument(
        "--samples", type=int, default=Validation().samples, help="to score each intact file on"
    )
    args, work = parser.parse_args(), WORK / "faults"
    if not args.resume:
        shutil.rmtree(work, ignore_errors=True)
    comparison = Comparison(SMALL_MODEL, args.texts.resolve(), CALIBRATION_SAMPLES, work)

    rows, goals = [], {}
    for kind in FOUR_BIT_TYPES:
        results = {
            name: once(comparison, step, attempt)["failed"]
            for name, attempt in fault_trials(comparison, kind).items()
            if args.only.search(step := f"{kind} faults/{name.replace(':', '')}")
        }
        if "nothing" in results:
            goals[f"{kind} passes with no fault"] = not results.pop("nothing")
        for verb, count in Counter(name.split()[0] for name in results).items():
            failed = [checks for name, checks in results.items() if name.startswith(verb)]
            firsts = Counter(checks[0] for checks in failed if checks)
            by = ", ".join(f"{check} {times}" for check, times in firsts.most_common())
            rows.append((kind, verb, count, firsts.total(), by))
        missed = [name for name, checks in results.items() if not checks]
        goals[f"{kind}: all {len(results)} faults fail; missed: {missed}"] = not missed
    print_table(("Format", "Fault", "Injected", "Failed", "First failed check"), rows)

    def evaluate(against: Comparison, entry: Entry) -> Entry:
        path, name = Path(entry["path"]), f"{entry['name']}/verdict"
        loosened = NO_LIMITS if entry["name"] in TOO_COARSE else {}
        limits = Validation(samples=args.samples, **loosened)
        return entry | once(against, name, lambda _: validate(against, path, limits))

    files = intact_files(comparison)
    chosen = [name for name in files if args.only.search(f"intact/{name}")]
    intact = [evaluate(comparison, files[name]()) for name in chosen]
    for kind in FOUR_BIT_TYPES:
        for target in (four_bits(kind), *CALIBRATED.get(kind, ())):
            if args.only.search(f"merged/{name_of(kind, target)}"):
                merged = with_adapter(comparison)
                entry = evaluate(merged, build_target(merged, kind, target))
                intact.append(entry | {"settings": f"{entry['settings']}, with the adapter"})
    shown = ("format", "tool", "settings", "kld", "failed")
    print_table([key.capitalize() for key in shown], ([e[key] for key in shown] for e in intact))
    conclude(goals | {f"all {len(intact)} intact files pass": all(e["passed"] for e in intact)})


if __name__ == "__main__":
    main()

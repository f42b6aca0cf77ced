"""Measure what smoothing gains on SmolLM2-135M, and what it costs a LoRA applied at run time.

python -m benchmarks.adapters TEXTS [--samples N] [--resume]
"""

import argparse
import shutil
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import peft
import torch
import transformers
from torch import Tensor

from benchmarks.comparison import Comparison, Entry, built, llama_cpp_quantizer, once
from benchmarks.running import WORK, conclude, print_table, target_records
from converters.files import read_text
from fixtures.lora import llama_cpp_logits, write_gguf_adapter
from fixtures.sources import SMALL_MODEL
from quantizers.model.kld import mean_kld

RANK, STEPS, LEARNING_RATE = 16, 40, 1e-3
TOKENS = 256
# This is the text of `max_kld`'s search. No file is calibrated or validated on it.
HELD_OUT = Path(__file__).parents[1] / "pipelines" / "validation" / "texts" / "search"
# Each target is paired with the llama.cpp preset that gives a file of its size.
TARGETS = [
    ({"type": "Q4_0"}, "Q4_0"),
    ({"size": "91.9MB"}, "IQ4_NL"),
    ({"type": "Q4_K_M"}, "Q4_K_M"),
    ({"type": "Q8_0"}, "Q8_0"),
]


def tokenize(setup: Comparison, text: str, count: int) -> Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(setup.checkpoint).encode(text)
    return torch.tensor(ids[: count * TOKENS]).view(count, TOKENS)


def float_model(setup: Comparison) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(setup.checkpoint, dtype="float32")


def train(setup: Comparison, folder: Path) -> Entry:
    """Train a LoRA on every projection, on upper-case text that follows the calibration text."""
    text = read_text(setup.calibration_text)[-8 * STEPS * TOKENS :].upper()
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(float_model(setup), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    for ids in tokenize(setup, text, STEPS).split(1):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder))
    return {"path": str(write_gguf_adapter(setup.checkpoint, folder, folder / "lora.gguf"))}


def kld(expected: Tensor, found: Tensor) -> float:
    return fmean(map(mean_kld, expected, found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="has wikitext-calibration.txt")
    parser.add_argument("--samples", type=int, default=8, help="for calibration, on both sides")
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    args = parser.parse_args()
    work = WORK / f"adapters-{args.samples}"
    if not args.resume:
        shutil.rmtree(work, ignore_errors=True)
    setup = Comparison(SMALL_MODEL, args.texts.resolve(), args.samples, work)
    adapter = Path(once(setup, "lora", partial(train, setup))["path"])
    texts = [read_text(path) for path in sorted(HELD_OUT.glob("*.txt"))]
    cased = [*texts, *(text.upper() for text in texts)]
    samples = torch.cat([tokenize(setup, text, 1) for text in cased])

    @cache
    @torch.no_grad()
    def reference(merged: bool) -> Tensor:
        model = float_model(setup)
        if merged:
            model = peft.PeftModel.from_pretrained(model, adapter.parent).merge_and_unload()
        return torch.cat([model(ids).logits for ids in samples.split(1)])

    def with_klds(entry: Entry) -> Entry:
        path = Path(entry["path"])

        def step(_: Path) -> Entry:
            return {
                "alone": kld(reference(False), llama_cpp_logits(path, samples, None)),
                "adapted": kld(reference(True), llama_cpp_logits(path, samples, adapter)),
            }

        return once(setup, f"{entry['name']}/score", step) | {"bytes": path.stat().st_size}

    adapter_effect = once(
        setup, "lora/score", lambda _: {"kld": kld(reference(True), reference(False))}
    )
    print(f"The adapter moves the model by a KLD of {adapter_effect['kld']:.3f}.", flush=True)
    quantize, rows, goals = llama_cpp_quantizer(setup), [], {}
    for keys, preset in TARGETS:
        name, target = "-".join(keys.values()), {"format": "gguf", **keys}
        default = built(setup, name, target)
        smoothed = target_records(work / name)["t"].get("smoothed", False)
        other = built(setup, f"{name}-other", target | {"smoothing": not smoothed})
        ours = {smoothed: with_klds(default), not smoothed: with_klds(other)}
        theirs = with_klds(quantize(f"llama.cpp-{preset}", preset))
        klds = [e[use] for use in ("alone", "adapted") for e in (ours[True], ours[False], theirs)]
        sizes = f"{ours[smoothed]['bytes'] / 1e6:.1f}, {theirs['bytes'] / 1e6:.1f}"
        rows.append([name, preset, sizes, smoothed, *(f"{each:.4f}" for each in klds)])
        goal = f"{name} with the adapter is no worse than llama.cpp's {preset}"
        goals[goal] = ours[smoothed]["adapted"] <= theirs["adapted"]
    files = ("smoothed", "unsmoothed", "llama.cpp")
    columns = [f"{use}, {file}" for use in ("Alone", "With the adapter") for file in files]
    print_table(("Ours", "llama.cpp's", "MB", "Smoothed by default", *columns), rows)
    conclude(goals)


if __name__ == "__main__":
    main()

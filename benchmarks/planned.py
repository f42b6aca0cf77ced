"""Compare the estimates of `plan` with what a build takes, on full-size random weights.

python -m benchmarks.planned FAMILIES [CASE...]

FAMILIES is as for `full_size`.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.running import WORK, build, conclude, print_table, quantkiln, write_recipe
from converters.config import read_config
from fixtures.faults import FOUR_BIT_TYPES
from fixtures.layouts import copy_published, random_checkpoint

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
FOUR_BLOCKS = {"num_hidden_layers": 4}
TYPES = FOUR_BIT_TYPES | {"gguf": "Q4_K_M"}
BY_RTN = {kind: {"format": kind, "type": name, "method": "rtn"} for kind, name in TYPES.items()}
BY_GPTQ = {"gguf": {"format": "gguf", "type": "Q4_K_M"}}


def last_block_full(others: str) -> dict[str, Any]:
    return FOUR_BLOCKS | {"layer_types": [*3 * [others], "full_attention"]}


GEMMA4 = last_block_full("sliding_attention") | {"vocab_size": 262208}  # as Gemma 3's tokenizer has
# A case is the published folders, the changes to their config, and the targets. A method holds one
# block at a time, so one block shows its memory.
CASES: dict[str, tuple[list[str], dict[str, Any], dict[str, Any]]] = {
    "8b-rtn": (["qwen3"], QWEN3_8B, BY_RTN),
    "8b-one-block-gptq": (["qwen3"], QWEN3_8B | {"num_hidden_layers": 1}, BY_GPTQ),
    "30b-four-blocks-rtn": (["qwen3", "qwen3-moe"], FOUR_BLOCKS, BY_RTN),
    "30b-four-blocks-gptq": (["qwen3", "qwen3-moe"], FOUR_BLOCKS, BY_GPTQ),
    "qwen3.5-27b-rtn": (["qwen3"], last_block_full("linear_attention"), BY_RTN),
    "qwen3.5-27b-gptq": (["qwen3"], last_block_full("linear_attention"), BY_GPTQ),
    "gemma4-31b-rtn": (["gemma3"], GEMMA4, BY_RTN),
    "gemma4-31b-gptq": (["gemma3"], GEMMA4, BY_GPTQ),
}
# These have no tokenizer of their own, so only their language model's config is taken.
CONFIGS = {"qwen3.5-27b": "next/qwen3.5-27b", "gemma4-31b": "next/gemma4-31b-nvfp4"}
MAX_BYTES, MAX_BYTES_OF_30B_DENSE = 8e9, 12e9


def measure(case: str, families: Path, goals: dict[str, bool]) -> list[tuple[object, ...]]:
    work = (WORK / "planned").resolve()
    folders, changes, targets = CASES[case]
    shutil.rmtree(work, ignore_errors=True)
    copy_published(work / "published", *(families / folder for folder in folders))
    if outer := CONFIGS.get(case.rpartition("-")[0]):
        values = {**read_config(families / outer).values["text_config"], "torch_dtype": "bfloat16"}
        values = {key: value for key, value in values.items() if not key.endswith("_token_id")}
        (work / "published" / "config.json").write_text(json.dumps(values), "utf-8")
    random_checkpoint(work / "source", work / "published", **changes)
    rows: list[tuple[object, ...]] = []
    for name, target in targets.items():
        recipe: dict[str, Any] = {"source": str(work / "source"), "targets": {name: target}}
        recipe["validation"] = {"samples": 1, "context": 32}
        path = write_recipe(work, recipe)
        plan = json.loads(quantkiln("plan", path, "--json", cache=work / "cache").output)
        planned = plan["targets"][name]
        memory = max(planned["building_memory_bytes"], planned["engine_memory_bytes"])
        records, run = build(work / "built", recipe)
        shutil.rmtree(work / "built")
        record, peak = records[name], run.peak_bytes
        print(run.log, run.output, flush=True)
        sizes = (f"{each['weight_bytes'] / 1e6:.1f}" for each in (planned, record))
        memories = f"{memory / 1e9:.2f}", f"{peak / 1e9:.2f}"
        seconds = f"{planned['building_seconds']:.0f}", f"{record['build_seconds']:.0f}"
        rows.append((case, name, *sizes, *memories, *seconds))
        print(*rows[-1], flush=True)
        size_ratio = planned["weight_bytes"] / record["weight_bytes"]
        goals[f"{case} {name}: passes"] = record["passed"]
        goals[f"{case} {name}: bytes within 1%"] = abs(size_ratio - 1) <= 0.01
        goals[f"{case} {name}: memory within 30%"] = abs(memory / peak - 1) <= 0.3
        limit = min(memory, MAX_BYTES_OF_30B_DENSE) if outer else MAX_BYTES
        goals[f"{case} {name}: under {limit / 1e9:.1f} GB"] = peak < limit
    shutil.rmtree(work)
    return rows


def main(families: str, *cases: str) -> None:
    goals: dict[str, bool] = {}
    rows = [row for case in cases or CASES for row in measure(case, Path(families), goals)]
    print_table(
        ("Model", "Format", "Planned MB", "MB", "Planned GB", "Peak GB", "Planned s", "s"), rows
    )
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])

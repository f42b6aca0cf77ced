"""Seconds to round a model's first block: python -m benchmarks.one_block RECIPE SOURCE TARGET"""

import sys
import time
from pathlib import Path

import torch

from converters.checkpoint.source import open_source
from pipelines.recipe_file import load_recipe
from pipelines.targets import plan_target
from quantizers import awq, gptq
from quantizers.products import fast_dtype


def main(name: str, folder: str, target_name: str) -> None:
    _, recipe = load_recipe(name, None, {})
    source, target = open_source(Path(folder), name), recipe.targets[target_name]
    shape = (recipe.calibration.samples, recipe.calibration.context)
    windows = torch.randint(
        source.tokenizer.size, shape, generator=torch.Generator().manual_seed(0)
    )
    grids = plan_target(source, target).grids
    method = {"awq": awq, "gptq": gptq}[target.method]
    started = time.monotonic()
    next(method.round_blocks(source.decoder, source.weight, grids, windows, fast_dtype()))
    print(f"{time.monotonic() - started:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

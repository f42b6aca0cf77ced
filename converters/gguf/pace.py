"""How long llama.cpp takes to decode a token on a CPU, which bytes alone do not tell."""

from collections.abc import Mapping
from math import prod

import numpy as np

from converters.checkpoint.source import Source
from converters.gguf.blocks import GRIDS, TYPE_NAMES
from converters.gguf.plan import preset_types
from converters.plan import Pace
from quantizers.grids import Grid

# Measured on two cores with AVX-512. The first four are repacked at load; the others are not.
PICOSECONDS_A_WEIGHT = (
    {"Q2_K": 17, "Q4_K": 19, "IQ4_NL": 19, "Q4_0": 20}
    | {"Q3_K": 25, "Q6_K": 28, "IQ4_XS": 29, "Q5_K": 30, "Q4_1": 30}
    | {"Q5_0": 33, "Q8_0": 33, "Q5_1": 34, "F16": 59}
)
PICOSECONDS_A_BLOCK = 45_000_000  # for all but its matrices
USUAL_PRESETS = ("Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "f16")
MOST_SLOWDOWN = 1.08


def pace(
    source: Source, rungs: Mapping[tuple[str, ...], Mapping[Grid | None, int]], fixed_bytes: int
) -> Pace:
    """A mix may be a little slower than the presets of about its size."""
    decoder = source.decoder
    multiplied = {name: prod(shape) for name, shape in decoder.matrices().items()}
    if not decoder.tied:
        multiplied["embedding"] = 0
    overhead = decoder.blocks * PICOSECONDS_A_BLOCK // len(rungs)
    times = {
        parts: {
            grid: PICOSECONDS_A_WEIGHT[TYPE_NAMES[grid] if grid else "F16"]
            * sum(multiplied[part] for part in parts)
            + overhead
            for grid in grids
        }
        for parts, grids in rungs.items()
    }

    def size_and_time(preset: str) -> tuple[int, int]:
        types = preset_types(source, preset)
        grids = {parts: GRIDS.get(types[parts[0]][2]) for parts in rungs}
        size, time = (sum(table[p][grid] for p, grid in grids.items()) for table in (rungs, times))
        return fixed_bytes + size, time

    sizes, usual = zip(*sorted(map(size_and_time, USUAL_PRESETS)), strict=True)
    return Pace(times, lambda size: MOST_SLOWDOWN * float(np.interp(size, sizes, usual)))

"""How long an engine takes to decode a token on a CPU, which bytes alone do not tell."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from converters.plan import Pace
from quantizers.decoder import Decoder
from quantizers.grids import Grid

PICOSECONDS_A_BLOCK = 45_000_000  # for all but its matrices
Grids = Mapping[str, Grid | None]


def pace(
    decoder: Decoder,
    rungs: Mapping[tuple[str, ...], Iterable[Grid | None]],
    picoseconds_a_weight: Callable[[Grid | None], int],
    usual_files: Iterable[tuple[int, Grids]],
    most_slowdown: float,
    dearest: float,
) -> Pace:
    """A mix is held to the speed of the vendor's usual files, given with their bytes."""
    multiplied = {name: prod(shape) for name, shape in decoder.matrices().items()}
    if not decoder.tied:
        multiplied["embedding"] = 0
    overhead = decoder.blocks * PICOSECONDS_A_BLOCK // len(rungs)

    def time(parts: tuple[str, ...], grid: Grid | None) -> int:
        return overhead + picoseconds_a_weight(grid) * sum(multiplied[part] for part in parts)

    times = {parts: {grid: time(parts, grid) for grid in grids} for parts, grids in rungs.items()}
    usual = sorted(
        (size, sum(time(p, grids.get(p[0])) for p in rungs)) for size, grids in usual_files
    )
    sizes, totals = zip(*usual, strict=True)
    return Pace(times, lambda size: most_slowdown * float(np.interp(size, sizes, totals)), dearest)

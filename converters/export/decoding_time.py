"""How long an engine takes to decode a token on a CPU, which bytes alone do not tell."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from converters.export.plan import DecodingTime
from quantizers.grids.grid import Grid
from quantizers.model.description import Decoder

PICOSECONDS_A_BLOCK = 45_000_000  # for all but its matrices
Grids = Mapping[str, Grid | None]


def decoding_time(
    decoder: Decoder,
    options: Mapping[tuple[str, ...], Iterable[Grid | None]],
    picoseconds_a_weight: Callable[[Grid | None], int],
    usual_files: Iterable[tuple[int, Grids]],
    most_slowdown: float,
    worth: float,
) -> DecodingTime:
    """A mix is held to the speed of the vendor's usual files, given with their bytes."""
    multiplied = {name: prod(shape) for name, shape in decoder.matrices().items()}
    for name in multiplied:
        if experts := decoder.experts_in(name):
            multiplied[name] = multiplied[name] // experts.count * experts.used
    if not decoder.tied:
        multiplied["embedding"] = 0
    overhead = len(decoder.blocks) * PICOSECONDS_A_BLOCK // len(options)

    def time(parts: tuple[str, ...], grid: Grid | None) -> int:
        return overhead + picoseconds_a_weight(grid) * sum(multiplied[part] for part in parts)

    times = {parts: {grid: time(parts, grid) for grid in grids} for parts, grids in options.items()}
    usual = sorted(
        (size, sum(time(p, grids.get(p[0])) for p in options)) for size, grids in usual_files
    )
    sizes, totals = zip(*usual, strict=True)
    return DecodingTime(
        times, lambda size: most_slowdown * float(np.interp(size, sizes, totals)), worth
    )

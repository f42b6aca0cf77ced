"""The size and speed of a GGUF file under every choice of types."""

from collections.abc import Mapping
from functools import partial
from math import prod

import gguf

from converters.checkpoint.source import Source
from converters.gguf.blocks import GRIDS, TYPE_NAMES
from converters.gguf.plan import file_tensors, preset_types
from converters.gguf.presets import PRESETS
from converters.gguf.writer import header_bytes, tensor_bytes
from converters.pace import Grids, pace
from converters.plan import Ladder
from quantizers.decoder import Decoder
from quantizers.grids import Grid

# Measured on two cores with AVX-512. The first four are repacked at load; the others are not.
PICOSECONDS_A_WEIGHT = (
    {"Q2_K": 17, "Q4_K": 19, "IQ4_NL": 19, "Q4_0": 20}
    | {"Q3_K": 25, "Q6_K": 28, "IQ4_XS": 29, "Q5_K": 30, "Q4_1": 30}
    | {"Q5_0": 33, "Q8_0": 33, "Q5_1": 34, "F16": 59}
)
USUAL_PRESETS = ("Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "f16")
MOST_SLOWDOWN, DEAREST = 1.08, 1.0


def ladder(source: Source) -> Ladder:
    shapes, fixed = source.decoder.shapes(), header_bytes(source)
    stored = partial(_stored_bytes, shapes)
    rungs: dict[tuple[str, ...], dict[Grid | None, int]] = {}
    for parts in file_tensors(source).values():
        match shapes[parts[0]]:
            case (_, columns):
                rungs[tuple(parts)] = {None: stored(parts, "F16")} | {
                    grid: stored(parts, kind)
                    for kind, grid in GRIDS.items()
                    if columns % (grid.nest or grid.width(columns)) == 0
                }
            case _:
                fixed += stored(parts, "F32")

    def preset_file(preset: str) -> tuple[int, Grids]:
        grids = {name: GRIDS.get(fits) for name, (*_, fits) in preset_types(source, preset).items()}
        return fixed + sum(sizes[grids[parts[0]]] for parts, sizes in rungs.items()), grids

    usual = map(preset_file, USUAL_PRESETS)
    speed = pace(source.decoder, rungs, _picoseconds, usual, MOST_SLOWDOWN, DEAREST)
    return Ladder(rungs, fixed, speed)


def file_bytes(source: Source, types: Mapping[str, str]) -> int:
    shapes, stacks = source.decoder.shapes(), file_tensors(source).values()
    sizes = (_stored_bytes(shapes, parts, types.get(parts[0], "F32")) for parts in stacks)
    return header_bytes(source) + sum(sizes)


def _stored_bytes(shapes: Mapping[str, tuple[int, ...]], parts: list[str], kind: str) -> int:
    size = sum(tensor_bytes(shapes[part], kind) for part in parts)
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def _picoseconds(grid: Grid | None) -> int:
    return PICOSECONDS_A_WEIGHT[TYPE_NAMES[grid] if grid else "F16"]


def nearest_preset(decoder: Decoder, grids: Mapping[str, Grid]) -> str:
    """A file must name one preset. A mix names that of its median weight's type."""
    sizes = {name: prod(shape) for name, shape in decoder.matrices().items()}
    types = {name: TYPE_NAMES[grids[name]] if name in grids else "F16" for name in sizes}
    below = 0
    for name in sorted(sizes, key=lambda name: tensor_bytes((256,), types[name])):
        below += sizes[name]
        if 2 * below >= sum(sizes.values()):
            break
    return [preset for preset, kind in PRESETS.items() if kind == types[name]][-1]

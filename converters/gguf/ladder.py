"""The size of a GGUF file under every choice of types."""

from collections.abc import Mapping
from math import prod

import gguf

from converters.checkpoint.source import Source
from converters.gguf.blocks import GRIDS, TYPE_NAMES
from converters.gguf.pace import pace
from converters.gguf.plan import file_tensors
from converters.gguf.presets import PRESETS
from converters.gguf.writer import header_bytes, tensor_bytes
from converters.plan import Ladder
from quantizers.decoder import Decoder
from quantizers.grids import Grid


def ladder(source: Source) -> Ladder:
    shapes, fixed = source.decoder.shapes(), header_bytes(source)

    def stored(parts: list[str], kind: str) -> int:
        size = sum(tensor_bytes(shapes[part], kind) for part in parts)
        return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT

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
    return Ladder(rungs, fixed, pace(source, rungs, fixed))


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

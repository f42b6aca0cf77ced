"""The size of an ONNX model under every choice of grids."""

from converters.onnx.graph import rotates_apart
from converters.onnx.plan import for_directml
from converters.plan import Ladder, integer_rungs, vector_elements
from quantizers.decoder import Decoder
from quantizers.grids import Grid, integer_grid

# Upper bounds on the graph's own bytes, padding included.
MODEL_BYTES = 4000
BLOCK_BYTES = 1500
ROTATION_BYTES = 500
TENSOR_BYTES = 260


def ladder(decoder: Decoder, group: int | None, symmetric: bool | None, provider: str) -> Ladder:
    grids = [
        integer_grid(bits, *rung) for bits in (4, 8) for rung in integer_rungs(group, symmetric)
    ]
    rungs: dict[tuple[str, ...], dict[Grid | None, int]] = {}
    for name, (rows, columns) in decoder.matrices().items():
        floats = 2 * rows * columns + 2 * TENSOR_BYTES
        fitting, copy = grids, 0
        if provider == "dml":
            fitting = list(filter(None, (for_directml(grid, columns) for grid in grids)))
            # It looks tokens up in a float16 table, whatever the head is.
            copy = floats if name == "embedding" else 0
        rungs[name,] = {None: floats} | {
            grid: copy + _matrix_bytes(rows, columns, grid, provider)
            for grid in fitting
            if not copy or decoder.tied
        }
    block = BLOCK_BYTES + ROTATION_BYTES * rotates_apart(decoder, provider)
    block += 3 * TENSOR_BYTES * decoder.qkv_bias
    vectors = vector_elements(decoder) * (4 if provider == "cpu" else 2)
    return Ladder(rungs, MODEL_BYTES + decoder.blocks * block + vectors)


def _matrix_bytes(rows: int, columns: int, grid: Grid, provider: str) -> int:
    width = grid.width(columns)
    groups = -(-columns // width)
    row = [groups * width * grid.bits // 8, 2 * groups]
    if grid.offset or provider == "dml":
        row.append(-(-groups * grid.bits // 8))
    return rows * sum(row) + TENSOR_BYTES * len(row)

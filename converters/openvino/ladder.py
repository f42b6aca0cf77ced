"""The size of an OpenVINO model under every choice of grids."""

from converters.openvino.plan import dividing_group
from converters.plan import Ladder, integer_rungs, vector_elements
from quantizers.decoder import Decoder
from quantizers.grids import Grid, integer_grid

# Upper bounds on the bytes of the XML.
MODEL_BYTES = 32000
BLOCK_BYTES = 47500
SHARING_BYTES = 5300
PARTIAL_ROTATION_BYTES = 9400
BIAS_BYTES = 3000
FLOAT_BYTES = 1200
SCALE_BYTES = 1250
GROUP_BYTES = 1000
ZERO_POINT_BYTES = 1400


def ladder(decoder: Decoder, group: int | None, symmetric: bool | None) -> Ladder:
    """A `group` of -1 is the whole row."""
    rungs: dict[tuple[str, ...], dict[Grid | None, int]] = {}
    for name, (rows, columns) in decoder.matrices().items():
        grids = []
        for wanted, is_symmetric in integer_rungs(group, symmetric):
            grids.append(integer_grid(8, None, is_symmetric))
            if wanted == -1:
                grids.append(integer_grid(4, None, is_symmetric))
            elif fitting := dividing_group(wanted, columns):
                grids.append(integer_grid(4, fitting, is_symmetric))
        rungs[name,] = {None: 2 * rows * columns + FLOAT_BYTES} | {
            grid: _matrix_bytes(rows, columns, grid) for grid in grids
        }
    block = (
        BLOCK_BYTES
        + SHARING_BYTES * (decoder.kv_heads < decoder.heads)
        + PARTIAL_ROTATION_BYTES * (decoder.rope.size < decoder.head_size)
        + BIAS_BYTES * decoder.qkv_bias
    )
    return Ladder(rungs, MODEL_BYTES + decoder.blocks * block + 4 * vector_elements(decoder))


def _matrix_bytes(rows: int, columns: int, grid: Grid) -> int:
    groups = rows * columns // grid.width(columns)
    size = rows * columns * grid.bits // 8 + FLOAT_BYTES + 2 * groups + SCALE_BYTES
    size += GROUP_BYTES if grid.group else 0
    return size + (groups * grid.bits // 8 + ZERO_POINT_BYTES if grid.offset else 0)

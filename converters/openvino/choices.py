"""The size of an OpenVINO model under every choice of grids."""

from collections.abc import Mapping

from converters.export.plan import Choices, integer_options, vector_elements
from converters.openvino import OpenVinoTarget
from converters.openvino.plan import fitted
from quantizers.grids.grid import Grid, integer_grid
from quantizers.model.description import Decoder

# Upper bounds on the bytes of the XML.
MODEL_BYTES = 32000
WINDOW_BYTES = 12000
BLOCK_BYTES = 47500
SHARING_BYTES = 5300
PARTIAL_ROTATION_BYTES = 9400
BIAS_BYTES = 3000
FLOAT_BYTES = 1200
SCALE_BYTES = 1250
GROUP_BYTES = 1000
ZERO_POINT_BYTES = 1400
USUAL_SHARE = 0.925  # of those bounds


def choices(decoder: Decoder, target: OpenVinoTarget) -> Choices:
    group, symmetric, device = target.group_size, target.symmetric, target.device
    if device == "npu" and symmetric is None:
        symmetric = True  # Intel's guide asks for that
    options: dict[tuple[str, ...], dict[Grid | None, int]] = {}
    for name, (rows, columns) in decoder.matrices().items():
        grids = []
        for wanted, is_symmetric in integer_options(group, symmetric):
            grids.append(integer_grid(8, None, is_symmetric))
            narrow = integer_grid(4, None if wanted == -1 else wanted, is_symmetric)
            if fitting := fitted(narrow, columns, device):
                grids.append(fitting)
        options[name,] = {g: _data_bytes(rows, columns, g) + _xml_bytes(g) for g in (None, *grids)}
    return Choices(options, _graph_bytes(decoder) + 4 * vector_elements(decoder))


def file_bytes(decoder: Decoder, grids: Mapping[str, Grid]) -> int:
    """As expected, where `choices` has a bound."""
    matrices = decoder.matrices().items()
    xml = _graph_bytes(decoder) + sum(_xml_bytes(grids.get(name)) for name, _ in matrices)
    data = sum(_data_bytes(rows, columns, grids.get(name)) for name, (rows, columns) in matrices)
    return int(USUAL_SHARE * xml) + data + 4 * vector_elements(decoder)


def _graph_bytes(decoder: Decoder) -> int:
    spec = decoder.typical
    block = BLOCK_BYTES + BIAS_BYTES * spec.qkv_bias + SHARING_BYTES * (spec.kv_heads < spec.heads)
    block += PARTIAL_ROTATION_BYTES * (spec.rope.size < spec.head_size)
    return MODEL_BYTES + WINDOW_BYTES * bool(spec.window) + len(decoder.blocks) * block


def _xml_bytes(grid: Grid | None) -> int:
    if not grid:
        return FLOAT_BYTES
    optional = GROUP_BYTES * bool(grid.group) + ZERO_POINT_BYTES * bool(grid.offset)
    return FLOAT_BYTES + SCALE_BYTES + optional


def _data_bytes(rows: int, columns: int, grid: Grid | None) -> int:
    if not grid:
        return 2 * rows * columns
    groups = rows * columns // grid.width(columns)
    zero_points = groups * grid.bits // 8 if grid.offset else 0
    return rows * columns * grid.bits // 8 + 2 * groups + zero_points

"""The size of an OpenVINO model under every choice of grids."""

from collections.abc import Mapping

from converters.export.modules import Modules, fused_with
from converters.export.plan import Choices, integer_options, vector_elements
from converters.openvino import OpenVinoTarget
from converters.openvino.plan import fitted
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.mlp import MLP
from quantizers.model.layers.moe import MoE
from quantizers.qtypes.qtype import QuantType, integer_qtype

# Upper bounds on the bytes of the XML.
MODEL_BYTES = 16000
MASK_BYTES = 10000
WINDOW_MASK_BYTES = 22000
ROPE_BYTES = 6000
FACTOR_BYTES = 1000  # a product with one number
BLOCK_BYTES = 32700
ROTATION_BYTES = 15600
PARTIAL_ROTATION_BYTES = 9400
REORDERING_BYTES = 2600
SHARING_BYTES = 5300
CAPPED_ATTENTION_BYTES = 7000
BIAS_BYTES = 1000
NORM_BYTES = 6250
EXPERTS_BYTES = 15000
FLOAT_BYTES = 1200
SPLIT_BYTES = 1000
SCALE_BYTES = 1250
GROUP_BYTES = 1000
ZERO_POINT_BYTES = 1400
USUAL_SHARE = 0.925  # of those bounds


def choices(decoder: Decoder, target: OpenVinoTarget, modules: Modules) -> Choices:
    """The matrices of a fused module are one constant, and so share a type."""
    group, symmetric, device = target.group_size, target.symmetric, target.device
    if device == "npu" and symmetric is None:
        symmetric = True  # Intel's guide asks for that
    options: dict[tuple[str, ...], dict[QuantType | None, int]] = {}
    for names, (rows, columns) in _constants(decoder, modules).items():
        qtypes = []
        for wanted, is_symmetric in integer_options(group, symmetric):
            qtypes.append(integer_qtype(8, None, is_symmetric))
            narrow = integer_qtype(4, None if wanted == -1 else wanted, is_symmetric)
            if fitting := fitted(narrow, columns, device):
                qtypes.append(fitting)
        options[names] = {
            g: _data_bytes(rows, columns, g) + _xml_bytes(names, g) for g in (None, *qtypes)
        }
    return Choices(options, _graph_bytes(decoder, modules) + 4 * vector_elements(decoder))


def file_bytes(decoder: Decoder, qtypes: Mapping[str, QuantType], modules: Modules) -> int:
    """As expected, where `choices` has a bound."""
    constants = _constants(decoder, modules)
    xml = _graph_bytes(decoder, modules)
    xml += sum(_xml_bytes(names, qtypes.get(names[0])) for names in constants)
    data = sum(_data_bytes(*shape, qtypes.get(names[0])) for names, shape in constants.items())
    return int(USUAL_SHARE * xml) + data + 4 * vector_elements(decoder)


def _constants(decoder: Decoder, modules: Modules) -> dict[tuple[str, ...], tuple[int, int]]:
    """Return the shape of each stored matrix, by the decoder's matrices that it holds."""
    shapes, fused = decoder.matrices(), fused_with(modules)
    stacks = dict.fromkeys(fused.get(name, (name,)) for name in shapes)
    return {names: (sum(shapes[n][0] for n in names), shapes[names[0]][1]) for names in stacks}


def _graph_bytes(decoder: Decoder, modules: Modules) -> int:
    windows = {layer.window for layer in decoder.layers(Attention)}
    masks = sum(WINDOW_MASK_BYTES if window else MASK_BYTES for window in windows)
    factors = (decoder.embedding_scale != 1) + (decoder.logit_divisor != 1)
    factors += 3 * bool(decoder.logit_cap)
    shared = MODEL_BYTES + masks + ROPE_BYTES * len(decoder.ropes) + FACTOR_BYTES * factors
    biases = decoder.shapes().keys() & {
        f"{names[0]}_bias" for names in _constants(decoder, modules)
    }
    blocks = map(_block_bytes, decoder.layers(Attention), decoder.layers(MLP))
    return shared + BIAS_BYTES * len(biases) + sum(blocks)


def _block_bytes(attention: Attention, mlp: MLP) -> int:
    sharing = SHARING_BYTES * (attention.kv_heads < attention.heads)
    return (
        BLOCK_BYTES
        + ROTATION_BYTES * bool(attention.rope.size)
        + PARTIAL_ROTATION_BYTES * (0 < attention.rope.size < attention.head_size)
        + REORDERING_BYTES * attention.rope.interleaved
        + (CAPPED_ATTENTION_BYTES if attention.score_cap else sharing)
        + NORM_BYTES * 2 * (attention.qk_norm + attention.post_norm)
        + FACTOR_BYTES * 2 * ((attention.residual_scale != 1) + attention.post_norm)
        + EXPERTS_BYTES * isinstance(mlp, MoE)
    )


def _xml_bytes(names: tuple[str, ...], qtype: QuantType | None) -> int:
    floats = FLOAT_BYTES + SPLIT_BYTES * (len(names) > 1)
    if not qtype:
        return floats
    optional = GROUP_BYTES * bool(qtype.group) + ZERO_POINT_BYTES * bool(qtype.offset)
    return floats + SCALE_BYTES + optional


def _data_bytes(rows: int, columns: int, qtype: QuantType | None) -> int:
    if not qtype:
        return 2 * rows * columns
    groups = rows * columns // qtype.width(columns)
    zero_points = groups * qtype.bits // 8 if qtype.offset else 0
    return rows * columns * qtype.bits // 8 + 2 * groups + zero_points

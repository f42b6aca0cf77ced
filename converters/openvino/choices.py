"""List the types that each matrix of an OpenVINO model may take, with their bytes."""

from collections.abc import Mapping

from converters.export.modules import Modules, fused_with
from converters.export.plan import Choices, Options, integer_options, scaling_ops, vector_elements
from converters.export.value_heads import group_span
from converters.openvino import OpenVinoTarget
from converters.openvino.plan import fit_qtype
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention, GatedDeltaNet, Layer, MoE
from quantizers.qtypes.qtype import QuantType, integer_qtype

# These are upper bounds on the bytes that parts of the graph take in the XML file.
MODEL_BYTES = 16000
MASK_BYTES = 10000
WINDOW_MASK_BYTES = 22000
ROPE_TABLE_BYTES = 6000
FACTOR_BYTES = 1000  # a multiplication by a scalar
BLOCK_BYTES = 32700
ROTATION_BYTES = 15600
PARTIAL_ROTATION_BYTES = 9400
REORDERING_BYTES = 2600
REPEAT_KV_BYTES = 5300
CAPPED_ATTENTION_BYTES = 7000
BIAS_BYTES = 1000
NORM_BYTES = 6250
EXPERTS_BYTES = 15000
SHARED_EXPERT_BYTES = 6000
OUTPUT_GATE_BYTES = 3500
DELTA_NET_BYTES = 57000
FLOAT_BYTES = 1200
SPLIT_BYTES = 1000
SCALE_BYTES = 1250
GROUP_BYTES = 1000
ZERO_POINT_BYTES = 1400
TYPICAL_FRACTION = 0.925  # the fraction of those bounds that a typical file takes


def choices(decoder: Decoder, target: OpenVinoTarget, modules: Modules) -> Choices:
    """List the options. The matrices of a fused module are one constant, so they share a type."""
    group, symmetric, device = target.group_size, target.symmetric, target.device
    if device == "npu" and symmetric is None:
        symmetric = True  # as Intel's guide for NPUs recommends
    options: Options = {}
    for names, (rows, columns) in _constants(decoder, modules).items():
        qtypes: list[QuantType | None] = [None]
        for size, is_symmetric in integer_options(group, symmetric):
            qtypes.append(integer_qtype(8, None, is_symmetric))
            int4 = integer_qtype(4, None if size == -1 else size, is_symmetric)
            if fitting := fit_qtype(int4, group_span(decoder, names[0], columns), device):
                qtypes.append(fitting)
        options[names] = {q: _data_bytes(rows, columns, q) + _xml_bytes(names, q) for q in qtypes}
    return Choices(options, _graph_bytes(decoder, modules) + 4 * vector_elements(decoder))


def file_bytes(decoder: Decoder, qtypes: Mapping[str, QuantType], modules: Modules) -> int:
    """Return the expected size of the model, whereas `choices` gives upper bounds."""
    constants = _constants(decoder, modules)
    xml = _graph_bytes(decoder, modules)
    xml += sum(_xml_bytes(names, qtypes.get(names[0])) for names in constants)
    data = sum(_data_bytes(*shape, qtypes.get(names[0])) for names, shape in constants.items())
    return int(TYPICAL_FRACTION * xml) + data + 4 * vector_elements(decoder)


def _constants(decoder: Decoder, modules: Modules) -> dict[tuple[str, ...], tuple[int, int]]:
    """Return the shape of each stored matrix, by the decoder's matrices that it holds."""
    shapes, fused = decoder.matrices(), fused_with(modules)
    stacks = dict.fromkeys(fused.get(name, (name,)) for name in shapes)
    return {names: (sum(shapes[n][0] for n in names), shapes[names[0]][1]) for names in stacks}


def _graph_bytes(decoder: Decoder, modules: Modules) -> int:
    windows = {layer.window for layer in decoder.layers(Attention)}
    masks = sum(WINDOW_MASK_BYTES if window else MASK_BYTES for window in windows)
    shared = MODEL_BYTES + masks + ROPE_TABLE_BYTES * len(decoder.ropes)
    shared += FACTOR_BYTES * scaling_ops(decoder)
    biases = {f"{names[0]}_bias" for names in _constants(decoder, modules)} & set(decoder.shapes())
    layers = BLOCK_BYTES * len(decoder.blocks) + sum(map(_feature_bytes, decoder.all_layers))
    return shared + BIAS_BYTES * len(biases) + layers


def _feature_bytes(layer: Layer) -> int:
    """Return the bytes that a layer takes beyond its share of BLOCK_BYTES."""
    # Each part's bytes are paired with the number of times that the layer has it.
    parts: list[tuple[int, int]] = [
        (NORM_BYTES, layer.post_norm),
        (FACTOR_BYTES, (layer.residual_scale != 1) + layer.post_norm + layer.output_scale),
        (DELTA_NET_BYTES, isinstance(layer, GatedDeltaNet)),
    ]
    if isinstance(layer, MoE):
        parts += [(EXPERTS_BYTES, 1), (SHARED_EXPERT_BYTES, layer.shared_expert)]
    if isinstance(layer, Attention):
        parts += [
            (ROTATION_BYTES, layer.rope.size > 0),
            (PARTIAL_ROTATION_BYTES, 0 < layer.rope.size < layer.head_size),
            (REORDERING_BYTES, layer.rope.interleaved),
            (CAPPED_ATTENTION_BYTES, bool(layer.score_cap)),
            (REPEAT_KV_BYTES, layer.kv_heads < layer.heads and not layer.score_cap),
            (NORM_BYTES, 2 * layer.qk_norm + layer.v_norm),
            (FACTOR_BYTES, 4 * bool(layer.temperature)),
            (OUTPUT_GATE_BYTES, layer.output_gate),
        ]
    return sum(size * count for size, count in parts)


def _xml_bytes(names: tuple[str, ...], qtype: QuantType | None) -> int:
    floats = FLOAT_BYTES + (SPLIT_BYTES if len(names) > 1 else 0)
    if not qtype:
        return floats
    optional = (GROUP_BYTES if qtype.group else 0) + (ZERO_POINT_BYTES if qtype.offset else 0)
    return floats + SCALE_BYTES + optional


def _data_bytes(rows: int, columns: int, qtype: QuantType | None) -> int:
    if not qtype:
        return 2 * rows * columns
    groups = rows * columns // qtype.width(columns)
    zero_points = groups * qtype.bits // 8 if qtype.offset else 0
    return rows * columns * qtype.bits // 8 + 2 * groups + zero_points

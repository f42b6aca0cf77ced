"""List the types that each matrix of an ONNX model may take, with their bytes and their speed."""

from collections.abc import Mapping
from math import prod

from converters.export.decoding_time import QuantTypes, decoding_time
from converters.export.plan import Choices, Options, integer_options, scaling_ops, vector_elements
from converters.export.value_heads import group_span
from converters.onnx import OnnxTarget
from converters.onnx.plan import fit_qtype, has_fp32_residual, needs_rope_nodes, needs_zero_points
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP_ROLES, Attention, GatedDeltaNet, Layer, MoE
from quantizers.model.names import in_block
from quantizers.qtypes.qtype import QuantType, integer_qtype

# These are upper bounds on the bytes that parts of the graph take, padding included.
MODEL_BYTES = 4000
BLOCK_BYTES = 1500
ROPE_NODE_BYTES = 500
ROPE_TABLE_BYTES = 1500
NODE_BYTES = 120
TENSOR_BYTES = 260
FLOAT_BYTES = 2 * TENSOR_BYTES
# These decoding times were measured on two cores with AVX-512. Each number of bits has one for
# groups of at most 32, one for groups of 64, and one for larger groups.
PICOSECONDS_PER_WEIGHT = {2: (35, 22, 16), 4: (34, 31, 26), 8: (60, 57, 44), 16: (140,) * 3}
# The CPU provider has 2-bit kernels for these group sizes, on AVX2, AVX-512 and ARM's dot products.
# It dequantizes any other 2-bit matrix for each token, which takes 200 times as long.
TWO_BIT_GROUPS = (32, 64, 128)
# Mixes run up to a tenth slower than these times predict.
MAX_SLOWDOWN, TIME_WORTH = 0.95, 4.0  # see `decoding_time`


def choices(decoder: Decoder, target: OnnxTarget) -> Choices:
    provider, schemes = target.provider, integer_options(target.group_size, target.symmetric)
    qtypes = [integer_qtype(bits, *scheme) for bits in (4, 8) for scheme in schemes]
    two_bit = [integer_qtype(2, group, sym) for group, sym in schemes if group in TWO_BIT_GROUPS]
    options: Options = {}
    for name, (rows, columns) in decoder.matrices().items():
        floats = 2 * rows * columns + FLOAT_BYTES
        fitting = [fit for q in qtypes if (fit := fit_qtype(q, decoder, name, columns, provider))]
        span = group_span(decoder, name, columns)
        if provider == "cpu" and in_block(name) and not decoder.experts_in(name):
            fitting += [qtype for qtype in two_bit if span % qtype.width(columns) == 0]
        # DirectML looks tokens up in a float16 table, so a quantized tied head is a second copy.
        copy = floats if (provider, name) == ("dml", "embedding") else 0
        options[name,] = {None: floats}
        for qtype in fitting if decoder.tied or not copy else ():
            options[name,][qtype] = copy + _matrix_bytes(name, rows, columns, qtype, provider)
    for index, (mixer, mlp) in enumerate(decoder.blocks):
        # If q, k and v have one type they are one matmul, which on a CPU is faster than three.
        if provider == "cpu" and isinstance(mixer, Attention):
            _share_type(options, tuple(f"{index}.{role}" for role in mixer.input_projections))
        if isinstance(mlp, MoE):
            _share_type(options, tuple(f"{index}.{role}" for role in MLP_ROLES))
    fixed = _fixed_bytes(decoder, provider)
    if provider != "cpu":
        return Choices(options, fixed)
    files = (_builder_file(decoder, *bits) for bits in ((4, 4), (4, 8), (8, 8), (16, 16)))
    speed = decoding_time(decoder, options, _picoseconds, files, MAX_SLOWDOWN, TIME_WORTH)
    return Choices(options, fixed, speed)


def _share_type(options: Options, names: tuple[str, ...]) -> None:
    """Replace the options of these matrices by options for all of them together."""
    apart = [options.pop((name,)) for name in names]
    options[names] = {qtype: sum(sizes[qtype] for sizes in apart) for qtype in apart[0]}


def file_bytes(decoder: Decoder, dtype: str, provider: str, qtypes: Mapping[str, QuantType]) -> int:
    """Return a close upper bound on the bytes of the graph and its data file."""
    size, width = _fixed_bytes(decoder, provider), 4 if dtype == "fp32" else 2
    for name, (rows, columns) in decoder.matrices().items():
        if name in qtypes:
            size += _matrix_bytes(name, rows, columns, qtypes[name], provider)
        if name not in qtypes or (provider, name) == ("dml", "embedding"):
            size += width * rows * columns + FLOAT_BYTES
    return size


def _fixed_bytes(decoder: Decoder, provider: str) -> int:
    """Return the bytes of all but the matrices."""
    block = BLOCK_BYTES + (ROPE_NODE_BYTES if needs_rope_nodes(decoder, provider) else 0)
    block += 13 * NODE_BYTES if has_fp32_residual(decoder, provider) else 0
    blocks = block * len(decoder.blocks) + sum(map(_feature_bytes, decoder.all_layers))
    tables = ROPE_TABLE_BYTES * len(decoder.ropes[1:])
    model = MODEL_BYTES + tables + NODE_BYTES * scaling_ops(decoder)
    return model + blocks + vector_elements(decoder) * (4 if provider == "cpu" else 2)


def _feature_bytes(layer: Layer) -> int:
    """Return the bytes that a layer's graph has beyond Llama's."""
    tensors, nodes = int(layer.post_norm), layer.post_norm + (layer.residual_scale != 1)
    tensors += sum(role.endswith("_bias") for role in layer.shapes())
    if isinstance(layer, Attention) and layer.qk_norm:
        tensors, nodes = tensors + 2, nodes + 7
    tensors, nodes = tensors + layer.output_scale, nodes + 3 * layer.output_scale
    if isinstance(layer, Attention) and layer.v_norm:
        nodes += 6 + 4 * layer.head_size // NODE_BYTES
    if isinstance(layer, Attention) and layer.temperature:
        nodes += 8
    if isinstance(layer, Attention) and layer.output_gate:
        nodes += 9
    if isinstance(layer, GatedDeltaNet):
        tensors, nodes = tensors + 5, nodes + 28
    if isinstance(layer, MoE) and layer.shared_expert:
        tensors, nodes = tensors + 1, nodes + 8
    if isinstance(layer, MoE):
        tensors, nodes = tensors + 1, nodes + (6 if layer.raw_routing_weights else 2)
    return TENSOR_BYTES * tensors + NODE_BYTES * nodes


def _builder_file(decoder: Decoder, block_bits: int, head_bits: int) -> tuple[int, QuantTypes]:
    """Return the size and the types of a file by onnxruntime-genai's model builder.

    It has groups of 32, whose float32 scales take one bit for each weight.
    """
    matrices = decoder.matrices()
    bits = {name: block_bits if in_block(name) else head_bits for name in matrices}
    size = sum(prod(shape) * (bits[name] + 1) // 8 for name, shape in matrices.items())
    return size, {name: integer_qtype(b, 32) for name, b in bits.items() if b < 16}


def _picoseconds(qtype: QuantType | None) -> int:
    group = (qtype and qtype.group) or 0
    return PICOSECONDS_PER_WEIGHT[qtype.bits if qtype else 16][(group > 32) + (group > 64)]


def _matrix_bytes(name: str, rows: int, columns: int, qtype: QuantType, provider: str) -> int:
    width = qtype.width(columns)
    groups = -(-columns // width)
    # These are the bytes in one row of the codes, the scales and perhaps the zero points.
    row = [groups * width * qtype.bits // 8, 2 * groups]
    if qtype.offset or needs_zero_points(name, provider):
        row.append(-(-groups * qtype.bits // 8))
    return rows * sum(row) + TENSOR_BYTES * len(row)

"""The size and speed of an ONNX model under every choice of grids."""

from collections.abc import Mapping
from math import prod

from converters.export.decoding_time import QuantTypes, decoding_time
from converters.export.plan import Choices, integer_options, vector_elements
from converters.onnx import OnnxTarget
from converters.onnx.plan import fitted, rotates_apart, states_zero_points, widens_stream
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.base import Layer
from quantizers.model.layers.mlp import MLP, MLP_ROLES
from quantizers.model.layers.moe import MoE
from quantizers.model.names import in_block
from quantizers.qtypes.qtype import QuantType, integer_qtype

# Upper bounds on the graph's own bytes, padding included.
MODEL_BYTES = 4000
BLOCK_BYTES = 1500
ROTATION_BYTES = 500
TABLES_BYTES = 1500
NODE_BYTES = 120
TENSOR_BYTES = 260
FLOAT_BYTES = 2 * TENSOR_BYTES
# On two cores with AVX-512, by bits, for groups of at most 32, of 64, and wider.
PICOSECONDS_A_WEIGHT = {2: (35, 22, 16), 4: (34, 31, 26), 8: (60, 57, 44), 16: (140,) * 3}
# The CPU has two-bit kernels for these, with AVX2, AVX-512 and ARM's dot products. It expands
# any other matrix for each token, which takes 200 times as long.
TWO_BIT_GROUPS = (32, 64, 128)
# Mixes run up to a tenth slower than these times predict.
MOST_SLOWDOWN, TIME_WORTH = 0.95, 4.0


def choices(decoder: Decoder, target: OnnxTarget) -> Choices:
    provider, kinds = target.provider, integer_options(target.group_size, target.symmetric)
    qtypes = [
        integer_qtype(bits, group, symmetric) for bits in (4, 8) for group, symmetric in kinds
    ]
    narrowest = [integer_qtype(2, *kind) for kind in kinds if kind[0] in TWO_BIT_GROUPS]
    options: dict[tuple[str, ...], dict[QuantType | None, int]] = {}
    for name, (rows, columns) in decoder.matrices().items():
        floats = 2 * rows * columns + FLOAT_BYTES
        fitting = [fit for g in qtypes if (fit := fitted(g, decoder, name, columns, provider))]
        if provider == "cpu" and in_block(name) and not decoder.experts_in(name):
            fitting += [qtype for qtype in narrowest if columns % qtype.width(columns) == 0]
        # DirectML looks tokens up in a float16 table, whatever the head is.
        copy = floats if (provider, name) == ("dml", "embedding") else 0
        options[name,] = {None: floats} | {
            qtype: copy + _matrix_bytes(name, rows, columns, qtype, provider)
            for qtype in fitting
            if not copy or decoder.tied
        }
    fixed = _fixed_bytes(decoder, provider)
    for index, mlp in enumerate(decoder.layers(MLP)):
        # On one grid, q, k and v are one product, which decodes faster than three on a CPU.
        sharing: list[tuple[str, ...]] = [("q", "k", "v")] * (provider == "cpu")
        sharing += [MLP_ROLES] * isinstance(mlp, MoE)
        for parts in sharing:
            names = tuple(f"{index}.{part}" for part in parts)
            each = [options.pop((name,)) for name in names]
            options[names] = {qtype: sum(sizes[qtype] for sizes in each) for qtype in each[0]}
    if provider != "cpu":
        return Choices(options, fixed)
    usual = (_builders_file(decoder, *bits) for bits in ((4, 4), (4, 8), (8, 8), (16, 16)))
    speed = decoding_time(decoder, options, _picoseconds, usual, MOST_SLOWDOWN, TIME_WORTH)
    return Choices(options, fixed, speed)


def file_bytes(decoder: Decoder, kind: str, provider: str, qtypes: Mapping[str, QuantType]) -> int:
    size, width = _fixed_bytes(decoder, provider), 4 if kind == "fp32" else 2
    for name, (rows, columns) in decoder.matrices().items():
        if name in qtypes:
            size += _matrix_bytes(name, rows, columns, qtypes[name], provider)
        if name not in qtypes or (provider, name) == ("dml", "embedding"):
            size += width * rows * columns + FLOAT_BYTES
    return size


def _fixed_bytes(decoder: Decoder, provider: str) -> int:
    block = BLOCK_BYTES + ROTATION_BYTES * rotates_apart(decoder, provider)
    block += 13 * NODE_BYTES * widens_stream(decoder, provider)
    blocks = block * len(decoder.blocks) + sum(map(_feature_bytes, decoder.all_layers))
    ends = (
        (decoder.embedding_scale != 1) + (decoder.logit_divisor != 1) + 3 * bool(decoder.logit_cap)
    )
    model = MODEL_BYTES + TABLES_BYTES * len(decoder.ropes[1:]) + NODE_BYTES * ends
    return model + blocks + vector_elements(decoder) * (4 if provider == "cpu" else 2)


def _feature_bytes(layer: Layer) -> int:
    """Return the bytes that a layer's graph has beyond Llama's."""
    tensors, nodes = int(layer.post_norm), layer.post_norm + (layer.residual_scale != 1)
    tensors += sum(role.endswith("_bias") for role in layer.shapes())
    if isinstance(layer, Attention) and layer.qk_norm:
        tensors, nodes = tensors + 2, nodes + 7
    if isinstance(layer, MoE):
        tensors, nodes = tensors + 1, nodes + (6 if layer.raw_routing_weights else 2)
    return TENSOR_BYTES * tensors + NODE_BYTES * nodes


def _builders_file(decoder: Decoder, block_bits: int, table_bits: int) -> tuple[int, QuantTypes]:
    """As onnxruntime-genai's builder makes them: groups of 32, whose scales take a bit a weight."""
    matrices = decoder.matrices()
    bits = {name: block_bits if in_block(name) else table_bits for name in matrices}
    size = sum(prod(shape) * (bits[name] + 1) // 8 for name, shape in matrices.items())
    return size, {name: integer_qtype(b, 32) for name, b in bits.items() if b < 16}


def _picoseconds(qtype: QuantType | None) -> int:
    group = (qtype and qtype.group) or 0
    return PICOSECONDS_A_WEIGHT[qtype.bits if qtype else 16][(group > 32) + (group > 64)]


def _matrix_bytes(name: str, rows: int, columns: int, qtype: QuantType, provider: str) -> int:
    width = qtype.width(columns)
    groups = -(-columns // width)
    row = [groups * width * qtype.bits // 8, 2 * groups]
    if qtype.offset or states_zero_points(name, provider):
        row.append(-(-groups * qtype.bits // 8))
    return rows * sum(row) + TENSOR_BYTES * len(row)

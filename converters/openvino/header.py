"""Read the settings in an OpenVINO graph: scales, softcaps, RoPE and sliding windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import openvino as ov
from numpy.typing import NDArray
from openvino._offline_transformations import paged_attention_transformation

from converters.openvino.constants import inputs_of, small_constant
from converters.openvino.engine import model_inputs
from converters.readback.header import (
    Fields,
    HeaderField,
    rope_fields,
    temperature_field,
    window_field,
)
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention, MoE
from quantizers.model.layers.gated_delta_net import L2_EPSILON
from quantizers.model.rope import Rope

ACTIVATIONS = {"Swish": "silu", "Sigmoid": "silu", "Relu": "relu", "Gelu": "gelu_pytorch_tanh"}
FUSED_ATTENTION = "ScaledDotProductAttention"
ROUTING = "ScatterElementsUpdate"  # gives the chosen experts their routing weights
# This is the index of the sliding window among the inputs of paged attention.
WINDOW_PORT = 10


@dataclass(frozen=True)
class AttentionNodes:
    qkv: Sequence[ov.Node]
    mask: Sequence[ov.Node]  # empty if it has none
    scale: float | None  # None if the graph computes it
    cap: float | None = None


def attention_at(node: ov.Node) -> AttentionNodes | None:
    """Return the attention that ends at this node, whether it is fused or written out."""
    op_type, inputs = node.get_type_name(), inputs_of(node)
    if op_type == FUSED_ATTENTION:
        return AttentionNodes(inputs[:3], inputs[3:4], _scalar(inputs[4]) if inputs[4:] else None)
    if op_type != "MatMul" or (probs := _scaled(inputs[0])[0]).get_type_name() != "Softmax":
        return None
    scores, *mask = inputs_of(inputs_of(probs)[0])
    matmul, scale, cap = _capped(scores)
    return AttentionNodes([*inputs_of(matmul), inputs[1]], mask, scale, cap)


def graph_fields(model: ov.Model, decoder: Decoder, context: int) -> Fields:
    nodes, layers = model.get_ordered_ops(), decoder.layers(Attention)
    attentions = list(filter(None, map(attention_at, nodes)))
    for node in nodes:
        yield from _node_fields(node, decoder)
    yield temperature_field(any(node.get_type_name() == "Log" for node in nodes), decoder)
    yield from _residual_fields(model, decoder)
    yield from _rope_fields(model, attentions, layers, context)
    for index, (attention, layer) in enumerate(zip(attentions, layers, strict=False)):
        if attention.scale is not None:
            yield HeaderField(f"block {index}: attention's scale", attention.scale, layer.scale)
        yield HeaderField(f"block {index}: attention's softcap", attention.cap, layer.score_cap)
    if any(node.get_type_name() == FUSED_ATTENTION for node in nodes):
        origin, windows = "paged attention", _paged_windows(model) if decoder.window else []
    else:
        origin, windows = "the mask", [_masked_window(each) for each in attentions]
    for index, (window, layer) in enumerate(zip(windows, layers, strict=False)):
        yield window_field(f"block {index}: {origin}", window, context, layer.window)


def _node_fields(node: ov.Node, decoder: Decoder) -> Fields:
    """Yield the settings of one node that are the same in all blocks."""
    op_type, origin = node.get_type_name(), f"{node.get_friendly_name()}: "
    if op_type == "Sqrt" and inputs_of(node)[0].get_type_name() == "Add":
        epsilon = _scalar(inputs_of(inputs_of(node)[0])[1])
        is_l2_norm = inputs_of(inputs_of(node)[0])[0].get_type_name() == "ReduceSum"
        expected_epsilon = L2_EPSILON if is_l2_norm else decoder.epsilon
        yield HeaderField(f"{origin}epsilon", epsilon, expected_epsilon)
    if op_type in ACTIVATIONS:
        activation = decoder.common(MLP, "activation")
        yield HeaderField(f"{origin}the activation", ACTIVATIONS[op_type], activation)
    if op_type == "TopK" and decoder.layers(MoE):
        used = _scalar(inputs_of(node)[1])
        yield HeaderField(f"{origin}the experts per token", used, decoder.common(MoE, "top_k"))
    if op_type == ROUTING and decoder.layers(MoE):
        raw = not _ancestors(inputs_of(node)[2:3], "ReduceSum")
        expected = decoder.common(MoE, "raw_routing_weights")
        yield HeaderField(f"{origin}whether routing weights are unnormalized", raw, expected)


def _residual_fields(model: ov.Model, decoder: Decoder) -> Fields:
    sums = [inputs_of(node) for node in model.get_ordered_ops() if is_residual_add(node)]
    yield HeaderField("the embedding's scale", _scaled(sums[0][0])[1], decoder.embedding_scale)
    for index, (_, update) in enumerate(sums):
        name = f"block {index // 2}: the residual scale"
        yield HeaderField(name, _scaled(update)[1], decoder.common(MLP, "residual_scale"))
    _, factor, cap = _capped(inputs_of(model.output("logits").get_node())[0])
    yield HeaderField("the logits' scale", factor, 1 / decoder.logit_divisor)
    yield HeaderField("the logits' softcap", cap, decoder.logit_cap)


def is_residual_add(node: ov.Node) -> bool:
    if node.get_type_name() != "Add" or node.get_output_partial_shape(0).rank != 3:
        return False
    computed = all(small_constant(side) is None for side in inputs_of(node))
    return computed and bool(node.get_element_type().is_real())


def _rope_fields(
    model: ov.Model, attentions: list[AttentionNodes], layers: list[Attention], context: int
) -> Fields:
    if not any(node.get_type_name() == "Cos" for node in model.get_ordered_ops()):
        raise ValueError("it does not compute RoPE from the positions")
    checked = set()
    for index, (attention, layer) in enumerate(zip(attentions, layers, strict=False)):
        origin = f"block {index}: "
        for role, node in zip("qk", attention.qkv, strict=False):
            tables = [*_ancestors([node], "Cos"), *_ancestors([node], "Sin")]
            yield HeaderField(f"{origin}{role} uses RoPE", bool(tables), bool(layer.rope.size))
            use = (layer.rope, *(table.get_name() for table in tables))
            if tables and layer.rope.size and use not in checked:
                checked.add(use)
                cos_sin = partial(_cos_sin, model, tables, layer.rope)
                yield from rope_fields(origin, layer.rope, context, cos_sin)


def _cos_sin(
    model: ov.Model, tables: Sequence[ov.Node], rope: Rope, length: int
) -> list[NDArray[Any]]:
    outputs = []
    for node in tables:
        (user, *_) = (port.get_node() for port in node.output(0).get_target_inputs())
        outputs.append((user if user.get_type_name() == "Multiply" else node).output(0))
    part = ov.Model(outputs, model.get_parameters())
    compiled = ov.Core().compile_model(part, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    inputs = model_inputs([0] * length, 0)
    results = compiled({port: inputs[port.get_any_name()] for port in compiled.inputs})
    return [table.reshape(length, -1)[1, : rope.size // 2] for table in results.values()]


def _paged_windows(model: ov.Model) -> list[int | None]:
    """Return the sliding windows of paged attention, which openvino-genai uses by default.

    It replaces the graph's attention, and the mask with it.
    """
    paged_attention_transformation(paged := model.clone())
    nodes = (n for n in paged.get_ordered_ops() if n.get_type_name() == "PagedAttentionExtension")
    windows = ov.Model([node.input_value(WINDOW_PORT) for node in nodes], [])
    request = ov.Core().compile_model(windows, "CPU").create_infer_request()
    request.infer({})
    return [int(tensor.data.item()) for tensor in request.output_tensors]


def _masked_window(attention: AttentionNodes) -> int | None:
    """Read the sliding window from the mask's comparison `key > query − window`."""
    for comparison in _ancestors(attention.mask, "Greater"):
        if offset := _scalar(inputs_of(inputs_of(comparison)[1])[-1]):
            return -int(offset)
    return None


def _ancestors(starts: Sequence[ov.Node], op_type: str) -> list[ov.Node]:
    """Return the nodes of a type that feed `starts` without passing through a matmul."""
    visited, pending = dict[str, ov.Node](), list(starts)
    while pending:
        node = pending.pop()
        if node.get_name() not in visited and node.get_type_name() not in ("MatMul", "ShapeOf"):
            visited[node.get_name()] = node
            pending += inputs_of(node)
    return [node for node in visited.values() if node.get_type_name() == op_type]


def _scalar(node: ov.Node) -> float | None:
    values = small_constant(node)
    return float(values.item()) if values is not None and values.size == 1 else None


def _scaled(node: ov.Node) -> tuple[ov.Node, float]:
    """Write the node as factor · x, and return x and the factor."""
    op_type, inputs = node.get_type_name(), inputs_of(node)
    if op_type in ("Reshape", "Convert"):
        return _scaled(inputs[0])
    if op_type in ("Multiply", "Divide") and (number := _scalar(inputs[1])):
        origin, factor = _scaled(inputs[0])
        return origin, factor * number if op_type == "Multiply" else factor / number
    return node, 1.0


def _capped(node: ov.Node) -> tuple[ov.Node, float, float | None]:
    """Write the node as cap · tanh(factor · x / cap) or factor · x. Return x, factor and cap."""
    inner, outer_factor = _scaled(node)
    if inner.get_type_name() != "Tanh":
        return inner, outer_factor, None
    origin, factor = _scaled(inputs_of(inner)[0])
    return origin, factor * outer_factor, outer_factor

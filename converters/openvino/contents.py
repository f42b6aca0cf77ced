"""Read back a model folder for openvino-genai."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import openvino as ov

from converters.checkpoint.source import Source
from converters.files import read_json
from converters.openvino import MODEL_FILE
from converters.openvino.constants import inputs_of, matrix, small_constant
from converters.openvino.delta_net import BETA_PORT, DECAY_PORT, VALUE_PORT
from converters.openvino.header import (
    ACTIVATIONS,
    ROUTING,
    attention_at,
    graph_fields,
    is_residual_add,
)
from converters.readback import header
from converters.readback.contents import Contents, folder_templates, plain_tensor
from converters.readback.roles import Op, identify_tensors


def read_contents(folder: Path, source: Source) -> Contents:
    decoder, config = source.decoder, read_json(folder / "config.json")
    context = config.get("max_position_embeddings") or config["seq_length"]
    model = ov.Core().read_model(folder / MODEL_FILE)
    nodes = model.get_ordered_ops()
    tensors = identify_tensors(decoder, list(_graph_ops(nodes, decoder.hidden)))
    fields = [*header.config_fields(folder, source), *graph_fields(model, decoder, context)]
    interleaved = not any(map(_is_rotate_half, nodes)) or any(map(_reorders_channels, nodes))
    contents = Contents(tensors, fields, context, folder_templates(folder))
    return contents.in_source_order(decoder, interleaved).with_our_value_order(decoder)


def _graph_ops(nodes: Sequence[ov.Node], hidden: int) -> Iterator[Op]:
    nearest: dict[str, frozenset[Op]] = {}
    for node in nodes:
        op: Op | None
        if attention := attention_at(node):
            op = Op("attention", [nearest[each.get_name()] for each in attention.qkv])
        else:
            inputs = [nearest[each.get_name()] for each in inputs_of(node)]
            op = _single_op(node, inputs, hidden)
        if op:
            yield op
            inputs = [frozenset([op])]
        passes = node.get_type_name() not in ("ShapeOf", ROUTING)
        nearest[node.get_name()] = frozenset().union(*inputs if passes else ())


def _single_op(node: ov.Node, inputs: Sequence[frozenset[Op]], hidden: int) -> Op | None:
    op_type = node.get_type_name()
    if op_type == "Gather" and (table := matrix(inputs_of(node)[0])):
        return Op("lookup", [], table)
    if not any(inputs):
        return None
    if op_type == "MatMul" and node.get_attributes()["transpose_b"] and not inputs[1]:
        return Op("matmul", inputs, matrix(inputs_of(node)[1]))
    if op_type == "Loop":
        return Op("recurrence", [inputs[port] for port in (VALUE_PORT, DECAY_PORT, BETA_PORT)])
    if op_type == "GroupConvolution" and (kernel := small_constant(inputs_of(node)[1])) is not None:
        return Op("conv", inputs, plain_tensor(kernel.reshape(len(kernel), -1)))
    if op_type in ACTIVATIONS:
        return Op("activation", inputs)
    if _is_rms_norm(node):
        width = node.get_output_partial_shape(0)[-1]
        ones = np.ones(width.get_length() if width.is_static else hidden)
        return Op("norm", inputs, plain_tensor(ones))
    if op_type in ("Add", "Multiply"):
        for vector in map(small_constant, inputs_of(node)):
            scales_stream = op_type == "Multiply" and any(map(is_residual_add, inputs_of(node)))
            if vector is not None and vector.size == 1 and scales_stream:
                return Op("output_scale", [inputs[0] | inputs[1]], plain_tensor(vector.ravel()))
            if vector is not None and vector.size > 1:
                values, sources = plain_tensor(vector.ravel()), inputs[0] | inputs[1]
                if op_type == "Multiply" and any(map(_is_rms_norm, inputs_of(node))):
                    (unweighted,) = sources
                    return Op("norm", unweighted.inputs, values)
                return Op("bias" if op_type == "Add" else "scale", [sources], values)
    return None


def _is_rms_norm(node: ov.Node) -> bool:
    """Return whether the node divides the hidden states by their root mean square."""
    sides = inputs_of(node) if node.get_type_name() in ("Multiply", "Divide") else []
    return any(map(_is_root, sides)) and all(small_constant(side) is None for side in sides)


def _is_root(node: ov.Node) -> bool:
    op_type = node.get_type_name()
    if op_type == "Divide" and small_constant(inputs_of(node)[0]) is not None:
        return _is_root(inputs_of(node)[1])
    return op_type == "Sqrt" or (op_type == "Power" and _is_root(inputs_of(node)[0]))


def _is_rotate_half(node: ov.Node) -> bool:
    """Return whether the node is `rotate_half`: the negated second half, then the first."""
    first = inputs_of(node)[0] if node.get_type_name() == "Concat" else None
    if first is None or first.get_type_name() != "Multiply":
        return False
    return bool(np.all(small_constant(inputs_of(first)[1]) == -1))


def _reorders_channels(node: ov.Node) -> bool:
    """Return whether the node reorders a head's interleaved pairs into halves before RoPE."""
    if node.get_type_name() != "Gather" or node.get_input_partial_shape(0).rank != 4:
        return False
    order = small_constant(inputs_of(node)[1])
    return order is not None and order.ravel()[:2].tolist() == [0, 2]

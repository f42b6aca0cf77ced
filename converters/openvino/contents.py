"""Reading back a folder for openvino-genai."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import openvino as ov

from converters.checkpoint.source import Source
from converters.files import read_json
from converters.openvino import MODEL_FILE
from converters.openvino.claims import ACTIVATIONS, ROUTING, attention_at, graph_claims
from converters.openvino.constants import inputs_of, matrix, small_constant
from converters.readback import header
from converters.readback.contents import Contents, folder_templates, in_source_order, plain_tensor
from converters.readback.roles import Step, named_tensors


def read_contents(folder: Path, source: Source) -> Contents:
    decoder, config = source.decoder, read_json(folder / "config.json")
    context = config.get("max_position_embeddings") or config["seq_length"]
    model = ov.Core().read_model(folder / MODEL_FILE)
    nodes = model.get_ordered_ops()
    tensors = named_tensors(decoder, list(_steps(nodes, decoder.hidden)))
    claims = [*header.config_claims(folder, source), *graph_claims(model, decoder, context)]
    interleaved = not any(map(_swaps_halves, nodes)) or any(map(_reorders_channels, nodes))
    ordered = in_source_order(decoder, tensors, interleaved)
    return Contents(ordered, claims, context, folder_templates(folder))


def _steps(nodes: Sequence[ov.Node], hidden: int) -> Iterator[Step]:
    nearest: dict[str, frozenset[Step]] = {}
    for node in nodes:
        step: Step | None
        if attention := attention_at(node):
            step = Step("attention", [nearest[each.get_name()] for each in attention.qkv])
        else:
            inputs = [nearest[each.get_name()] for each in inputs_of(node)]
            step = _step(node, inputs, hidden)
        if step:
            yield step
            inputs = [frozenset([step])]
        passes = node.get_type_name() not in ("ShapeOf", ROUTING)
        nearest[node.get_name()] = frozenset().union(*inputs if passes else ())


def _step(node: ov.Node, inputs: Sequence[frozenset[Step]], hidden: int) -> Step | None:
    kind = node.get_type_name()
    if kind == "Gather" and (table := matrix(inputs_of(node)[0])):
        return Step("lookup", [], table)
    if not any(inputs):
        return None
    if kind == "MatMul" and node.get_attributes()["transpose_b"] and not inputs[1]:
        return Step("product", inputs, matrix(inputs_of(node)[1]))
    if kind in ACTIVATIONS:
        return Step("activation", inputs)
    if _normalises(node):
        width = node.get_output_partial_shape(0)[-1]
        ones = np.ones(width.get_length() if width.is_static else hidden)
        return Step("norm", inputs, plain_tensor(ones))
    if kind in ("Add", "Multiply"):
        for vector in map(small_constant, inputs_of(node)):
            if vector is not None and vector.size > 1:
                values, fed = plain_tensor(vector.ravel()), inputs[0] | inputs[1]
                if kind == "Multiply" and any(map(_normalises, inputs_of(node))):
                    (gainless,) = fed
                    return Step("norm", gainless.inputs, values)
                return Step("bias" if kind == "Add" else "scale", [fed], values)
    return None


def _normalises(node: ov.Node) -> bool:
    """Whether it brings the stream together with the root of its mean square."""
    sides = inputs_of(node) if node.get_type_name() in ("Multiply", "Divide") else []
    return any(map(_is_root, sides)) and all(small_constant(side) is None for side in sides)


def _is_root(node: ov.Node) -> bool:
    kind = node.get_type_name()
    if kind == "Divide" and small_constant(inputs_of(node)[0]) is not None:
        return _is_root(inputs_of(node)[1])
    return kind == "Sqrt" or (kind == "Power" and _is_root(inputs_of(node)[0]))


def _swaps_halves(node: ov.Node) -> bool:
    """Pairs (j, j + size/2) are turned by joining the negated second half to the first."""
    first = inputs_of(node)[0] if node.get_type_name() == "Concat" else None
    if first is None or first.get_type_name() != "Multiply":
        return False
    return bool(np.all(small_constant(inputs_of(first)[1]) == -1))


def _reorders_channels(node: ov.Node) -> bool:
    """Whether it turns a head's interleaved pairs into halves, ahead of the rotation."""
    if node.get_type_name() != "Gather" or node.get_input_partial_shape(0).rank != 4:
        return False
    order = small_constant(inputs_of(node)[1])
    return order is not None and order.ravel()[:2].tolist() == [0, 2]

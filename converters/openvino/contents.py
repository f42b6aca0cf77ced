"""Reading back a folder for openvino-genai."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino._offline_transformations import paged_attention_transformation

from converters.checkpoint.source import Source
from converters.files import read_json
from converters.openvino import MODEL_FILE
from converters.openvino.constants import inputs_of, matrix, small_constant
from converters.openvino.engine import model_inputs
from converters.readback import header
from converters.readback.contents import Contents, in_source_order, plain_tensor
from converters.readback.header import Claim
from converters.readback.roles import Step, named_tensors
from quantizers.model.description import BlockSpec, Decoder

ACTIVATIONS = ("Swish", "Sigmoid", "Relu")
# Among the inputs of paged attention.
WINDOW_PORT = 10


def read_contents(folder: Path, source: Source) -> Contents:
    decoder, config = source.decoder, read_json(folder / "config.json")
    context = config.get("max_position_embeddings") or config["seq_length"]
    model = ov.Core().read_model(folder / MODEL_FILE)
    spec, nodes = decoder.typical, model.get_ordered_ops()
    tensors = named_tensors(decoder, list(_steps(nodes, decoder.hidden)))
    claims = [
        *header.config_claims(folder, source),
        *(claim for node in nodes for claim in _node_claims(node, spec)),
        *header.rotation_claims("", spec.rope, context, partial(_second_position, model, spec)),
    ]
    if spec.window:
        claims += _paged_windows(model, decoder, context)
    interleaved = not any(map(_swaps_halves, nodes))
    return Contents(in_source_order(decoder, tensors, interleaved), claims, context)


def _steps(nodes: Sequence[ov.Node], hidden: int) -> Iterator[Step]:
    nearest: dict[str, frozenset[Step]] = {}
    for node in nodes:
        inputs = [nearest[each.get_name()] for each in inputs_of(node)]
        found = frozenset() if node.get_type_name() == "ShapeOf" else frozenset().union(*inputs)
        if step := _step(node, inputs, hidden):
            yield step
            found = frozenset([step])
        nearest[node.get_name()] = found


def _step(node: ov.Node, inputs: Sequence[frozenset[Step]], hidden: int) -> Step | None:
    kind = node.get_type_name()
    if kind == "Gather" and (table := matrix(inputs_of(node)[0])):
        return Step("lookup", [], table)
    if not any(inputs):
        return None
    if kind == "MatMul" and node.get_attributes()["transpose_b"]:
        return Step("product", inputs, matrix(inputs_of(node)[1]))
    if kind == "ScaledDotProductAttention" or kind in ACTIVATIONS:
        return Step("activation" if kind in ACTIVATIONS else "attention", inputs)
    if _normalises(node):
        return Step("norm", [], plain_tensor(np.ones(hidden)))
    if kind in ("Add", "Multiply"):
        for vector in map(small_constant, inputs_of(node)):
            if vector is not None and vector.size > 1:
                values, fed = plain_tensor(vector.ravel()), inputs[0] | inputs[1]
                if kind == "Multiply" and any(map(_normalises, inputs_of(node))):
                    return Step("norm", [], values)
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


def _node_claims(node: ov.Node, spec: BlockSpec) -> Iterator[Claim]:
    kind, origin = node.get_type_name(), f"{node.get_friendly_name()}: "
    if kind == "Sqrt" and inputs_of(node)[0].get_type_name() == "Add":
        epsilon = small_constant(inputs_of(inputs_of(node)[0])[1])
        found = None if epsilon is None else epsilon.item()
        yield Claim(f"{origin}epsilon", found, (spec.epsilon,))
    if kind in ACTIVATIONS:
        yield Claim(f"{origin}is a ReLU", kind == "Relu", (spec.activation == "relu",))
    if kind == "ScaledDotProductAttention":
        for scale in map(small_constant, inputs_of(node)[4:5]):
            if scale is not None:
                yield Claim(f"{origin}scale", scale.item(), (spec.head_size**-0.5,))


def _second_position(model: ov.Model, spec: BlockSpec, length: int) -> list[NDArray[Any]]:
    waves = []
    for kind in ("Cos", "Sin"):
        node = next((n for n in model.get_ordered_ops() if n.get_type_name() == kind), None)
        if node is None:
            raise ValueError("it does not compute RoPE from the positions")
        (user, *_) = (port.get_node() for port in node.output(0).get_target_inputs())
        waves.append((user if user.get_type_name() == "Multiply" else node).output(0))
    part = ov.Model(waves, model.get_parameters())
    compiled = ov.Core().compile_model(part, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    inputs = model_inputs([0] * length, 0)
    found = compiled({port: inputs[port.get_any_name()] for port in compiled.inputs})
    return [wave.reshape(length, -1)[1, : spec.rope.size // 2] for wave in found.values()]


def _paged_windows(model: ov.Model, decoder: Decoder, context: int) -> Iterator[Claim]:
    """By default openvino-genai replaces the graph's attention, and its mask with it."""
    paged_attention_transformation(paged := model.clone())
    for node in paged.get_ordered_ops():
        if node.get_type_name() == "PagedAttentionExtension":
            window = _folded(node.input_value(WINDOW_PORT))
            yield header.reach_claim("paged attention", window, context, decoder.typical)


def _folded(value: ov.Output) -> int:
    found = ov.Core().compile_model(ov.Model([value], []), "CPU")({})
    return int(found[0].item())

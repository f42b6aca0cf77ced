"""What a graph states beside its tensors: each block's scales, caps, rotation and window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import openvino as ov
from numpy.typing import NDArray
from openvino._offline_transformations import paged_attention_transformation

from converters.openvino.constants import inputs_of, small_constant
from converters.openvino.engine import model_inputs
from converters.readback.header import Claim, reach_claim, rotation_claims
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.mlp import MLP
from quantizers.model.layers.moe import MoE
from quantizers.model.rope import Rope

ACTIVATIONS = {"Swish": "silu", "Sigmoid": "silu", "Relu": "relu", "Gelu": "gelu_pytorch_tanh"}
FUSED_ATTENTION = "ScaledDotProductAttention"
ROUTING = "ScatterElementsUpdate"  # gives the chosen experts their shares
# Among the inputs of paged attention.
WINDOW_PORT = 10


@dataclass(frozen=True)
class AttentionNodes:
    qkv: Sequence[ov.Node]
    mask: Sequence[ov.Node]  # if it has one
    scale: float | None  # None: it is computed
    cap: float | None = None


def attention_at(node: ov.Node) -> AttentionNodes | None:
    """If the node is one, or is the last product of one that is written out."""
    kind, inputs = node.get_type_name(), inputs_of(node)
    if kind == FUSED_ATTENTION:
        return AttentionNodes(inputs[:3], inputs[3:4], _number(inputs[4]) if inputs[4:] else None)
    if kind != "MatMul" or (chances := _scaled(inputs[0])[0]).get_type_name() != "Softmax":
        return None
    scores, *mask = inputs_of(inputs_of(chances)[0])
    product, scale, cap = _capped(scores)
    return AttentionNodes([*inputs_of(product), inputs[1]], mask, scale, cap)


def graph_claims(model: ov.Model, decoder: Decoder, context: int) -> Iterator[Claim]:
    nodes = model.get_ordered_ops()
    attentions = list(filter(None, map(attention_at, nodes)))
    for node in nodes:
        yield from _node_claims(node, decoder)
    yield from _stream_claims(model, decoder)
    yield from _rope_claims(model, attentions, decoder, context)
    for index, (attention, layer) in enumerate(
        zip(attentions, decoder.layers(Attention), strict=False)
    ):
        if attention.scale is not None:
            yield Claim(f"block {index}: attention's scale", attention.scale, (layer.scale,))
        yield Claim(f"block {index}: the scores' cap", attention.cap, (layer.score_cap,))
    if any(node.get_type_name() == FUSED_ATTENTION for node in nodes):
        origin, windows = "paged attention", _paged_windows(model) if decoder.window else []
    else:
        origin, windows = "the mask", [_masked_window(each) for each in attentions]
    for index, (window, layer) in enumerate(zip(windows, decoder.layers(Attention), strict=False)):
        yield reach_claim(f"block {index}: {origin}", window, context, layer.window)


def _node_claims(node: ov.Node, decoder: Decoder) -> Iterator[Claim]:
    """Of what is the same in all blocks."""
    kind, origin = node.get_type_name(), f"{node.get_friendly_name()}: "
    if kind == "Sqrt" and inputs_of(node)[0].get_type_name() == "Add":
        yield Claim(
            f"{origin}epsilon", _number(inputs_of(inputs_of(node)[0])[1]), (decoder.epsilon,)
        )
    if kind in ACTIVATIONS:
        yield Claim(
            f"{origin}the activation", ACTIVATIONS[kind], (decoder.common(MLP, "activation"),)
        )
    if kind == "TopK" and decoder.layers(MoE):
        used = _number(inputs_of(node)[1])
        yield Claim(f"{origin}the experts for a token", used, (decoder.common(MoE, "top_k"),))
    if kind == ROUTING and decoder.layers(MoE):
        raw = not _behind(inputs_of(node)[2:3], "ReduceSum")
        yield Claim(
            f"{origin}the experts' shares are raw",
            raw,
            (decoder.common(MoE, "raw_routing_weights"),),
        )


def _stream_claims(model: ov.Model, decoder: Decoder) -> Iterator[Claim]:
    sums = [inputs_of(node) for node in model.get_ordered_ops() if _joins_stream(node)]
    yield Claim("the embedding's scale", _scaled(sums[0][0])[1], (decoder.embedding_scale,))
    for place, (_, update) in enumerate(sums):
        name = f"block {place // 2}: the scale of what it adds"
        yield Claim(name, _scaled(update)[1], (decoder.common(MLP, "residual_scale"),))
    _, factor, cap = _capped(inputs_of(model.output("logits").get_node())[0])
    yield Claim("the logits' scale", factor, (1 / decoder.logit_divisor,))
    yield Claim("the logits' cap", cap, (decoder.logit_cap,))


def _joins_stream(node: ov.Node) -> bool:
    if node.get_type_name() != "Add" or node.get_output_partial_shape(0).rank != 3:
        return False
    computed = all(small_constant(side) is None for side in inputs_of(node))
    return computed and bool(node.get_element_type().is_real())


def _rope_claims(
    model: ov.Model, attentions: Sequence[AttentionNodes], decoder: Decoder, context: int
) -> Iterator[Claim]:
    if not any(node.get_type_name() == "Cos" for node in model.get_ordered_ops()):
        raise ValueError("it does not compute RoPE from the positions")
    checked = set()
    for index, (attention, layer) in enumerate(
        zip(attentions, decoder.layers(Attention), strict=False)
    ):
        for part, node in zip("qk", attention.qkv, strict=False):
            waves = [*_behind([node], "Cos"), *_behind([node], "Sin")]
            yield Claim(f"block {index}: {part} rotates", bool(waves), (bool(layer.rope.size),))
            use = (layer.rope, *(wave.get_name() for wave in waves))
            if waves and layer.rope.size and use not in checked:
                checked.add(use)
                second_position = partial(_second_position, model, waves, layer.rope)
                yield from rotation_claims(f"block {index}: ", layer.rope, context, second_position)


def _second_position(
    model: ov.Model, waves: Sequence[ov.Node], rope: Rope, length: int
) -> list[NDArray[Any]]:
    outputs = []
    for node in waves:
        (user, *_) = (port.get_node() for port in node.output(0).get_target_inputs())
        outputs.append((user if user.get_type_name() == "Multiply" else node).output(0))
    part = ov.Model(outputs, model.get_parameters())
    compiled = ov.Core().compile_model(part, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    inputs = model_inputs([0] * length, 0)
    found = compiled({port: inputs[port.get_any_name()] for port in compiled.inputs})
    return [wave.reshape(length, -1)[1, : rope.size // 2] for wave in found.values()]


def _paged_windows(model: ov.Model) -> list[int | None]:
    """By default openvino-genai replaces the graph's attention, and its mask with it."""
    paged_attention_transformation(paged := model.clone())
    nodes = (n for n in paged.get_ordered_ops() if n.get_type_name() == "PagedAttentionExtension")
    windows = ov.Model([node.input_value(WINDOW_PORT) for node in nodes], [])
    found = ov.Core().compile_model(windows, "CPU").create_infer_request()
    found.infer({})
    return [int(tensor.data.item()) for tensor in found.output_tensors]


def _masked_window(attention: AttentionNodes) -> int | None:
    """From the comparison `key > query − window`."""
    for comparison in _behind(attention.mask, "Greater"):
        if offset := _number(inputs_of(inputs_of(comparison)[1])[-1]):
            return -int(offset)
    return None


def _behind(starts: Sequence[ov.Node], kind: str) -> list[ov.Node]:
    """The nodes of a kind whose values reach these through no product."""
    found, waiting = dict[str, ov.Node](), list(starts)
    while waiting:
        node = waiting.pop()
        if node.get_name() not in found and node.get_type_name() not in ("MatMul", "ShapeOf"):
            found[node.get_name()] = node
            waiting += inputs_of(node)
    return [node for node in found.values() if node.get_type_name() == kind]


def _number(node: ov.Node) -> float | None:
    values = small_constant(node)
    return float(values.item()) if values is not None and values.size == 1 else None


def _scaled(node: ov.Node) -> tuple[ov.Node, float]:
    """What it is a multiple of, and the factor."""
    kind, inputs = node.get_type_name(), inputs_of(node)
    if kind in ("Reshape", "Convert"):
        return _scaled(inputs[0])
    if kind in ("Multiply", "Divide") and (number := _number(inputs[1])):
        origin, factor = _scaled(inputs[0])
        return origin, factor * number if kind == "Multiply" else factor / number
    return node, 1.0


def _capped(node: ov.Node) -> tuple[ov.Node, float, float | None]:
    """Where it is cap · tanh(factor · x / cap), or else factor · x: x, the factor and the cap."""
    inner, outer_factor = _scaled(node)
    if inner.get_type_name() != "Tanh":
        return inner, outer_factor, None
    origin, factor = _scaled(inputs_of(inner)[0])
    return origin, factor * outer_factor, outer_factor

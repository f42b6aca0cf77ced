"""Read back a model folder for onnxruntime-genai."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from converters.checkpoint.source import Source
from converters.files import read_json
from converters.onnx import GENAI_CONFIG
from converters.onnx.constants import SavedGraph, attributes
from converters.onnx.experts import SWIGLU
from converters.onnx.plan import model_type
from converters.readback import header
from converters.readback.contents import Contents, FileTensor, folder_templates, plain_tensor
from converters.readback.header import Fields, HeaderField
from converters.readback.roles import Op, identify_tensors
from quantizers.model.layers import MLP, Attention, MoE

# This gives, for each kind of norm, the index of its weight among the node's inputs.
NORMS = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 2}
ATTENTIONS = ("GroupQueryAttention", "MultiHeadAttention")
HEAD_NORMS = slice(14, 16)  # among attention's inputs, where the builder fuses them for CUDA
EXPERTS = ("MoE", "QMoE")
ACTIVATIONS = {"Sigmoid": "silu", "QuickGelu": "silu", "Relu": "relu"}
ACTIVATIONS |= dict.fromkeys(("Gelu", "FastGelu"), "gelu_pytorch_tanh")

# A rotation is the names of the cosine and sine tables, and whether pairs are interleaved.
Rotation = tuple[tuple[str, ...], bool]


def read_contents(folder: Path, source: Source) -> Contents:
    decoder, config = source.decoder, read_json(folder / GENAI_CONFIG)
    graph = SavedGraph(folder / config["model"]["decoder"]["filename"])
    context = config["model"]["context_length"]
    tensors = identify_tensors(decoder, list(_graph_ops(graph)))
    tensors["embedding"] = _without_padding(tensors["embedding"], decoder.hidden)
    fields = [*_config_fields(config, source), *header.config_fields(folder, source)]
    attentions, mlp = decoder.layers(Attention), decoder.layers(MLP)[0]
    rotations: list[set[Rotation]] = [set() for _ in attentions]
    index = 0
    for node in graph.model.graph.node:
        fields += _node_fields(node, attentions[index], mlp, context)
        rotations[index].update(filter(None, [_rotation(node)]))
        if node.op_type in ATTENTIONS:
            index = min(index + 1, len(attentions) - 1)
    has_log = any(node.op_type == "Log" for node in graph.model.graph.node)
    fields.append(header.temperature_field(has_log, decoder))
    fields += _rope_fields(graph, attentions, rotations, context)
    if len(pairings := {interleaved for block in rotations for _, interleaved in block}) != 1:
        raise ValueError("its blocks do not all rotate their queries and keys alike")
    contents = Contents(tensors, fields, context, folder_templates(folder))
    return contents.in_source_order(decoder, pairings.pop()).with_our_value_order(decoder)


def _graph_ops(graph: SavedGraph) -> Iterator[Op]:
    nearest: dict[str, frozenset[Op]] = {}
    for node in graph.model.graph.node:
        inputs = [nearest.get(name, frozenset()) for name in node.input]
        outputs = frozenset() if node.op_type == "Shape" else frozenset().union(*inputs)
        if ops := _node_ops(graph, node, inputs):
            yield from ops
            outputs = frozenset(ops[-1:])
        nearest |= dict.fromkeys(filter(None, node.output), outputs)


def _node_ops(graph: SavedGraph, node: NodeProto, inputs: list[frozenset[Op]]) -> list[Op]:
    if node.op_type in EXPERTS:
        # Experts give the ops of a dense MLP, with stacked matrices.
        *gate_up, down = graph.experts(node)
        gate, up = (Op("matmul", inputs[:1], stack) for stack in gate_up)
        activation = Op("activation", [frozenset([gate])])
        return [gate, up, activation, Op("matmul", [frozenset([activation, up])], down)]
    weights = [graph.constant(name) for name in node.input[HEAD_NORMS]]
    if node.op_type in ATTENTIONS and weights:
        *normed, v = (each or inputs[0] for each in inputs[:3])
        pairs = zip(normed, weights, strict=True)
        norms = [Op("norm", [x], plain_tensor(weight)) for x, weight in pairs if weight is not None]
        if norms:
            return [*norms, Op("attention", [*(frozenset([norm]) for norm in norms), v])]
    return list(filter(None, [_single_op(graph, node, inputs)]))


def _single_op(graph: SavedGraph, node: NodeProto, inputs: list[frozenset[Op]]) -> Op | None:
    op_type = node.op_type
    if op_type in ("MatMul", "MatMulNBits") and inputs[0] and (matrix := graph.matrix(node)):
        return Op("matmul", inputs, matrix)
    if op_type.startswith("Gather") and node.input[1] == "input_ids":
        return Op("lookup", [], graph.matrix(node))
    if op_type in NORMS and (weight := graph.constant(node.input[NORMS[op_type]])) is not None:
        summed = frozenset().union(*inputs[: NORMS[op_type]])
        return Op("norm", [summed], plain_tensor(weight))
    if op_type == "CausalConvWithState" and (kernel := graph.constant(node.input[1])) is not None:
        return Op("conv", inputs, plain_tensor(kernel.reshape(len(kernel), -1)))
    if op_type == "LinearAttention":
        return Op("recurrence", [inputs[2], *inputs[4:6]])
    if op_type in ATTENTIONS or op_type in ACTIVATIONS:
        return Op("attention" if op_type in ATTENTIONS else "activation", inputs)
    if op_type in ("Add", "Mul") and (sources := inputs[0] | inputs[1]):
        for vector in map(graph.constant, node.input):
            if vector is not None and vector.size == 1 and _scales_a_sum(graph, node):
                return Op("output_scale", [sources], plain_tensor(vector.ravel()))
            if vector is not None and vector.size > 1:
                values = plain_tensor(vector.ravel())
                return Op("bias" if op_type == "Add" else "scale", [sources], values)
    return None


def _scales_a_sum(graph: SavedGraph, node: NodeProto) -> bool:
    """Return whether the node multiplies the residual stream after an update has joined it."""
    sums = (each for each in map(graph.producers.get, node.input) if each and each.op_type == "Add")
    computed = (all(graph.constant(name) is None for name in each.input) for each in sums)
    return node.op_type == "Mul" and any(computed)


def _without_padding(table: FileTensor, hidden: int) -> FileTensor:
    """Drop the columns that pad a quantized embedding to whole groups, as the graph does."""
    shape = (table.shape[0], min(hidden, table.shape[1]))
    return replace(table, shape=shape, decode=lambda rows: table.decode(rows)[:, :hidden])


def _config_fields(config: Mapping[str, Any], source: Source) -> Fields:
    decoder, model, origin = source.decoder, config["model"], "genai_config.json: "
    allowed = {
        "type": (model_type(source), source.family.model_type),
        "vocab_size": (decoder.vocab,),
        "context_length": header.allowed_contexts(source),
        "hidden_size": (decoder.hidden,),
        "head_size": tuple(layer.head_size for layer in decoder.layers(Attention)),
        "num_attention_heads": (decoder.common(Attention, "heads"),),
        "num_key_value_heads": tuple(layer.kv_heads for layer in decoder.layers(Attention)),
        "num_hidden_layers": (len(decoder.blocks),),
        **header.allowed_ids(source),
    }
    yield from header.optional_fields(origin, model | model["decoder"], allowed)
    search = config.get("search", {})
    yield from header.optional_fields(origin, search, header.allowed_sampling(source))
    length = search.get("max_length", 0)
    yield HeaderField(f"{origin}max_length", length, min(length, model["context_length"]))


def _node_fields(node: NodeProto, attention: Attention, mlp: MLP, context: int) -> Fields:
    attrs, origin = attributes(node), f"{node.name}: "
    if node.op_type in NORMS:
        yield HeaderField(f"{origin}epsilon", attrs.get("epsilon"), attention.epsilon)
    if node.op_type in ACTIVATIONS:
        exact = node.op_type == "Gelu" and attrs.get("approximate") != b"tanh"
        actual = "gelu" if exact else ACTIVATIONS[node.op_type]
        yield HeaderField(f"{origin}activation", actual, mlp.activation)
    if node.op_type in ATTENTIONS:
        allowed = {
            "num_heads": (attention.heads,),
            "kv_num_heads": (attention.kv_heads,),
            "qk_norm_epsilon": (attention.epsilon,),
        }
        yield from header.optional_fields(origin, attrs, allowed)
        # An attribute that is absent or 0 stands for the usual scale, and for no cap.
        scale = attrs.get("scale") or attention.head_size**-0.5
        yield HeaderField(f"{origin}scale", scale, attention.scale)
        yield HeaderField(f"{origin}softcap", attrs.get("softcap", 0.0), attention.score_cap or 0.0)
        window = max(0, attrs.get("local_window_size", 0))
        yield header.window_field(node.name, window, context, attention.window)
    if node.op_type in EXPERTS and isinstance(mlp, MoE):
        expected = {"k": mlp.top_k, "normalize_routing_weights": 1, **SWIGLU}
        for key, value in (expected | {"activation_type": b"swiglu"}).items():
            yield HeaderField(f"{origin}{key}", attrs.get(key), value)


def _rope_fields(
    graph: SavedGraph, layers: list[Attention], rotations: list[set[Rotation]], context: int
) -> Fields:
    seen = set()
    for index, (attention, used) in enumerate(zip(layers, rotations, strict=True)):
        yield HeaderField(f"block {index}: uses RoPE", bool(used), bool(attention.rope.size))
        for tables, _ in sorted(used):
            if attention.rope.size and (tables, attention.rope) not in seen:
                seen.add((tables, attention.rope))
                cos_sin = partial(_cos_sin, graph, tables)
                yield from header.rope_fields(f"block {index}: ", attention.rope, context, cos_sin)


def _rotation(node: NodeProto) -> Rotation | None:
    if node.op_type == "RotaryEmbedding":
        tables = node.input[2:4] if node.domain else node.input[1:3]
        return tuple(tables), bool(attributes(node).get("interleaved"))
    if node.op_type in ATTENTIONS and (attrs := attributes(node)).get("do_rotary"):
        return tuple(node.input[7:9]), bool(attrs.get("rotary_interleaved"))
    return None


def _cos_sin(graph: SavedGraph, tables: Sequence[str], length: int) -> list[NDArray[Any]]:
    """Return the cosines and sines at position 1, by running the subgraph that makes them.

    Exporters may store these tables, compute them, or choose among several.
    """
    full_graph, needed = graph.model.graph, set(tables)
    for node in reversed(full_graph.node):
        needed.update(node.input if needed.intersection(node.output) else ())
    feeds = {"attention_mask": np.ones((1, length), np.int64)}
    feeds |= {"position_ids": np.arange(length)[None], "input_ids": feeds["attention_mask"]}
    stored = {name: graph.constant(name) for name in needed.intersection(graph.initializers)}
    subgraph = helper.make_graph(
        [node for node in full_graph.node if needed.intersection(filter(None, node.output))],
        "rotation",
        [port for port in full_graph.input if port.name in needed],
        [helper.make_empty_tensor_value_info(name) for name in tables],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()],
    )
    versions = {"opset_imports": graph.model.opset_import, "ir_version": graph.model.ir_version}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = helper.make_model(subgraph, **versions).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    given = {name: feeds[name] for name in needed.intersection(feeds)}
    return [table[1] for table in session.run(list(tables), given)]

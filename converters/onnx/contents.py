"""Reading back a folder for onnxruntime-genai."""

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
from converters.readback import header
from converters.readback.contents import Contents, FileTensor, in_source_order, plain_tensor
from converters.readback.header import Claim
from converters.readback.roles import Step, named_tensors
from quantizers.model.description import Decoder

# Where the gain is among each norm's inputs.
NORMS = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 2}
ATTENTIONS = ("GroupQueryAttention", "MultiHeadAttention")
ACTIVATIONS = ("Sigmoid", "QuickGelu", "Relu")


def read_contents(folder: Path, source: Source) -> Contents:
    decoder, config = source.decoder, read_json(folder / GENAI_CONFIG)
    graph = SavedGraph(folder / config["model"]["decoder"]["filename"])
    context = config["model"]["context_length"]
    tensors = named_tensors(decoder, list(_steps(graph)))
    tensors["embedding"] = _without_padding(tensors["embedding"], decoder.hidden)
    nodes = graph.model.graph.node
    claims = [
        *_config_claims(config, source),
        *header.config_claims(folder, source),
        *(claim for node in nodes for claim in _node_claims(node, decoder, context)),
    ]
    rotations = list(filter(None, map(_rotation, nodes)))
    for tables in dict.fromkeys(tables for tables, _ in rotations):
        claims += header.rotation_claims(
            "", decoder.typical.rope, context, partial(_second_rows, graph, tables)
        )
    if len(pairings := {interleaved for _, interleaved in rotations}) != 1:
        raise ValueError("its blocks do not all rotate their queries and keys alike")
    return Contents(in_source_order(decoder, tensors, pairings.pop()), claims, context)


def _steps(graph: SavedGraph) -> Iterator[Step]:
    nearest: dict[str, frozenset[Step]] = {}
    for node in graph.model.graph.node:
        inputs = [nearest.get(name, frozenset()) for name in node.input]
        found = frozenset() if node.op_type == "Shape" else frozenset().union(*inputs)
        if step := _step(graph, node, inputs):
            yield step
            found = frozenset([step])
        nearest |= dict.fromkeys(filter(None, node.output), found)


def _step(graph: SavedGraph, node: NodeProto, inputs: Sequence[frozenset[Step]]) -> Step | None:
    kind = node.op_type
    if kind in ("MatMul", "MatMulNBits") and inputs[0] and (matrix := graph.matrix(node)):
        return Step("product", inputs, matrix)
    if kind.startswith("Gather") and node.input[1] == "input_ids":
        return Step("lookup", [], graph.matrix(node))
    if kind in NORMS and (gain := graph.constant(node.input[NORMS[kind]])) is not None:
        return Step("norm", [], plain_tensor(gain))
    if kind in ATTENTIONS or kind in ACTIVATIONS:
        return Step("attention" if kind in ATTENTIONS else "activation", inputs)
    if kind in ("Add", "Mul") and (fed := inputs[0] | inputs[1]):
        for vector in map(graph.constant, node.input):
            if vector is not None and vector.size > 1:
                values = plain_tensor(vector.ravel())
                return Step("bias" if kind == "Add" else "scale", [fed], values)
    return None


def _without_padding(table: FileTensor, hidden: int) -> FileTensor:
    """A quantized table has whole groups, and the graph cuts the rest off."""
    shape = (table.shape[0], min(hidden, table.shape[1]))
    return replace(table, shape=shape, decode=lambda rows: table.decode(rows)[:, :hidden])


def _config_claims(config: Mapping[str, Any], source: Source) -> Iterator[Claim]:
    decoder, described, origin = source.decoder, config["model"], "genai_config.json: "
    allowed = {
        "type": (source.family.architecture.name,),
        "vocab_size": (decoder.vocab,),
        "context_length": header.allowed_contexts(source),
        "hidden_size": (decoder.hidden,),
        "head_size": (decoder.typical.head_size,),
        "num_attention_heads": (decoder.typical.heads,),
        "num_key_value_heads": (decoder.typical.kv_heads,),
        "num_hidden_layers": (len(decoder.blocks),),
        **header.allowed_ids(source),
    }
    yield from header.stated_claims(origin, described | described["decoder"], allowed)
    search = config.get("search", {})
    yield from header.stated_claims(origin, search, header.allowed_sampling(source))
    most = search.get("max_length", 0)
    yield Claim(f"{origin}max_length", most, (min(most, described["context_length"]),))


def _node_claims(node: NodeProto, decoder: Decoder, context: int) -> Iterator[Claim]:
    spec, settings, origin = decoder.typical, attributes(node), f"{node.name}: "
    if node.op_type in NORMS:
        yield Claim(f"{origin}epsilon", settings.get("epsilon"), (decoder.epsilon,))
    if node.op_type in ACTIVATIONS:
        yield Claim(f"{origin}is a ReLU", node.op_type == "Relu", (spec.activation == "relu",))
    if node.op_type in ATTENTIONS:
        allowed = {
            "num_heads": (spec.heads,),
            "kv_num_heads": (spec.kv_heads,),
            "scale": (spec.head_size**-0.5, 0.0),
            "softcap": (0.0,),
        }
        yield from header.stated_claims(origin, settings, allowed)
        window = max(0, settings.get("local_window_size", 0))
        yield header.reach_claim(node.name, window, context, spec)


def _rotation(node: NodeProto) -> tuple[tuple[str, ...], bool] | None:
    """The names of its cosine and sine tables, and whether its pairs are interleaved."""
    if node.op_type == "RotaryEmbedding":
        tables = node.input[2:4] if node.domain else node.input[1:3]
        return tuple(tables), bool(attributes(node).get("interleaved"))
    if node.op_type in ATTENTIONS and (settings := attributes(node)).get("do_rotary"):
        return tuple(node.input[7:9]), bool(settings.get("rotary_interleaved"))
    return None


def _second_rows(graph: SavedGraph, tables: Sequence[str], length: int) -> list[NDArray[Any]]:
    """Exporters store the tables, compute them or choose among them, so that part is run."""
    whole, needed = graph.model.graph, set(tables)
    for node in reversed(whole.node):
        needed.update(node.input if needed.intersection(node.output) else ())
    feeds = {"attention_mask": np.ones((1, length), np.int64)}
    feeds |= {"position_ids": np.arange(length)[None], "input_ids": feeds["attention_mask"]}
    stored = {name: graph.constant(name) for name in needed.intersection(graph.initializers)}
    part = helper.make_graph(
        [node for node in whole.node if needed.intersection(filter(None, node.output))],
        "rotation",
        [port for port in whole.input if port.name in needed],
        [helper.make_empty_tensor_value_info(name) for name in tables],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()],
    )
    versions = {"opset_imports": graph.model.opset_import, "ir_version": graph.model.ir_version}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = helper.make_model(part, **versions).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    given = {name: feeds[name] for name in needed.intersection(feeds)}
    return [table[1] for table in session.run(list(tables), given)]

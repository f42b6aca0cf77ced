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
from converters.onnx.experts import SWIGLU
from converters.onnx.plan import model_type
from converters.readback import header
from converters.readback.contents import (
    Contents,
    FileTensor,
    folder_templates,
    in_source_order,
    plain_tensor,
)
from converters.readback.header import Claim
from converters.readback.roles import Step, named_tensors
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.mlp import MLP
from quantizers.model.layers.moe import MoE

# Where the gain is among each norm's inputs.
NORMS = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 2}
ATTENTIONS = ("GroupQueryAttention", "MultiHeadAttention")
HEAD_NORMS = slice(14, 16)  # among attention's inputs, where the builder fuses them for CUDA
EXPERTS = ("MoE", "QMoE")
ACTIVATIONS = {"Sigmoid": "silu", "QuickGelu": "silu", "Relu": "relu"}
ACTIVATIONS |= dict.fromkeys(("Gelu", "FastGelu"), "gelu_pytorch_tanh")

# The names of the cosine and sine tables, and whether pairs are interleaved.
Rotation = tuple[tuple[str, ...], bool]


def read_contents(folder: Path, source: Source) -> Contents:
    decoder, config = source.decoder, read_json(folder / GENAI_CONFIG)
    graph = SavedGraph(folder / config["model"]["decoder"]["filename"])
    context = config["model"]["context_length"]
    tensors = named_tensors(decoder, list(_steps(graph)))
    tensors["embedding"] = _without_padding(tensors["embedding"], decoder.hidden)
    claims = [*_config_claims(config, source), *header.config_claims(folder, source)]
    rotations: list[set[Rotation]] = [set() for _ in decoder.blocks]
    attentions, mlps = decoder.layers(Attention), decoder.layers(MLP)
    for node, index in _with_blocks(graph, len(decoder.blocks)):
        claims += _node_claims(node, attentions[index], mlps[index], context)
        rotations[index].update(filter(None, [_rotation(node)]))
    claims += _rotation_claims(graph, decoder, rotations, context)
    if len(pairings := {interleaved for block in rotations for _, interleaved in block}) != 1:
        raise ValueError("its blocks do not all rotate their queries and keys alike")
    ordered = in_source_order(decoder, tensors, pairings.pop())
    return Contents(ordered, claims, context, folder_templates(folder))


def _with_blocks(graph: SavedGraph, count: int) -> Iterator[tuple[NodeProto, int]]:
    """Each node with its block, which ends at its gate. All beyond belongs to the last."""
    index = 0
    for node in graph.model.graph.node:
        yield node, min(index, count - 1)
        index += node.op_type in (*ACTIVATIONS, *EXPERTS)


def _steps(graph: SavedGraph) -> Iterator[Step]:
    nearest: dict[str, frozenset[Step]] = {}
    for node in graph.model.graph.node:
        inputs = [nearest.get(name, frozenset()) for name in node.input]
        found = frozenset() if node.op_type == "Shape" else frozenset().union(*inputs)
        if steps := _node_steps(graph, node, inputs):
            yield from steps
            found = frozenset(steps[-1:])
        nearest |= dict.fromkeys(filter(None, node.output), found)


def _node_steps(graph: SavedGraph, node: NodeProto, inputs: list[frozenset[Step]]) -> list[Step]:
    if node.op_type in EXPERTS:
        # Those of a dense feed-forward layer, with stacks for matrices.
        *readers, down = graph.experts(node)
        gate, up = (Step("product", inputs[:1], stack) for stack in readers)
        activation = Step("activation", [frozenset([gate])])
        return [gate, up, activation, Step("product", [frozenset([activation, up])], down)]
    gains = [graph.constant(name) for name in node.input[HEAD_NORMS]]
    if node.op_type in ATTENTIONS and gains:
        *normed, v = (each or inputs[0] for each in inputs[:3])
        pairs = zip(normed, gains, strict=True)
        norms = [Step("norm", [x], plain_tensor(gain)) for x, gain in pairs if gain is not None]
        if norms:
            return [*norms, Step("attention", [*(frozenset([norm]) for norm in norms), v])]
    return list(filter(None, [_step(graph, node, inputs)]))


def _step(graph: SavedGraph, node: NodeProto, inputs: Sequence[frozenset[Step]]) -> Step | None:
    kind = node.op_type
    if kind in ("MatMul", "MatMulNBits") and inputs[0] and (matrix := graph.matrix(node)):
        return Step("product", inputs, matrix)
    if kind.startswith("Gather") and node.input[1] == "input_ids":
        return Step("lookup", [], graph.matrix(node))
    if kind in NORMS and (gain := graph.constant(node.input[NORMS[kind]])) is not None:
        summed = frozenset().union(*inputs[: NORMS[kind]])
        return Step("norm", [summed], plain_tensor(gain))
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
        "type": (model_type(source), source.family.model_type),
        "vocab_size": (decoder.vocab,),
        "context_length": header.allowed_contexts(source),
        "hidden_size": (decoder.hidden,),
        "head_size": (decoder.common(Attention, "head_size"),),
        "num_attention_heads": (decoder.common(Attention, "heads"),),
        "num_key_value_heads": (decoder.common(Attention, "kv_heads"),),
        "num_hidden_layers": (len(decoder.blocks),),
        **header.allowed_ids(source),
    }
    yield from header.stated_claims(origin, described | described["decoder"], allowed)
    search = config.get("search", {})
    yield from header.stated_claims(origin, search, header.allowed_sampling(source))
    most = search.get("max_length", 0)
    yield Claim(f"{origin}max_length", most, (min(most, described["context_length"]),))


def _node_claims(node: NodeProto, attention: Attention, mlp: MLP, context: int) -> Iterator[Claim]:
    settings, origin = attributes(node), f"{node.name}: "
    if node.op_type in NORMS:
        yield Claim(f"{origin}epsilon", settings.get("epsilon"), (attention.epsilon,))
    if node.op_type in ACTIVATIONS:
        exact = node.op_type == "Gelu" and settings.get("approximate") != b"tanh"
        found = "gelu" if exact else ACTIVATIONS[node.op_type]
        yield Claim(f"{origin}activation", found, (mlp.activation,))
    if node.op_type in ATTENTIONS:
        allowed = {
            "num_heads": (attention.heads,),
            "kv_num_heads": (attention.kv_heads,),
            "qk_norm_epsilon": (attention.epsilon,),
        }
        yield from header.stated_claims(origin, settings, allowed)
        # An attribute that is absent or 0 stands for the usual scale, and for no cap.
        yield Claim(
            f"{origin}scale", settings.get("scale") or attention.head_size**-0.5, (attention.scale,)
        )
        yield Claim(f"{origin}softcap", settings.get("softcap", 0.0), (attention.score_cap or 0.0,))
        window = max(0, settings.get("local_window_size", 0))
        yield header.reach_claim(node.name, window, context, attention.window)
    if node.op_type in EXPERTS and isinstance(mlp, MoE):
        right = {"k": mlp.top_k, "normalize_routing_weights": 1, **SWIGLU}
        for key, value in (right | {"activation_type": b"swiglu"}).items():
            yield Claim(f"{origin}{key}", settings.get(key), (value,))


def _rotation_claims(
    graph: SavedGraph, decoder: Decoder, rotations: Sequence[set[Rotation]], context: int
) -> Iterator[Claim]:
    seen = set()
    for index, (attention, found) in enumerate(
        zip(decoder.layers(Attention), rotations, strict=True)
    ):
        yield Claim(f"block {index} rotates", bool(found), (bool(attention.rope.size),))
        for tables, _ in sorted(found):
            if attention.rope.size and (tables, attention.rope) not in seen:
                seen.add((tables, attention.rope))
                second_rows = partial(_second_rows, graph, tables)
                yield from header.rotation_claims(
                    f"block {index}: ", attention.rope, context, second_rows
                )


def _rotation(node: NodeProto) -> Rotation | None:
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

"""Build the decoder's graph, with the operators and the inputs that onnxruntime-genai expects."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from converters.export.headroom import headroom
from converters.export.tensors import as_float
from converters.export.value_heads import in_saved_order
from converters.onnx.builder import Builder
from converters.onnx.delta_net import STATES, add_delta_net, state_shapes
from converters.onnx.experts import add_moe
from converters.onnx.plan import has_fp32_residual, needs_rope_nodes
from converters.onnx.weights import look_up, multiply, store
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention, GatedDeltaNet, Layer, MoE
from quantizers.model.rope import Rope
from quantizers.qtypes.qtype import Quantized, Tensors, join_rows

OPSET = 21
IR_VERSION = 10
ACTIVATIONS = {"relu": "Relu", "gelu_pytorch_tanh": "FastGelu"}
Ports = list[ValueInfoProto]


def decoder_model(graph: Builder, decoder: Decoder, tensors: Tensors) -> ModelProto:
    tensors = in_saved_order(decoder, tensors)
    separate_rope = needs_rope_nodes(decoder, graph.provider)
    fp32_residual = has_fp32_residual(decoder, graph.provider)
    shapes, epsilon = decoder.shapes(), decoder.epsilon
    last_positions, total_length = _lengths(graph)
    tables = {r: _rope_tables(graph, r, decoder.context, last_positions) for r in decoder.ropes}

    query_scales = cache(partial(_query_scales, graph))

    def vector(*names: str) -> str:
        """Write unquantized tensors, joined by rows, in the compute type."""
        joined = join_rows([tensors(name) for name in names])
        return graph.weight("+".join(names), as_float(names[0], joined, graph.compute).numpy())

    def linear(x: str, *names: str) -> list[str]:
        """Add one matmul for all the matrices if they can be stacked, or else one for each."""
        parts = {name: tensors(name) for name in names}
        qtypes = {part.qtype if isinstance(part, Quantized) else None for part in parts.values()}
        stacks = [names] if len(qtypes) == 1 and not separate_rope else [(name,) for name in names]
        outputs = []
        for stacked in stacks:
            matrix = join_rows([parts[name] for name in stacked])
            output = multiply(graph, x, matrix, store(graph, "+".join(stacked), matrix))
            if f"{stacked[0]}_bias" in shapes:
                output = graph.op("Add", output, vector(*(f"{name}_bias" for name in stacked)))
            outputs.append(output)
        return outputs

    def upcast(x: str) -> str:
        """Cast to the type of the residual stream."""
        return graph.op("Cast", x, to=TensorProto.FLOAT) if fp32_residual else x

    def norm(x: str, weight: str) -> str:
        return graph.op("SimplifiedLayerNormalization", x, weight, epsilon=epsilon, axis=-1)

    def add_and_norm(residual: str, update: str | None, name: str) -> tuple[str, str]:
        """Add the update to the residual stream, and return the normalized sum and the sum."""
        weight = upcast(vector(name))
        if update is None:
            x = norm(residual, weight)
        else:
            op_type = "SkipSimplifiedLayerNormalization"
            outputs = [f"{name}.output", "", "", f"{name}.input"]
            x = graph.op(op_type, residual, update, weight, outputs=outputs, epsilon=epsilon)
            residual = outputs[3]
        return (graph.op("Cast", x, to=graph.element) if fp32_residual else x), residual

    def as_update(output: str, layer: Layer, index: int) -> str:
        if layer.post_norm:
            output = norm(output, upcast(vector(f"{index}.{layer.output_norm}")))
        return _scale(graph, output, layer.residual_scale, fp32_residual)

    def norm_heads(x: str, layer: Attention, heads: int, weight: str) -> str:
        each = graph.op("Reshape", x, graph.constant([0, -1, layer.head_size]))
        joined = graph.constant([0, -1, heads * layer.head_size])
        return graph.op("Reshape", norm(each, weight), joined)

    def rotate(x: str, layer: Attention, heads: int) -> str:
        rope = layer.rope
        partial = rope.size < layer.head_size  # with 0 for both sizes, the whole head rotates
        attrs: dict[str, Any] = {"interleaved": int(rope.interleaved)}
        attrs["num_heads"] = heads if partial else 0
        attrs["rotary_embedding_dim"] = rope.size if partial else 0
        return graph.op("RotaryEmbedding", x, "position_ids", *tables[rope], **attrs)

    def attention(x: str, layer: Attention, index: int) -> str:
        names = [f"{index}.{role}" for role in layer.input_projections]
        # After one stacked matmul, q holds all three, and k and v are absent inputs.
        q, k, v = (*linear(x, *names), "", "")[:3]
        if not k and (layer.qk_norm or layer.temperature or layer.output_gate):
            widths = graph.constant([shapes[name][0] for name in names])
            graph.op("Split", q, widths, outputs=[f"{name}.output" for name in names], axis=-1)
            q, k, v = (*graph.nodes[-1].output, "")[:3]
        if layer.output_gate:
            halves = [f"{index}.query", f"{index}.output_gate"]
            by_head = graph.op("Reshape", q, graph.constant([0, 0, layer.heads, -1]))
            graph.op("Split", by_head, outputs=halves, axis=-1, num_outputs=2)
            q, gate = (graph.op("Reshape", half, graph.constant([0, 0, -1])) for half in halves)
        if layer.temperature:
            q = graph.op("Mul", q, query_scales(*layer.temperature))
        if layer.qk_norm:
            if layer.v_norm:
                ones = graph.constant([1] * layer.head_size, graph.dtype)
                v = norm_heads(v or k, layer, layer.kv_heads, ones)
            q = norm_heads(q, layer, layer.heads, vector(f"{index}.q_norm"))
            k = norm_heads(k, layer, layer.kv_heads, vector(f"{index}.k_norm"))
        fused_rope = bool(layer.rope.size) and not separate_rope
        if layer.rope.size and separate_rope:
            q, k = rotate(q, layer, layer.heads), rotate(k, layer, layer.kv_heads)
        inputs = [q, k, v, f"past_key_values.{index}.key", f"past_key_values.{index}.value"]
        inputs += [last_positions, total_length, *(tables[layer.rope] if fused_rope else ())]
        output = graph.op(
            "GroupQueryAttention",
            *inputs,
            outputs=[f"{index}.mixed", f"present.{index}.key", f"present.{index}.value"],
            num_heads=layer.heads,
            kv_num_heads=layer.kv_heads,
            scale=layer.scale,
            softcap=layer.score_cap and float(layer.score_cap),
            local_window_size=layer.window if layer.window and graph.provider != "dml" else -1,
            do_rotary=int(fused_rope),
            rotary_interleaved=int(layer.rope.interleaved and fused_rope),
        )
        if layer.output_gate:
            output = graph.op("Mul", output, graph.op("Sigmoid", gate))
        return upcast(linear(output, f"{index}.o")[0])

    def delta_net(x: str, layer: GatedDeltaNet, index: int) -> str:
        inner = add_delta_net(graph, x, layer, index, linear, vector)
        return upcast(linear(inner, f"{index}.out")[0])

    def experts(x: str, layer: MoE, index: int) -> str:
        def scores(role: str) -> str:
            return graph.op(
                "MatMul", x, graph.op("Transpose", vector(f"{index}.{role}"), perm=[1, 0])
            )

        routed = upcast(add_moe(graph, x, scores("router"), layer, index, tensors))
        if not layer.shared_expert:
            return routed
        shared = feed_forward(x, layer, index, "shared_")
        weight = upcast(graph.op("Sigmoid", scores("shared_router")))
        return graph.op("Add", routed, graph.op("Mul", shared, weight))

    def feed_forward(x: str, layer: MLP, index: int, prefix: str = "") -> str:
        (gate,), (up,) = (linear(x, f"{index}.{prefix}{role}") for role in ("gate", "up"))
        if layer.activation == "silu":
            activated = graph.op("Mul", gate, graph.op("Sigmoid", gate))
        else:
            activated = graph.op(ACTIVATIONS[layer.activation], gate)
        factor = headroom(layer) if fp32_residual else 1
        inner = graph.op("Mul", activated, _scale(graph, up, 1 / factor))
        (output,) = linear(inner, f"{index}.{prefix}down")
        return _scale(graph, upcast(output), factor, fp32_residual)

    head = table = tensors("embedding")
    shared = decoder.tied  # the head reuses the stored embedding
    if graph.provider == "dml" and isinstance(table, Quantized):
        table, shared = table.dequantize(), False
    values = store(graph, "embedding", table)
    rows = upcast(look_up(graph, "input_ids", table, values))
    residual, update = _scale(graph, rows, decoder.embedding_scale, fp32_residual), None
    subgraphs: dict[type[Layer], Callable[..., str]]
    subgraphs = {Attention: attention, GatedDeltaNet: delta_net, MLP: feed_forward, MoE: experts}
    for index, block in enumerate(decoder.blocks):
        for layer in block:
            x, residual = add_and_norm(residual, update, f"{index}.{layer.norm}")
            update = as_update(subgraphs[type(layer)](x, layer, index), layer, index)
            if layer.output_scale:
                factor = upcast(vector(f"{index}.output_scale"))
                residual, update = graph.op("Mul", graph.op("Add", residual, update), factor), None
    x, _ = add_and_norm(residual, update, "final_norm")
    if not shared:
        head = head if decoder.tied else tensors("head")
        values = store(graph, "head", head)
    cap = decoder.logit_cap
    logits = _scale(graph, multiply(graph, x, head, values), 1 / decoder.logit_divisor / (cap or 1))
    if cap:
        _scale(graph, graph.op("Tanh", logits), cap)
    graph.nodes[-1].output[0] = "logits"

    inputs, outputs = _interface(decoder, graph)
    return helper.make_model(
        helper.make_graph(graph.nodes, "decoder", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)],
        ir_version=IR_VERSION,
        producer_name="quantkiln",
    )


def _scale(graph: Builder, x: str, factor: float, fp32: bool = False) -> str:
    dtype = np.float32 if fp32 else graph.dtype
    return x if factor == 1 else graph.op("Mul", x, graph.constant(factor, dtype))


def _lengths(graph: Builder) -> tuple[str, str]:
    """Compute each sequence's last position and the total length from the attention mask.

    DirectML and CUDA read the total length on the CPU. It is taken from the mask's shape, since
    only shapes are already there.
    """
    one = graph.constant([1])
    last = graph.op("Sub", graph.op("ReduceSum", "attention_mask", one, keepdims=0), one)
    last = graph.op("Cast", last, to=TensorProto.INT32)
    width = graph.op("Gather", graph.op("Shape", "attention_mask"), graph.constant(1))
    return last, graph.op("Cast", width, to=TensorProto.INT32)


def _query_scales(graph: Builder, beta: float, length: int) -> str:
    """Compute the factor of each token's query, as [batch, tokens, 1]."""
    one = graph.constant(1, np.float32)
    spans = graph.op("Div", "position_ids", graph.constant(length))
    logs = graph.op("Log", graph.op("Add", graph.op("Cast", spans, to=TensorProto.FLOAT), one))
    scales = graph.op("Add", _scale(graph, logs, beta, fp32=True), one)
    return graph.op("Cast", graph.op("Unsqueeze", scales, graph.constant([2])), to=graph.element)


def _rope_tables(graph: Builder, rope: Rope, context: int, last_positions: str) -> list[str]:
    """Add the cosine and sine tables, which are computed when the model loads, not stored."""

    def number(value: ArrayLike) -> str:
        return graph.constant(value, np.float32)

    def tables(frequencies: str, length: str) -> list[str]:
        positions = graph.op("Range", number(0), length, number(1))
        angles = graph.op("Mul", graph.op("Unsqueeze", positions, graph.constant([1])), frequencies)
        amplitude = number(rope.amplitude)
        waves = [graph.op("Mul", graph.op(wave, angles), amplitude) for wave in ("Cos", "Sin")]
        return [graph.op("Cast", wave, to=graph.element) for wave in waves]

    short = number(rope.frequencies(0).numpy())
    if not rope.long_divisors or context <= rope.short_context:
        return tables(short, number(context))
    long = number(rope.frequencies(context).numpy())
    # The mask's width would not do: under graph capture it is the whole context from the start.
    last = graph.op("ReduceMax", last_positions, keepdims=0)
    is_long = graph.op("Greater", last, graph.constant(rope.short_context - 1, np.int32))
    if graph.provider == "cpu":
        # These tables are recomputed at each step, so they are only as long as is needed.
        length = graph.op("Add", graph.op("Cast", last, to=TensorProto.FLOAT), number(1))
        return tables(graph.op("Where", is_long, long, short), length)
    # A GPU only chooses between tables that were made at load.
    length = number(context)
    pairs = zip(tables(long, length), tables(short, length), strict=True)
    return [graph.op("Where", is_long, *pair) for pair in pairs]


def input_names(decoder: Decoder, provider: str) -> list[str]:
    """List the graph's inputs, apart from the KV cache."""
    names = ["input_ids", "attention_mask"]
    scales_queries = any(layer.temperature for layer in decoder.layers(Attention))
    reads_positions = scales_queries or needs_rope_nodes(decoder, provider)
    return [*names, "position_ids"] if reads_positions else names


def cache_name(part: str, past: bool) -> str:
    """Name the input or the output of a block's key, value or other state. %d is the block."""
    prefix = "present" if not past else "past" if part in STATES else "past_key_values"
    return f"{prefix}.%d.{part}"


def _interface(decoder: Decoder, graph: Builder) -> tuple[Ports, Ports]:
    """Declare the graph's inputs and outputs."""

    def port(name: str, element: int, *shape: str | int) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, element, ["batch_size", *shape])

    def caches(past: bool, length: str) -> Ports:
        ports = []
        for index, (layer, _) in enumerate(decoder.blocks):
            shapes: Mapping[str, tuple[str | int, ...]]
            if isinstance(layer, Attention):
                shapes = dict.fromkeys(("key", "value"), (layer.kv_heads, length, layer.head_size))
            else:
                shapes = state_shapes(cast(GatedDeltaNet, layer))
            for part, shape in shapes.items():
                ports.append(port(cache_name(part, past) % index, graph.element, *shape))
        return ports

    new, total = "sequence_length", "total_sequence_length"
    inputs = [
        port(name, TensorProto.INT64, total if name == "attention_mask" else new)
        for name in input_names(decoder, graph.provider)
    ]
    outputs = [port("logits", graph.element, new, decoder.vocab), *caches(False, total)]
    return inputs + caches(True, "past_sequence_length"), outputs

"""The decoder in the operators, and with the inputs, that onnxruntime-genai expects."""

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from converters.export.headroom import headroom
from converters.export.tensors import as_float
from converters.onnx.builder import Builder
from converters.onnx.experts import mix_experts
from converters.onnx.plan import rotates_apart, widens_stream
from converters.onnx.weights import look_up, multiply, store
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.base import Layer
from quantizers.model.layers.mlp import MLP
from quantizers.model.layers.moe import MoE
from quantizers.model.rope import Rope
from quantizers.qtypes.qtype import Quantized, Stored, Tensors, join_rows

OPSET = 21
IR_VERSION = 10
ACTIVATIONS = {"relu": "Relu", "gelu_pytorch_tanh": "FastGelu"}


def decoder_model(graph: Builder, decoder: Decoder, tensors: Tensors) -> ModelProto:
    apart, wide = rotates_apart(decoder, graph.provider), widens_stream(decoder, graph.provider)
    shapes = decoder.shapes()
    last_positions, total_length = _lengths(graph)
    tables = {
        rope: _rotation(graph, rope, decoder.context, last_positions) for rope in decoder.ropes
    }

    def vector(*names: str) -> str:
        joined = join_rows([tensors(name) for name in names])
        return graph.weight("+".join(names), as_float(names[0], joined, graph.compute).numpy())

    def linear(x: str, *names: str) -> list[str]:
        """One product for each name, or one for all where they can be stacked."""
        parts = [tensors(name) for name in names]
        qtypes = {part.qtype if isinstance(part, Quantized) else None for part in parts}
        stacks: list[tuple[tuple[str, ...], Stored]]
        if len(qtypes) == 1 and not apart:
            stacks = [(names, join_rows(parts))]
        else:
            stacks = [((name,), part) for name, part in zip(names, parts, strict=True)]
        products = []
        for stacked, matrix in stacks:
            values = store(graph, "+".join(stacked), matrix)
            product = multiply(graph, x, matrix, values)
            if f"{stacked[0]}_bias" in shapes:
                product = graph.op("Add", product, vector(*(f"{name}_bias" for name in stacked)))
            products.append(product)
        return products

    def widened(x: str) -> str:
        """In the type of the residual stream."""
        return graph.op("Cast", x, to=TensorProto.FLOAT) if wide else x

    def norm(x: str, gain: str) -> str:
        return graph.op("SimplifiedLayerNormalization", x, gain, epsilon=decoder.epsilon, axis=-1)

    def add_and_norm(stream: str, update: str | None, name: str) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        gain = widened(vector(name))
        if update is None:
            x = norm(stream, gain)
        else:
            kind, outputs = (
                "SkipSimplifiedLayerNormalization",
                [f"{name}.output", "", "", f"{name}.input"],
            )
            x = graph.op(kind, stream, update, gain, outputs=outputs, epsilon=decoder.epsilon)
            stream = outputs[3]
        return graph.op("Cast", x, to=graph.element) if wide else x, stream

    def as_update(output: str, layer: Layer, index: int) -> str:
        if layer.post_norm:
            output = norm(output, widened(vector(f"{index}.{layer.output_norm}")))
        return _times(graph, output, layer.residual_scale, wide)

    def norm_heads(x: str, layer: Attention, heads: int, name: str) -> str:
        each = graph.op("Reshape", x, graph.constant([0, -1, layer.head_size]))
        joined = graph.constant([0, -1, heads * layer.head_size])
        return graph.op("Reshape", norm(each, vector(name)), joined)

    def rotate(x: str, layer: Attention, heads: int) -> str:
        partly = layer.rope.size < layer.head_size  # 0 stands for the whole head
        return graph.op(
            "RotaryEmbedding",
            *(x, "position_ids", *tables[layer.rope]),
            interleaved=int(layer.rope.interleaved),
            num_heads=heads * partly,
            rotary_embedding_dim=layer.rope.size * partly,
        )

    def attention(x: str, layer: Attention, index: int) -> str:
        names = [f"{index}.{part}" for part in "qkv"]
        q, k, v = (*linear(x, *names), "", "")[:3]
        if layer.qk_norm:
            if not k:
                widths = graph.constant([shapes[name][0] for name in names])
                graph.op("Split", q, widths, outputs=[f"{name}.output" for name in names], axis=-1)
                q, k, v = graph.nodes[-1].output
            q = norm_heads(q, layer, layer.heads, f"{index}.q_norm")
            k = norm_heads(k, layer, layer.kv_heads, f"{index}.k_norm")
        rotates = bool(layer.rope.size) and not apart
        if layer.rope.size and apart:
            q, k = rotate(q, layer, layer.heads), rotate(k, layer, layer.kv_heads)
        windowed = layer.window and graph.provider != "dml"
        mixed = graph.op(
            "GroupQueryAttention",
            *(q, k, v, f"past_key_values.{index}.key", f"past_key_values.{index}.value"),
            *(last_positions, total_length, *(tables[layer.rope] if rotates else ())),
            outputs=[f"{index}.mixed", f"present.{index}.key", f"present.{index}.value"],
            num_heads=layer.heads,
            kv_num_heads=layer.kv_heads,
            scale=layer.scale,
            softcap=layer.score_cap and float(layer.score_cap),
            local_window_size=layer.window if windowed else -1,
            do_rotary=int(rotates),
            rotary_interleaved=int(layer.rope.interleaved and rotates),
        )
        return widened(linear(mixed, f"{index}.o")[0])

    def feed_forward(x: str, layer: MLP, index: int) -> str:
        if isinstance(layer, MoE):
            router = graph.op("Transpose", vector(f"{index}.router"), perm=[1, 0])
            scores = graph.op("MatMul", x, router)
            return widened(mix_experts(graph, x, scores, layer, index, tensors))
        (gate,), (up,) = linear(x, f"{index}.gate"), linear(x, f"{index}.up")
        if layer.activation == "silu":
            activated = graph.op("Mul", gate, graph.op("Sigmoid", gate))
        else:
            activated = graph.op(ACTIVATIONS[layer.activation], gate)
        factor = headroom(layer) if wide else 1
        inner = graph.op("Mul", activated, _times(graph, up, 1 / factor))
        return _times(graph, widened(linear(inner, f"{index}.down")[0]), factor, wide)

    head = table = tensors("embedding")
    shared = decoder.tied
    if graph.provider == "dml" and isinstance(table, Quantized):
        table, shared = table.dequantize(), False
    values = store(graph, "embedding", table)
    rows = widened(look_up(graph, "input_ids", table, values))
    stream, update = _times(graph, rows, decoder.embedding_scale, wide), None
    blocks = zip(decoder.layers(Attention), decoder.layers(MLP), strict=True)
    for index, (first, second) in enumerate(blocks):
        x, stream = add_and_norm(stream, update, f"{index}.attn_norm")
        update = as_update(attention(x, first, index), first, index)
        x, stream = add_and_norm(stream, update, f"{index}.ffn_norm")
        update = as_update(feed_forward(x, second, index), second, index)
    x, _ = add_and_norm(stream, update, "final_norm")
    if not shared:
        head = head if decoder.tied else tensors("head")
        values = store(graph, "head", head)
    cap = decoder.logit_cap
    scores = _times(graph, multiply(graph, x, head, values), 1 / decoder.logit_divisor / (cap or 1))
    if cap:
        _times(graph, graph.op("Tanh", scores), cap)
    graph.nodes[-1].output[0] = "logits"

    inputs, outputs = _interface(decoder, graph.element, apart)
    return helper.make_model(
        helper.make_graph(graph.nodes, "decoder", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)],
        ir_version=IR_VERSION,
        producer_name="quantkiln",
    )


def _times(graph: Builder, x: str, factor: float, wide: bool = False) -> str:
    dtype = np.float32 if wide else helper.tensor_dtype_to_np_dtype(graph.element)
    return x if factor == 1 else graph.op("Mul", x, graph.constant(factor, dtype))


def _lengths(graph: Builder) -> tuple[str, str]:
    """From the attention mask: each sequence's last position, and the mask's width.

    DirectML and CUDA read the width on the CPU, where only what comes from a shape already is.
    """
    one = graph.constant([1])
    last = graph.op("Sub", graph.op("ReduceSum", "attention_mask", one, keepdims=0), one)
    last = graph.op("Cast", last, to=TensorProto.INT32)
    width = graph.op("Gather", graph.op("Shape", "attention_mask"), graph.constant(1))
    return last, graph.op("Cast", width, to=TensorProto.INT32)


def _rotation(graph: Builder, rope: Rope, context: int, last_positions: str) -> list[str]:
    """The cosine and sine tables. They are computed when the model loads, not stored."""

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
    # Not the mask's width: under graph capture that is the whole context from the start.
    last = graph.op("ReduceMax", last_positions, keepdims=0)
    is_long = graph.op("Greater", last, graph.constant(rope.short_context - 1, np.int32))
    if graph.provider == "cpu":
        # These tables are made anew at each step, so only as far as they are needed.
        length = graph.op("Add", graph.op("Cast", last, to=TensorProto.FLOAT), number(1))
        return tables(graph.op("Where", is_long, long, short), length)
    # A GPU only chooses between tables that were made at load.
    length = number(context)
    pairs = zip(tables(long, length), tables(short, length), strict=True)
    return [graph.op("Where", is_long, *pair) for pair in pairs]


def _interface(
    decoder: Decoder, element: int, positions: bool
) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    kv_heads, head_size = (decoder.common(Attention, key) for key in ("kv_heads", "head_size"))

    def caches(prefix: str, length: str) -> list[ValueInfoProto]:
        shape: list[str | int] = ["batch_size", kv_heads, length, head_size]
        return [
            helper.make_tensor_value_info(f"{prefix}.{index}.{part}", element, shape)
            for index in range(len(decoder.blocks))
            for part in ("key", "value")
        ]

    ids = {"input_ids": "sequence_length", "attention_mask": "total_sequence_length"}
    if positions:
        ids["position_ids"] = "sequence_length"
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch_size", length])
        for name, length in ids.items()
    ]
    logits = helper.make_tensor_value_info(
        "logits", element, ["batch_size", "sequence_length", decoder.vocab]
    )
    return (
        [*inputs, *caches("past_key_values", "past_sequence_length")],
        [logits, *caches("present", "total_sequence_length")],
    )

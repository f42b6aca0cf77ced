"""The decoder in the operators, and with the inputs, that onnxruntime-genai expects."""

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from converters.export.tensors import Tensors, as_float
from converters.onnx.builder import Builder
from converters.onnx.plan import rotates_apart
from converters.onnx.weights import look_up, multiply, store
from quantizers.grids.grid import Quantized, Stored, join_rows
from quantizers.model.description import BlockSpec, Decoder

OPSET = 21
IR_VERSION = 10


def decoder_model(graph: Builder, decoder: Decoder, tensors: Tensors) -> ModelProto:
    apart = rotates_apart(decoder.typical, graph.provider)
    shapes = decoder.shapes()
    last_positions, total_length = _lengths(graph)
    rotation = _rotation(graph, decoder, last_positions)

    def vector(*names: str) -> str:
        joined = join_rows([tensors(name) for name in names])
        return graph.weight("+".join(names), as_float(names[0], joined, graph.compute).numpy())

    def linear(x: str, *names: str) -> list[str]:
        """One product for each name, or one for all where they can be stacked."""
        parts = [tensors(name) for name in names]
        grids = {part.grid if isinstance(part, Quantized) else None for part in parts}
        stacks: list[tuple[tuple[str, ...], Stored]]
        if len(grids) == 1 and not apart:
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

    def add_and_norm(stream: str, update: str | None, gain: str) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        if update is None:
            kind = "SimplifiedLayerNormalization"
            return graph.op(kind, stream, vector(gain), epsilon=decoder.epsilon, axis=-1), stream
        outputs = [f"{gain}.output", "", "", f"{gain}.input"]
        kind = "SkipSimplifiedLayerNormalization"
        graph.op(kind, stream, update, vector(gain), outputs=outputs, epsilon=decoder.epsilon)
        return outputs[0], outputs[3]

    def rotate(x: str, spec: BlockSpec, heads: int) -> str:
        partly = spec.rope.size < spec.head_size  # 0 stands for the whole head
        return graph.op(
            "RotaryEmbedding",
            *(x, "position_ids", *rotation),
            interleaved=int(spec.rope.interleaved),
            num_heads=heads * partly,
            rotary_embedding_dim=spec.rope.size * partly,
        )

    def attention(x: str, spec: BlockSpec, index: int) -> str:
        q, k, v = (*linear(x, *(f"{index}.{part}" for part in "qkv")), "", "")[:3]
        if apart:
            q, k = rotate(q, spec, spec.heads), rotate(k, spec, spec.kv_heads)
        windowed = spec.window and graph.provider != "dml"
        mixed = graph.op(
            "GroupQueryAttention",
            *(q, k, v, f"past_key_values.{index}.key", f"past_key_values.{index}.value"),
            *(last_positions, total_length, *(() if apart else rotation)),
            outputs=[f"{index}.mixed", f"present.{index}.key", f"present.{index}.value"],
            num_heads=spec.heads,
            kv_num_heads=spec.kv_heads,
            scale=spec.head_size**-0.5,
            local_window_size=spec.window if windowed else -1,
            do_rotary=int(not apart),
            rotary_interleaved=int(spec.rope.interleaved and not apart),
        )
        return linear(mixed, f"{index}.o")[0]

    def feed_forward(x: str, spec: BlockSpec, index: int) -> str:
        (gate,), (up,) = linear(x, f"{index}.gate"), linear(x, f"{index}.up")
        if spec.activation == "relu":
            activated = graph.op("Relu", gate)
        else:
            activated = graph.op("Mul", gate, graph.op("Sigmoid", gate))
        return linear(graph.op("Mul", activated, up), f"{index}.down")[0]

    head = table = tensors("embedding")
    shared = decoder.tied
    if graph.provider == "dml" and isinstance(table, Quantized):
        table, shared = table.dequantize(), False
    values = store(graph, "embedding", table)
    stream, update = look_up(graph, "input_ids", table, values), None
    for index, spec in enumerate(decoder.blocks):
        x, stream = add_and_norm(stream, update, f"{index}.attn_norm")
        x, stream = add_and_norm(stream, attention(x, spec, index), f"{index}.ffn_norm")
        update = feed_forward(x, spec, index)
    x, _ = add_and_norm(stream, update, "final_norm")
    if not shared:
        head = head if decoder.tied else tensors("head")
        values = store(graph, "head", head)
    multiply(graph, x, head, values)
    graph.nodes[-1].output[0] = "logits"

    inputs, outputs = _interface(decoder, graph.element, apart)
    return helper.make_model(
        helper.make_graph(graph.nodes, "decoder", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)],
        ir_version=IR_VERSION,
        producer_name="quantkiln",
    )


def _lengths(graph: Builder) -> tuple[str, str]:
    """From the attention mask: each sequence's last position, and the mask's width.

    DirectML and CUDA read the width on the CPU, where only what comes from a shape already is.
    """
    one = graph.constant([1])
    last = graph.op("Sub", graph.op("ReduceSum", "attention_mask", one, keepdims=0), one)
    last = graph.op("Cast", last, to=TensorProto.INT32)
    width = graph.op("Gather", graph.op("Shape", "attention_mask"), graph.constant(1))
    return last, graph.op("Cast", width, to=TensorProto.INT32)


def _rotation(graph: Builder, decoder: Decoder, last_positions: str) -> list[str]:
    """The cosine and sine tables. They are computed when the model loads, not stored."""
    rope = decoder.typical.rope

    def number(value: ArrayLike) -> str:
        return graph.constant(value, np.float32)

    def tables(frequencies: str, length: str) -> list[str]:
        positions = graph.op("Range", number(0), length, number(1))
        angles = graph.op("Mul", graph.op("Unsqueeze", positions, graph.constant([1])), frequencies)
        amplitude = number(rope.amplitude)
        waves = [graph.op("Mul", graph.op(wave, angles), amplitude) for wave in ("Cos", "Sin")]
        return [graph.op("Cast", wave, to=graph.element) for wave in waves]

    short = number(rope.frequencies(0).numpy())
    if not rope.long_divisors or decoder.context <= rope.short_context:
        return tables(short, number(decoder.context))
    long = number(rope.frequencies(decoder.context).numpy())
    # Not the mask's width: under graph capture that is the whole context from the start.
    last = graph.op("ReduceMax", last_positions, keepdims=0)
    is_long = graph.op("Greater", last, graph.constant(rope.short_context - 1, np.int32))
    if graph.provider == "cpu":
        # These tables are made anew at each step, so only as far as they are needed.
        length = graph.op("Add", graph.op("Cast", last, to=TensorProto.FLOAT), number(1))
        return tables(graph.op("Where", is_long, long, short), length)
    # A GPU only chooses between tables that were made at load.
    length = number(decoder.context)
    pairs = zip(tables(long, length), tables(short, length), strict=True)
    return [graph.op("Where", is_long, *pair) for pair in pairs]


def _interface(
    decoder: Decoder, element: int, positions: bool
) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    spec = decoder.typical

    def caches(prefix: str, length: str) -> list[ValueInfoProto]:
        shape: list[str | int] = ["batch_size", spec.kv_heads, length, spec.head_size]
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

"""A Gated DeltaNet layer has two fused nodes, each with a state that onnxruntime-genai carries."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from converters.onnx.builder import Builder
from quantizers.model.layers import GatedDeltaNet
from quantizers.model.layers.gated_delta_net import L2_EPSILON

STATES = ("conv", "recurrent")


def state_shapes(layer: GatedDeltaNet) -> dict[str, tuple[int, ...]]:
    conv = (sum(layer.qkv_widths), layer.conv_kernel - 1)
    recurrent = (layer.value_heads, layer.head_size, layer.head_size)
    return dict(zip(STATES, (conv, recurrent), strict=True))


def add_delta_net(
    graph: Builder,
    x: str,
    layer: GatedDeltaNet,
    index: int,
    linear: Callable[[str, str], list[str]],
    vector: Callable[[str], str],
) -> str:
    """Add the layer up to its output projection, given functions that add a matmul and a weight."""

    def reshape(value: str, *sizes: int) -> str:
        return graph.op("Reshape", value, graph.constant([0, 0, *sizes]))

    def swap_axes(value: str) -> str:
        return graph.op("Transpose", value, perm=[0, 2, 1])

    def split(value: str, stem: str, *widths: int) -> list[str]:
        names = [f"{index}.{stem}.{part}" for part in range(len(widths))]
        graph.op("Split", value, graph.constant(widths), outputs=names, axis=-1)
        return names

    def cast(value: str, to: int) -> str:
        """The decay is computed in float32, since the recurrence raises it to high powers."""
        return value if graph.provider == "cpu" else graph.op("Cast", value, to=to)

    def per_head(role: str) -> str:
        return graph.op("MatMul", x, graph.op("Transpose", vector(f"{index}.{role}"), perm=[1, 0]))

    (qkv,), (z,) = linear(x, f"{index}.qkv"), linear(x, f"{index}.z")
    kernel_shape = graph.constant([-1, 1, layer.conv_kernel])
    kernel = graph.op("Reshape", vector(f"{index}.conv"), kernel_shape)
    inputs = swap_axes(qkv), kernel, "", f"past.{index}.conv"
    outputs = f"{index}.convolved", f"present.{index}.conv"
    convolved = graph.op("CausalConvWithState", *inputs, outputs=outputs, activation="silu")
    keys, _, values = layer.qkv_widths
    qk, v = split(swap_axes(convolved), "qk_v", 2 * keys, values)

    heads = reshape(qk, -1, layer.head_size)
    squares = graph.op("ReduceSumSquare", cast(heads, TensorProto.FLOAT), graph.constant([-1]))
    norms = graph.op("Sqrt", graph.op("Add", squares, graph.constant(L2_EPSILON, np.float32)))
    normed = graph.op("Div", heads, cast(norms, graph.element))
    q, k = split(reshape(normed, -1), "q_k", keys, keys)

    bias, rate = (cast(vector(f"{index}.{r}"), TensorProto.FLOAT) for r in ("alpha_bias", "decay"))
    steps = graph.op("Softplus", graph.op("Add", cast(per_head("alpha"), TensorProto.FLOAT), bias))
    decay = cast(graph.op("Mul", steps, rate), graph.element)
    output = graph.op(
        "LinearAttention",
        *(q, k, v, f"past.{index}.recurrent", decay, graph.op("Sigmoid", per_head("beta"))),
        outputs=[f"{index}.mixed", f"present.{index}.recurrent"],
        q_num_heads=layer.key_heads,
        kv_num_heads=layer.value_heads,
        update_rule="gated_delta",
        scale=layer.head_size**-0.5,
    )
    heads, weight = reshape(output, -1, layer.head_size), vector(f"{index}.state_norm")
    normed = graph.op("SimplifiedLayerNormalization", heads, weight, epsilon=layer.epsilon, axis=-1)
    return graph.op("Mul", reshape(normed, -1), graph.op("Mul", z, graph.op("Sigmoid", z)))

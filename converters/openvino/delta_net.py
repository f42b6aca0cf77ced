"""Build a Gated DeltaNet's convolution and recurrence, in the forms that OpenVINO replaces.

The plugins fuse the loop over tokens, and openvino-genai pages both states, only if they find
exactly these steps. Tests check that they do.
"""

from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino import Node, Output

from converters.openvino.nodes import HEADS_FIRST, cut, ints, scalar
from quantizers.model.layers import GatedDeltaNet
from quantizers.model.layers.gated_delta_net import L2_EPSILON

CHANNELS_FIRST = (0, 2, 1)
# These are the loop's inputs of the values, the decay and β.
VALUE_PORT, DECAY_PORT, BETA_PORT = 4, 5, 6


def convolve(layer: GatedDeltaNet, past: Node, x: Node, kernel: Node) -> tuple[Node, Node]:
    """Return the activated convolution of x, and its last `conv_kernel` inputs."""
    new = ops.transpose(x, ints(*CHANNELS_FIRST))
    inputs = ops.concat([past, new], -1)
    outputs = ops.group_convolution(inputs, kernel, [1], [0], [0], [1])
    start = ops.negative(ops.gather(ops.shape_of(new), ints(2), 0))
    activated = ops.transpose(ops.swish(cut(outputs, 2, start)), ints(*CHANNELS_FIRST))
    return activated, cut(inputs, 2, -layer.conv_kernel)


def recur(
    layer: GatedDeltaNet, state: Node, qkv: Node, decay: Node, beta: Node
) -> tuple[Node, Node]:
    """Return the outputs [batch, tokens, heads, head_size], and the state after them."""
    # One node must not split all three. OpenVINO 2026.4 would then leave q and k unrepeated, and
    # give the paged outputs their number of heads.
    keys, size = layer.qkv_widths[0], layer.head_size
    parts = cut(qkv, 2, 0, keys), cut(qkv, 2, keys, 2 * keys), cut(qkv, 2, 2 * keys)
    heads = layer.key_heads, layer.key_heads, layer.value_heads
    q, k, v = (ops.reshape(t, ints(0, 0, n, size), True) for t, n in zip(parts, heads, strict=True))
    if (repeats := layer.value_heads // layer.key_heads) > 1:
        q, k = (ops.gather(t, np.arange(layer.value_heads) // repeats, 2) for t in (q, k))
    q, k, v = (ops.transpose(t, ints(*HEADS_FIRST)) for t in (_l2_norm(q), _l2_norm(k), v))
    head_size = ops.convert(ops.gather(ops.shape_of(q), np.int64(3), 0), ov.Type.f32)
    q = ops.divide(q, ops.power(head_size, scalar(0.5)))
    decay, beta = (ops.transpose(t, ints(*CHANNELS_FIRST)) for t in (decay, beta))
    outputs, state_after = _loop([q, k, v, decay, beta], state)
    return ops.transpose(outputs, ints(*HEADS_FIRST)), ops.reshape(
        state_after, ints(0, 0, 0, 0), True
    )


def _l2_norm(x: Node) -> Node:
    squares = ops.reduce_sum(ops.multiply(x, x), ints(-1), keep_dims=True)
    root = ops.sqrt(ops.add(squares, scalar(L2_EPSILON, 4)))
    return ops.multiply(x, ops.divide(scalar(1, 4), root))


def _loop(sequences: list[Node], state: Node) -> tuple[Output, Output]:
    """Apply the gated delta rule token by token, to q, k, v, the decay and β with heads first."""
    floats = partial(ops.parameter, dtype=np.float32)
    position, before, written = ops.parameter([], np.int32), floats([-1] * 4), floats([-1] * 4)
    tokens = [floats([-1, -1, 1, -1][:rank]) for rank in (4, 4, 4, 3, 3)]
    q, k, v = (ops.squeeze(each, np.int32(2)) for each in tokens[:3])
    decay, beta = tokens[3:]

    def column(x: Node) -> Node:
        return ops.unsqueeze(x, np.int32(-1))

    decayed = ops.multiply(before, column(ops.exp(decay)))
    recalled = ops.reduce_sum(ops.multiply(decayed, key := column(k)), np.int32(-2))
    update = ops.unsqueeze(ops.multiply(ops.subtract(v, recalled), beta), np.int32(-2))
    after = ops.add(decayed, ops.multiply(key, update))
    output = ops.reduce_sum(ops.multiply(after, column(q)), np.int32(-2), keep_dims=True)
    outputs = ops.scatter_update(written, ops.unsqueeze(position, np.int32(0)), output, np.int32(2))

    shape = ops.shape_of(sequences[2])
    count = ops.convert(ops.gather(shape, np.int64(2), 0), ov.Type.i32)
    loop = ops.loop(count, ops.constant(np.True_))
    results = [ops.constant(np.array([True])), after, outputs]
    loop.set_function(ov.Model(results, [position, *tokens, before, written], "delta_rule"))
    for token, sequence in zip(tokens, sequences, strict=True):
        loop.set_sliced_input(token, sequence.output(0), 0, 1, 1, -1, 2)
    loop.set_merged_input(before, state.output(0), after.output(0))
    loop.set_merged_input(written, ops.broadcast(scalar(0), shape).output(0), outputs.output(0))
    loop.set_special_body_ports([0, 0])
    return loop.get_iter_value(outputs.output(0), -1), loop.get_iter_value(after.output(0), -1)

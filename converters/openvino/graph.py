"""The decoder as a stateful OpenVINO model.

The plugins and openvino-genai find attention, RoPE and RMSNorm by the shape of their subgraphs,
so an equivalent arrangement of the same operations can be much slower. Tests check that each
of them is found.
"""

from functools import partial, reduce

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from openvino.op.util import Variable, VariableInfo

from converters.export.tensors import Tensors, as_float
from converters.openvino.weights import Keep, matrix_node
from quantizers.model.description import BlockSpec, Decoder, Rope

MASKED = float(np.finfo(np.float16).min)
HEADS_FIRST = (0, 2, 1, 3)
ACTIVATIONS = {"silu": ops.swish, "relu": ops.relu}


def decoder_model(decoder: Decoder, tensors: Tensors, keep: Keep) -> ov.Model:
    input_ids, attention_mask, position_ids = (
        _input(name, 2, ov.Type.i64) for name in ("input_ids", "attention_mask", "position_ids")
    )
    beam_idx = _input("beam_idx", 1, ov.Type.i32)
    batch = ops.gather(ops.shape_of(input_ids), _ints(0), 0)
    window = decoder.typical.window
    masking = partial(_window_mask, window) if window else _mask
    mask = masking(input_ids, attention_mask)
    rotation = _rotation(decoder.typical.rope, position_ids)
    sinks = []

    def vector(name: str) -> ov.Node:
        values = as_float(name, tensors(name), torch.float32).numpy()
        return ops.constant(values.reshape(1, 1, -1), name=name)

    def linear(x: ov.Node, name: str) -> ov.Node:
        weight = matrix_node(name, tensors(name), keep)
        return ops.matmul(x, weight, False, True, name=f"{name}/MatMul")

    def norm(x: ov.Node, gain: str) -> ov.Node:
        mean_square = ops.reduce_mean(ops.power(x, _scalar(2, 3)), _ints(-1), keep_dims=True)
        root = ops.sqrt(ops.add(mean_square, _scalar(decoder.epsilon, 3)))
        return ops.multiply(vector(gain), ops.multiply(x, ops.divide(_scalar(1, 3), root)))

    def heads(x: ov.Node, spec: BlockSpec, name: str, count: int) -> ov.Node:
        projected = linear(x, name)
        if spec.qkv_bias:
            projected = ops.add(projected, vector(f"{name}_bias"))
        split = ops.reshape(projected, _ints(0, 0, count, spec.head_size), special_zero=True)
        return ops.transpose(split, _ints(*HEADS_FIRST))

    def cached(new: ov.Node, spec: BlockSpec, index: int, part: str) -> ov.Node:
        """Everything so far, with one copy for each query head."""
        info = VariableInfo()
        info.variable_id = f"past_key_values.{index}.{part}present.{index}.{part}"
        info.data_shape = ov.PartialShape([-1, spec.kv_heads, -1, spec.head_size])
        info.data_type = ov.Type.f32
        variable = Variable(info)
        shape = ops.concat([batch, _ints(spec.kv_heads, 0, spec.head_size)], 0)
        past = ops.read_value(ops.broadcast(_scalar(0), shape), variable)
        present = ops.concat([ops.gather(past, beam_idx, 0), new], -2)
        sinks.append(ops.assign(present, variable))
        if spec.heads == spec.kv_heads:
            return present
        copies = _ints(1, 1, spec.heads // spec.kv_heads, 1, 1)
        spread = ops.broadcast(ops.unsqueeze(present, 2), copies, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(spread, _ints(0, spec.heads, -1, spec.head_size), special_zero=True)

    def attention(x: ov.Node, spec: BlockSpec, index: int) -> ov.Node:
        q = _rotate(spec, heads(x, spec, f"{index}.q", spec.heads), rotation)
        k = _rotate(spec, heads(x, spec, f"{index}.k", spec.kv_heads), rotation)
        v = heads(x, spec, f"{index}.v", spec.kv_heads)
        keys, values = cached(k, spec, index, "key"), cached(v, spec, index, "value")
        scale = _scalar(spec.head_size**-0.5)
        mixed = ops.scaled_dot_product_attention(q, keys, values, mask, scale)
        width = spec.heads * spec.head_size
        joined = ops.reshape(ops.transpose(mixed, _ints(*HEADS_FIRST)), _ints(0, 0, width), True)
        return linear(joined, f"{index}.o")

    def feed_forward(x: ov.Node, spec: BlockSpec, index: int) -> ov.Node:
        gate = ACTIVATIONS[spec.activation](linear(x, f"{index}.gate"))
        return linear(ops.multiply(gate, linear(x, f"{index}.up")), f"{index}.down")

    table = matrix_node("embedding", tensors("embedding"), keep)
    stream = ops.gather(table, ops.convert(input_ids, ov.Type.i32), 0)
    for index, spec in enumerate(decoder.blocks):
        stream = ops.add(stream, attention(norm(stream, f"{index}.attn_norm"), spec, index))
        stream = ops.add(stream, feed_forward(norm(stream, f"{index}.ffn_norm"), spec, index))
    x = norm(stream, "final_norm")
    logits = ops.matmul(x, table, False, True) if decoder.tied else linear(x, "head")
    logits.output(0).get_tensor().set_names({"logits"})
    inputs = [input_ids, attention_mask, position_ids, beam_idx]
    return ov.Model([ops.result(logits)], sinks, inputs, "decoder")


def _input(name: str, rank: int, kind: ov.Type) -> ov.op.Parameter:
    parameter = ops.parameter([-1] * rank, kind, name=name)
    parameter.output(0).get_tensor().set_names({name})
    return parameter


def _ints(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int64))


def _scalar(value: float, rank: int = 0) -> ov.Node:
    return ops.constant(np.full([1] * rank, value, np.float32))


def _mask(input_ids: ov.Node, attention_mask: ov.Node) -> ov.Node:
    """[batch, 1, new tokens, all tokens], to add to the scores."""
    zero, one = ops.constant(np.int64(0)), ops.constant(np.int64(1))
    new, total = (ops.gather(ops.shape_of(ids), one, 0) for ids in (input_ids, attention_mask))
    queries = ops.unsqueeze(ops.range(ops.subtract(total, new), total, one, "i64"), _ints(0, 1, 3))
    keys = ops.unsqueeze(ops.range(zero, total, one, "i64"), _ints(0, 1, 2))
    visible = ops.logical_and(ops.less_equal(keys, queries), _real_tokens(attention_mask))
    return ops.select(visible, _scalar(0), _scalar(MASKED))


def _window_mask(window: int, input_ids: ov.Node, attention_mask: ov.Node) -> ov.Node:
    """The same with a sliding window, in the steps that transformers' export leaves.

    Even the idle steps are needed. Paged attention drops the mask, and keeps the window only if it
    finds this chain; the NPU plugin pads the cache, and mends the window only if it finds it.
    """
    zero, one, true = (ops.constant(value) for value in (np.int64(0), np.int64(1), np.True_))

    def along(axes: tuple[int, ...], start: ov.Node, stop: ov.Node) -> ov.Node:
        return reduce(ops.unsqueeze, axes, ops.range(start, stop, one, "i64"))

    ids_shape, mask_shape = ops.shape_of(input_ids), ops.shape_of(attention_mask)
    # Of the two lengths only `past` may be a Gather, or the NPU plugin can mistake them.
    new = ops.squeeze(ops.gather(ids_shape, _ints(1), 0), _ints(0))
    past = ops.gather(ops.subtract(mask_shape, ids_shape), one, 0)
    queries = along((0, 1, 3), past, ops.add(past, new))
    keys = along((0, 1, 2), zero, ops.add(new, past))
    near = ops.greater(keys, ops.add(queries, ops.constant(np.int64(-window))))
    visible = ops.bitwise_and(ops.bitwise_and(true, near), ops.less_equal(keys, queries))
    visible = ops.bitwise_and(ops.bitwise_and(true, visible), _real_tokens(attention_mask))
    visible = ops.broadcast(visible, _ints(1, 1, 1, 1), broadcast_spec="BIDIRECTIONAL")
    scores = ops.select(visible, _scalar(0), _scalar(MASKED))
    return ops.slice(scores, _ints(0), ops.gather(mask_shape, _ints(1), 0), _ints(1), _ints(3))


def _real_tokens(attention_mask: ov.Node) -> ov.Node:
    return ops.convert(ops.unsqueeze(attention_mask, _ints(1, 2)), ov.Type.boolean)


def _rotation(rope: Rope, position_ids: ov.Node) -> list[ov.Node]:
    """Cosines and sines, each [batch, 1, new tokens, rotated channels]."""
    frequencies = _frequencies(rope, 0)
    if rope.long_divisors:
        last = ops.reduce_max(position_ids, _ints(0, 1), keep_dims=False)
        is_long = ops.greater_equal(last, ops.constant(np.int64(rope.short_context)))
        frequencies = ops.select(is_long, _frequencies(rope, rope.short_context + 1), frequencies)
    positions = ops.convert(ops.unsqueeze(position_ids, 1), ov.Type.f32)
    angles = ops.transpose(ops.matmul(frequencies, positions, False, False), _ints(0, 2, 1))
    angles = ops.concat([angles, angles], -1)
    waves = [ops.cos(angles), ops.sin(angles)]
    if rope.amplitude != 1:
        waves = [ops.multiply(wave, _scalar(rope.amplitude, 3)) for wave in waves]
    return [ops.unsqueeze(wave, 1) for wave in waves]


def _frequencies(rope: Rope, length: int) -> ov.Node:
    return ops.constant(rope.frequencies(length).numpy().reshape(1, -1, 1))


def _rotate(spec: BlockSpec, x: ov.Node, rotation: list[ov.Node]) -> ov.Node:
    """Pairs are always (j, j + size/2) here; see `paired`."""
    size, end = spec.rope.size, np.iinfo(np.int64).max

    def channels(of: ov.Node, start: int, stop: int) -> ov.Node:
        return ops.slice(of, _ints(start), _ints(stop), _ints(1), _ints(3))

    turning = x if size == spec.head_size else channels(x, 0, size)
    negated = ops.multiply(channels(turning, size // 2, end), _scalar(-1))
    swapped = ops.concat([negated, channels(turning, 0, size // 2)], -1)
    turned = ops.add(ops.multiply(turning, rotation[0]), ops.multiply(swapped, rotation[1]))
    return turned if turning is x else ops.concat([turned, channels(x, size, end)], -1)

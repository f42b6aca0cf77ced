"""Build the decoder as a stateful OpenVINO model.

The plugins and openvino-genai find attention, RoPE, RMSNorm and experts by the shape of their
subgraphs, so an equivalent arrangement of the same operations can be much slower. Tests check that
each of them is found.

openvino-genai applies a LoRA to the MatMul whose name contains the name of the source's module. So
each module is one MatMul of that name, with its rows in the source's order.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from openvino import Node
from openvino.op.util import Variable
from openvino.utils.node_factory import NodeFactory

from converters.export.headroom import headroom
from converters.export.modules import Modules, fused_with
from converters.export.tensors import as_float, permute_to_halves
from converters.export.value_heads import in_saved_order
from converters.openvino.delta_net import convolve, recur
from converters.openvino.nodes import HEADS_FIRST, cut, ints, read_state, scalar
from converters.openvino.weights import FUSED, Spill, matrix_node
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention, GatedDeltaNet, Layer, MoE
from quantizers.model.rope import Rope
from quantizers.qtypes.qtype import Tensors, join_rows

MASKED = float(np.finfo(np.float16).min)
ACTIVATIONS = {
    "silu": ops.swish,
    "relu": ops.relu,
    "gelu_pytorch_tanh": partial(ops.gelu, approximation_mode="TANH"),
}


def decoder_model(decoder: Decoder, tensors: Tensors, spill: Spill, modules: Modules) -> ov.Model:
    tensors = in_saved_order(decoder, tensors)
    input_ids, attention_mask, position_ids = (
        _input(name, 2, ov.Type.i64) for name in ("input_ids", "attention_mask", "position_ids")
    )
    beam_idx = _input("beam_idx", 1, ov.Type.i32)
    batch = ops.gather(ops.shape_of(input_ids), ints(0), 0)
    mask_for = cache(partial(_mask, input_ids, attention_mask))
    new_tokens_mask = cache(partial(_new_tokens_mask, input_ids, attention_mask))
    query_scales = cache(partial(_query_scales, position_ids))
    rope_tables = {rope: _rope_tables(rope, position_ids) for rope in decoder.ropes}
    fused, shapes = fused_with(modules), decoder.shapes()
    sinks = []  # the nodes that store the KV cache
    projected: dict[str, Node] = {}  # outputs of fused modules that are not used yet

    def constant(names: Sequence[str], *shape: int) -> Node:
        values = as_float(names[0], join_rows(list(map(tensors, names))), torch.float32).numpy()
        return ops.constant(values.reshape(shape), name=FUSED.join(names))

    def matmul(x: Node, weight: Node, *names: str) -> Node:
        return ops.matmul(x, weight, False, True, name=f"{modules.get(names, names[0])}/MatMul")

    def project(x: Node, names: tuple[str, ...], biased: bool) -> list[Node]:
        moe = decoder.experts_in(names[0])
        matrix = join_rows(list(map(tensors, names)))
        weight = matrix_node(FUSED.join(names), matrix, spill, [moe.num_experts] if moe else [])
        output = matmul(x, weight, *names)
        if biased:
            output = ops.add(output, constant([f"{name}_bias" for name in names], 1, 1, -1))
        if len(names) == 1:
            return [output]
        return ops.variadic_split(output, 2, ints(*(shapes[name][0] for name in names))).outputs()

    def linear(x: Node, name: str, biased: bool = False) -> Node:
        if name not in projected:
            names = fused.get(name, (name,))
            projected.update(zip(names, project(x, names, biased), strict=True))
        return projected.pop(name)

    def normalized(x: Node, rank: int) -> Node:
        mean_square = ops.reduce_mean(ops.power(x, scalar(2, rank)), ints(-1), keep_dims=True)
        root = ops.sqrt(ops.add(mean_square, scalar(decoder.epsilon, rank)))
        return ops.multiply(x, ops.divide(scalar(1, rank), root))

    def norm(x: Node, name: str, rank: int = 3) -> Node:
        normed = normalized(x, rank)
        return ops.multiply(constant([name], *[1] * (rank - 1), -1), normed)

    def split_heads(x: Node, layer: Attention, name: str, count: int) -> Node:
        output = linear(x, name, layer.qkv_bias)
        return ops.reshape(output, ints(0, 0, count, shapes[name][0] // count), special_zero=True)

    def cached(new: Node, layer: Attention, index: int, part: str) -> Node:
        """Append new keys or values to the cache, and return all of them."""
        name = f"past_key_values.{index}.{part}present.{index}.{part}"
        variable, past = read_state(name, [layer.kv_heads, -1, layer.head_size], batch, beam_idx)
        present = ops.concat([past, new], -2)
        sinks.append(ops.assign(present, variable))
        return present

    def attention(x: Node, layer: Attention, index: int) -> Node:
        q = split_heads(x, layer, f"{index}.q", layer.heads)
        if layer.output_gate:
            q, gate = ops.variadic_split(q, 3, ints(layer.head_size, layer.head_size)).outputs()
        k = split_heads(x, layer, f"{index}.k", layer.kv_heads)
        v = k if layer.k_eq_v else split_heads(x, layer, f"{index}.v", layer.kv_heads)
        if layer.qk_norm:
            q, k = norm(q, f"{index}.q_norm", 4), norm(k, f"{index}.k_norm", 4)
        v = normalized(v, 4) if layer.v_norm else v
        q, k, v = (ops.transpose(each, ints(*HEADS_FIRST)) for each in (q, k, v))
        if layer.rope.size:
            q, k = (_rotate(layer, each, rope_tables[layer.rope]) for each in (q, k))
        if layer.temperature:
            q = ops.multiply(q, query_scales(*layer.temperature))
        keys, values = cached(k, layer, index, "key"), cached(v, layer, index, "value")
        attend = _capped_attention if layer.score_cap else _fused_attention
        output = attend(layer, q, keys, values, mask_for(layer.window))
        width = layer.heads * layer.head_size
        joined = ops.reshape(ops.transpose(output, ints(*HEADS_FIRST)), ints(0, 0, width), True)
        if layer.output_gate:
            joined = ops.multiply(joined, ops.sigmoid(ops.reshape(gate, ints(0, 0, width), True)))
        return linear(joined, f"{index}.o", layer.o_bias)

    def delta_net(x: Node, layer: GatedDeltaNet, index: int) -> Node:
        def state(kind: str, *shape: int) -> tuple[Variable, Node]:
            name = f"cache_params.past.{kind}.{index}cache_params.present.{kind}.{index}"
            return read_state(name, list(shape), batch, beam_idx)

        def per_head(role: str) -> Node:
            return matmul(
                x, constant([f"{index}.{role}"], layer.value_heads, -1), f"{index}.{role}"
            )

        x = ops.multiply(x, new_tokens_mask())  # padding must leave the states at zero
        channels, size = sum(layer.qkv_widths), layer.head_size
        conv_variable, past = state("conv", channels, layer.conv_kernel)
        kernel = constant([f"{index}.conv"], channels, 1, 1, -1)
        qkv, conv_after = convolve(layer, past, linear(x, f"{index}.qkv"), kernel)
        bias, rate = (constant([f"{index}.{role}"], 1, 1, -1) for role in ("alpha_bias", "decay"))
        decay = ops.multiply(ops.softplus(ops.add(per_head("alpha"), bias)), rate)
        variable, past = state("ssm", layer.value_heads, size, size)
        output, after = recur(layer, past, qkv, decay, ops.sigmoid(per_head("beta")))
        sinks.extend([ops.assign(conv_after, conv_variable), ops.assign(after, variable)])
        normed = norm(output, f"{index}.state_norm", 4)
        joined = ops.reshape(normed, ints(0, 0, layer.value_heads * size), True)
        return linear(ops.multiply(joined, ops.swish(linear(x, f"{index}.z"))), f"{index}.out")

    def feed_forward(x: Node, layer: MLP, index: int, prefix: str = "") -> Node:
        gate, up = (linear(x, f"{index}.{prefix}{role}", layer.ffn_bias) for role in ("gate", "up"))
        inner = ops.multiply(_activate(layer, gate), _scale(up, 1 / headroom(layer)))
        return _scale(linear(inner, f"{index}.{prefix}down", layer.ffn_bias), headroom(layer))

    def experts(x: Node, layer: MoE, index: int) -> Node:
        """Compute an MoE as if every expert read every token.

        The plugins compute only the routed experts, provided that they find exactly these steps,
        including the reshapes that change nothing.
        """
        count, name = layer.num_experts, f"{index}.router"
        tokens = ops.reshape(x, ints(-1, layer.hidden), special_zero=False)
        scores = ops.matmul(tokens, constant([name], count, -1), False, True, name=f"{name}/MatMul")
        by_expert = ints(count, -1, layer.hidden)
        copies = ops.reshape(ops.tile(tokens, ints(count, 1)), by_expert, False)
        outputs = ops.reshape(feed_forward(copies, layer, index), by_expert, False)
        weights = ops.transpose(_routing_weights(layer, scores), ints(1, 0))
        weights = ops.unsqueeze(ops.reshape(weights, ints(count, -1), False), 2)
        total = ops.reduce_sum(ops.multiply(outputs, weights), ints(0))
        routed = ops.reshape(total, ops.shape_of(x), False)
        if not layer.shared_expert:
            return routed
        name = f"{index}.shared_router"
        weight = ops.sigmoid(matmul(x, constant([name], 1, -1), name))
        return ops.add(
            routed, ops.multiply(feed_forward(x, layer.expert, index, "shared_"), weight)
        )

    table = matrix_node("embedding", tensors("embedding"), spill)
    embedded = ops.gather(table, ops.convert(input_ids, ov.Type.i32), 0)
    residual = _scale(embedded, decoder.embedding_scale)
    subgraphs: dict[type[Layer], Callable[..., Node]]
    subgraphs = {Attention: attention, GatedDeltaNet: delta_net, MLP: feed_forward, MoE: experts}
    for index, block in enumerate(decoder.blocks):
        for layer in block:
            update = subgraphs[type(layer)](norm(residual, f"{index}.{layer.norm}"), layer, index)
            if layer.post_norm:
                update = norm(update, f"{index}.{layer.output_norm}")
            residual = ops.add(residual, _scale(update, layer.residual_scale))
            if layer.output_scale:
                residual = ops.multiply(residual, constant([f"{index}.output_scale"], 1, 1, 1))
    x = norm(residual, "final_norm")
    logits = matmul(x, table, "head") if decoder.tied else linear(x, "head")
    logits = _soft_cap(logits, 1 / decoder.logit_divisor, decoder.logit_cap)
    logits.output(0).get_tensor().set_names({"logits"})
    inputs = [input_ids, attention_mask, position_ids, beam_idx]
    return ov.Model([ops.result(logits)], sinks, inputs, "decoder")


def _input(name: str, rank: int, dtype: ov.Type) -> ov.op.Parameter:
    parameter = ops.parameter([-1] * rank, dtype, name=name)
    parameter.output(0).get_tensor().set_names({name})
    return parameter


def _scale(x: Node, factor: float) -> Node:
    return x if factor == 1 else ops.multiply(x, scalar(factor))


def _soft_cap(x: Node, factor: float, cap: float | None) -> Node:
    return _scale(ops.tanh(_scale(x, factor / cap)), cap) if cap else _scale(x, factor)


def _activate(layer: MLP, gate: Node) -> Node:
    if isinstance(layer, MoE) and layer.activation == "silu":
        # `ops.swish` adds a second input, with which the plugins do not recognise experts.
        return NodeFactory("opset13").create("Swish", gate.outputs())
    return ACTIVATIONS[layer.activation](gate)


def _fused_attention(layer: Attention, q: Node, keys: Node, values: Node, mask: Node) -> Node:
    def repeat_kv(x: Node) -> Node:
        copies = ints(1, 1, layer.heads // layer.kv_heads, 1, 1)
        spread = ops.broadcast(ops.unsqueeze(x, 2), copies, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(spread, ints(0, layer.heads, -1, layer.head_size), special_zero=True)

    if layer.kv_heads < layer.heads:
        keys, values = repeat_kv(keys), repeat_kv(values)
    return ops.scaled_dot_product_attention(q, keys, values, mask, scalar(layer.scale))


def _capped_attention(layer: Attention, q: Node, keys: Node, values: Node, mask: Node) -> Node:
    """Compute attention step by step, since no fused attention has a soft cap.

    openvino-genai cannot turn this into paged attention.
    """

    def regroup(count: int, x: Node) -> Node:
        """Regroup into `count` heads. Query heads that share keys become one, so none is copied."""
        return ops.reshape(x, ints(0, count, -1, 0), special_zero=True)

    scores = regroup(layer.heads, ops.matmul(regroup(layer.kv_heads, q), keys, False, True))
    probs = ops.softmax(ops.add(_soft_cap(scores, layer.scale, layer.score_cap), mask), 3)
    output = ops.matmul(regroup(layer.kv_heads, probs), values, False, False)
    return regroup(layer.heads, output)


def _routing_weights(moe: MoE, scores: Node) -> Node:
    """Return the routing weights as [tokens, experts], with 0 for experts that are not chosen."""
    best = ops.topk(ops.softmax(scores, 1), np.int64(moe.top_k), 1, "max", "value")
    weights, chosen = best.outputs()
    if not moe.raw_routing_weights:
        weights = ops.divide(weights, ops.reduce_sum(weights, ints(1), keep_dims=True))
    zeros = ops.broadcast(scalar(0), ops.shape_of(scores))
    return ops.scatter_elements_update(zeros, chosen, weights, np.int64(1))


def _mask(input_ids: Node, attention_mask: Node, window: int | None) -> Node:
    """Return the causal mask to add to the scores, as [batch, 1, new tokens, all tokens]."""
    if window:
        return _window_mask(window, input_ids, attention_mask)
    zero, one = ops.constant(np.int64(0)), ops.constant(np.int64(1))
    new, total = (ops.gather(ops.shape_of(ids), one, 0) for ids in (input_ids, attention_mask))
    queries = ops.unsqueeze(ops.range(ops.subtract(total, new), total, one, "i64"), ints(0, 1, 3))
    keys = ops.unsqueeze(ops.range(zero, total, one, "i64"), ints(0, 1, 2))
    visible = ops.logical_and(ops.less_equal(keys, queries), _padding_mask(attention_mask))
    return ops.select(visible, scalar(0), scalar(MASKED))


def _window_mask(window: int, input_ids: Node, attention_mask: Node) -> Node:
    """Return the mask for a sliding window, in the steps that an export from transformers has.

    Even the steps that change nothing are needed. Paged attention drops the mask, and keeps the
    window only if it finds this chain. The NPU plugin pads the cache, and likewise corrects the
    window only if it finds this chain.
    """
    zero, one, true = (ops.constant(value) for value in (np.int64(0), np.int64(1), np.True_))

    def positions(axes: tuple[int, ...], start: Node, stop: Node) -> Node:
        return reduce(ops.unsqueeze, axes, ops.range(start, stop, one, "i64"))

    ids_shape, mask_shape = ops.shape_of(input_ids), ops.shape_of(attention_mask)
    # Of the two lengths only `past` may be a Gather, or the NPU plugin can mistake them.
    new = ops.squeeze(ops.gather(ids_shape, ints(1), 0), ints(0))
    past = ops.gather(ops.subtract(mask_shape, ids_shape), one, 0)
    queries = positions((0, 1, 3), past, ops.add(past, new))
    keys = positions((0, 1, 2), zero, ops.add(new, past))
    near = ops.greater(keys, ops.add(queries, ops.constant(np.int64(-window))))
    visible = ops.bitwise_and(ops.bitwise_and(true, near), ops.less_equal(keys, queries))
    visible = ops.bitwise_and(ops.bitwise_and(true, visible), _padding_mask(attention_mask))
    visible = ops.broadcast(visible, ints(1, 1, 1, 1), broadcast_spec="BIDIRECTIONAL")
    scores = ops.select(visible, scalar(0), scalar(MASKED))
    return ops.slice(scores, ints(0), ops.gather(mask_shape, ints(1), 0), ints(1), ints(3))


def _new_tokens_mask(input_ids: Node, attention_mask: Node) -> Node:
    """Return [batch, new tokens, 1], which is 0 for padding and 1 for all other tokens."""
    start = ops.negative(ops.gather(ops.shape_of(input_ids), ints(1), 0))
    return ops.convert(ops.unsqueeze(cut(attention_mask, 1, start), ints(2)), ov.Type.f32)


def _padding_mask(attention_mask: Node) -> Node:
    return ops.convert(ops.unsqueeze(attention_mask, ints(1, 2)), ov.Type.boolean)


def _query_scales(position_ids: Node, beta: float, length: int) -> Node:
    """Return the factor of each token's query, as [batch, 1, new tokens, 1]."""
    spans = ops.divide(position_ids, ops.constant(np.int64(length)))
    logs = ops.log(ops.add(ops.convert(spans, ov.Type.f32), scalar(1)))
    return ops.unsqueeze(ops.add(_scale(logs, beta), scalar(1)), ints(1, 3))


def _rope_tables(rope: Rope, position_ids: Node) -> list[Node]:
    """Return the cosines and the sines, each [batch, 1, new tokens, rotated channels]."""
    frequencies = _frequencies(rope, 0)
    if rope.long_divisors:
        last = ops.reduce_max(position_ids, ints(0, 1), keep_dims=False)
        is_long = ops.greater_equal(last, ops.constant(np.int64(rope.short_context)))
        frequencies = ops.select(is_long, _frequencies(rope, rope.short_context + 1), frequencies)
    positions = ops.convert(ops.unsqueeze(position_ids, 1), ov.Type.f32)
    angles = ops.transpose(ops.matmul(frequencies, positions, False, False), ints(0, 2, 1))
    angles = ops.concat([angles, angles], -1)
    waves = [ops.cos(angles), ops.sin(angles)]
    if rope.amplitude != 1:
        waves = [ops.multiply(wave, scalar(rope.amplitude, 3)) for wave in waves]
    return [ops.unsqueeze(wave, 1) for wave in waves]


def _frequencies(rope: Rope, length: int) -> Node:
    return ops.constant(rope.frequencies(length).numpy().reshape(1, -1, 1))


def _rotate(layer: Attention, x: Node, tables: list[Node]) -> Node:
    """Apply RoPE. The plugins fuse it only for the pairs (j, j + size/2).

    So interleaved channels are reordered first. Queries and keys are reordered alike, and the
    scores do not change.
    """
    size = layer.rope.size
    if layer.rope.interleaved:
        x = ops.gather(x, ints(*permute_to_halves(layer, layer.head_size)), 3)
    rotary = x if size == layer.head_size else cut(x, 3, 0, size)
    negated = ops.multiply(cut(rotary, 3, size // 2), scalar(-1))
    swapped = ops.concat([negated, cut(rotary, 3, 0, size // 2)], -1)
    rotated = ops.add(ops.multiply(rotary, tables[0]), ops.multiply(swapped, tables[1]))
    return rotated if rotary is x else ops.concat([rotated, cut(x, 3, size)], -1)

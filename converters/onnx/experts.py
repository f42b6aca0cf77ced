"""A block's experts become one node, MoE or QMoE, which computes only the routed experts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from converters.export.tensors import as_float
from converters.onnx import weights
from converters.onnx.builder import Builder
from quantizers.model.layers import MoE
from quantizers.qtypes.qtype import Quantized, QuantType, Stored, Tensors

# These attributes mean silu(gate) · up, with the rows of gate and up alternating in one tensor.
SWIGLU = {"swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}


def add_moe(graph: Builder, x: str, logits: str, moe: MoE, index: int, tensors: Tensors) -> str:
    """Add the experts of block `index`, given the router's logits, and return their output."""
    inputs = [x, graph.op("Reshape", logits, graph.constant([-1, moe.num_experts]))]
    settings: dict[str, Any] = {"k": moe.top_k, "normalize_routing_weights": 1}
    settings |= {"activation_type": "swiglu", **SWIGLU}
    qtype, fc1 = _store(graph, moe.num_experts, tensors, f"{index}.gate", f"{index}.up")
    down_qtype, fc2 = _store(graph, moe.num_experts, tensors, f"{index}.down")
    assert qtype == down_qtype, "a block's experts were planned with one type"
    if qtype:
        settings |= {"expert_weight_bits": qtype.bits, "block_size": qtype.group}
        if graph.provider == "cpu":
            settings["accuracy_level"] = weights.INT8_ACTIVATIONS
        else:  # otherwise CUDA takes the bytes to be in the order of its own kernels
            settings["weights_prepacked"] = 0
        # An empty name skips an optional input, such as a bias.
        zero_points = ["", "", "", "", fc1[2], fc2[2]] if qtype.offset else []
        output = graph.op("QMoE", *inputs, *fc1[:2], "", *fc2[:2], *zero_points, **settings)
    else:
        output = graph.op("MoE", *inputs, *fc1, "", *fc2, **settings)
    if not moe.raw_routing_weights:
        return output
    # The CPU's QMoE normalizes the routing weights whatever it is told, so that is undone.
    probs, names = graph.op("Softmax", logits), [f"{index}.shares", f"{index}.chosen"]
    top_probs = graph.op("TopK", probs, graph.constant([moe.top_k]), outputs=names)
    return graph.op("Mul", output, graph.op("ReduceSum", top_probs, graph.constant([-1])))


def _store(
    graph: Builder, count: int, tensors: Tensors, *names: str
) -> tuple[QuantType | None, list[str]]:
    """Write stacks of experts as [experts, rows, columns], packing one expert at a time.

    The rows of several stacks alternate. Return their type, and the names as `weights.store` does.
    """
    name, stacks = "+".join(names), [tensors(each) for each in names]

    def per_expert(convert: Callable[[Any], NDArray[Any]]) -> Iterator[NDArray[Any]]:
        for expert in range(count):
            parts = [convert(_expert_slice(stack, expert, count)) for stack in stacks]
            yield np.stack(parts, 1).reshape(len(parts) * len(parts[0]), -1)

    if not isinstance(stacks[0], Quantized):
        floats = per_expert(lambda matrix: as_float(name, matrix, graph.storage).numpy())
        return None, [weights.widen(graph, graph.stacked(name, floats), graph.storage)]
    codes = graph.stacked(f"{name}.codes", per_expert(weights.pack_codes))
    scales = graph.stacked(f"{name}.scales", per_expert(lambda matrix: matrix.scales.numpy()))
    values = [codes, weights.widen(graph, scales, torch.float16)]
    if stacks[0].qtype.offset:
        values.append(graph.stacked(f"{name}.zero_points", per_expert(weights.pack_zero_points)))
    return stacks[0].qtype, values


def _expert_slice(stack: Stored, expert: int, count: int) -> Stored:
    size = len(stack.codes if isinstance(stack, Quantized) else stack) // count
    rows = slice(expert * size, (expert + 1) * size)
    return stack.rows(rows) if isinstance(stack, Quantized) else stack[rows]

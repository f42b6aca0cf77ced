"""A block's experts as one node, MoE or QMoE, which computes only those that a token is sent to."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.export.tensors import as_float
from converters.onnx import weights
from converters.onnx.builder import Builder
from quantizers.model.layers.moe import MoE
from quantizers.qtypes.qtype import Quantized, QuantType, Stored, Tensors

# silu(gate) · up, with the rows of the two alternating in one tensor.
SWIGLU = {"swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}


def mix_experts(
    graph: Builder, x: str, scores: str, experts: MoE, index: int, tensors: Tensors
) -> str:
    """`scores` are the router's."""
    inputs = [x, graph.op("Reshape", scores, graph.constant([-1, experts.num_experts]))]
    settings: dict[str, Any] = {"k": experts.top_k, "normalize_routing_weights": 1}
    settings |= {"activation_type": "swiglu", **SWIGLU}
    qtype, first = _store(graph, experts.num_experts, tensors, f"{index}.gate", f"{index}.up")
    down_qtype, second = _store(graph, experts.num_experts, tensors, f"{index}.down")
    assert qtype == down_qtype, "a block's experts were planned on one grid"
    if qtype:
        settings |= {"expert_weight_bits": qtype.bits, "block_size": qtype.group}
        # Unless told otherwise, CUDA takes the bytes to be in the order of its own kernels.
        cpu = graph.provider == "cpu"
        settings |= (
            {"accuracy_level": weights.INT8_ACTIVATIONS} if cpu else {"weights_prepacked": 0}
        )
        zero_points = ["", "", "", "", first[2], second[2]] if qtype.offset else []
        mixed = graph.op("QMoE", *inputs, *first[:2], "", *second[:2], *zero_points, **settings)
    else:
        mixed = graph.op("MoE", *inputs, *first, "", *second, **settings)
    if not experts.raw_routing_weights:
        return mixed
    # The CPU's QMoE divides the shares by their sum whatever it is told, so that is undone.
    chances, names = graph.op("Softmax", scores), [f"{index}.shares", f"{index}.chosen"]
    shares = graph.op("TopK", chances, graph.constant([experts.top_k]), outputs=names)
    return graph.op("Mul", mixed, graph.op("ReduceSum", shares, graph.constant([-1])))


def _store(
    graph: Builder, count: int, tensors: Tensors, *names: str
) -> tuple[QuantType | None, list[str]]:
    """As `weights.store`, but [experts, rows, columns], and packed an expert at a time."""
    name, stacks = "+".join(names), [tensors(each) for each in names]

    def layers(convert: Callable[[Any], NDArray[Any]]) -> Iterator[NDArray[Any]]:
        for expert in range(count):
            parts = [convert(_expert_of(stack, expert, count)) for stack in stacks]
            yield np.stack(parts, 1).reshape(len(parts) * len(parts[0]), -1)

    if not isinstance(stacks[0], Quantized):
        floats = layers(lambda matrix: as_float(name, matrix, graph.storage).numpy())
        return None, [weights.widen(graph, graph.stacked(name, floats))]
    codes = graph.stacked(f"{name}.codes", layers(weights.pack_codes))
    scales = graph.stacked(f"{name}.scales", layers(lambda matrix: matrix.scales.numpy()))
    values = [codes, weights.widen_scales(graph, scales)]
    if stacks[0].qtype.offset:
        values.append(graph.stacked(f"{name}.zero_points", layers(weights.pack_zero_points)))
    return stacks[0].qtype, values


def _expert_of(stack: Stored, expert: int, count: int) -> Stored:
    size = len(stack.codes if isinstance(stack, Quantized) else stack) // count
    rows = slice(expert * size, (expert + 1) * size)
    return stack.rows(rows) if isinstance(stack, Quantized) else stack[rows]

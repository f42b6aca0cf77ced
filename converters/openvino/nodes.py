"""These are the small nodes that all parts of a graph use."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino import Node
from openvino.op.util import Variable, VariableInfo

HEADS_FIRST = (0, 2, 1, 3)
END = np.iinfo(np.int64).max


def ints(*values: int) -> Node:
    return ops.constant(np.array(values, np.int64))


def scalar(value: float, rank: int = 0) -> Node:
    return ops.constant(np.full([1] * rank, value, np.float32))


def cut(x: Node, axis: int, start: int | Node, stop: int = END) -> Node:
    first = ints(start) if isinstance(start, int) else start
    return ops.slice(x, first, ints(stop), ints(1), ints(axis))


def read_state(name: str, shape: list[int], batch: Node, beam_idx: Node) -> tuple[Variable, Node]:
    """Declare a state that starts as zeros, and read it. An axis of -1 starts empty, and grows."""
    info = VariableInfo()
    info.variable_id, info.data_type = name, ov.Type.f32
    info.data_shape = ov.PartialShape([-1, *shape])
    variable = Variable(info)
    initial = ops.broadcast(scalar(0), ops.concat([batch, ints(*(max(0, n) for n in shape))], 0))
    return variable, ops.gather(ops.read_value(initial, variable), beam_idx, 0)

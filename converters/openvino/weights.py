"""Store matrices in an OpenVINO graph, in the pattern that its plugins keep compressed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch

from converters.export.tensors import Bytes, as_float, pack_bits, raw_bytes
from quantizers.qtypes.qtype import Quantized, Stored

Spill = Callable[[Bytes], Bytes]  # copies bytes to a mapped file, and returns the copy
ALIGNMENT = 64
WIDENED = "/widened"  # ends the name of a Convert from a float16 matrix
FUSED = "+"  # joins the names of the tensors that one constant holds


@contextmanager
def spill_file(folder: Path, capacity: int) -> Iterator[Spill]:
    """Yield a function that moves data to a mapped temporary file.

    OpenVINO saves a model only when all its constants exist, which would otherwise fill the memory.
    The constants do not keep the mapping alive, so save the model inside the `with`.
    """
    with tempfile.TemporaryFile(dir=folder) as scratch:
        scratch.truncate(capacity)
        mapped = np.memmap(scratch, np.uint8, "r+", shape=capacity)
        scratch.seek(0)

        def spill(data: Bytes) -> Bytes:
            start = scratch.seek(-scratch.tell() % ALIGNMENT, 1)
            # On a full disk a write raises an error, whereas assigning to the map raises SIGBUS.
            scratch.write(np.ascontiguousarray(data).data)
            scratch.flush()
            return mapped[start : start + data.nbytes]

        yield spill


def mark_decompression(path: Path) -> None:
    """Tell the plugins not to fold float16 matrices into float32 copies when they load the model.

    Python cannot put this attribute on a node, so it is added to the saved graph.
    """
    graph = ElementTree.parse(path)
    for layer in graph.iterfind("layers/layer"):
        if layer.get("name", "").endswith(WIDENED):
            info = ElementTree.SubElement(layer, "rt_info")
            ElementTree.SubElement(info, "attribute", name="decompression", version="0")
    graph.write(path, encoding="utf-8", xml_declaration=True)


def matrix_node(name: str, matrix: Stored, spill: Spill, experts: Sequence[int] = ()) -> ov.Node:
    """Return the subgraph that dequantizes a matrix: (codes − zero point) × scale, as float32.

    Its shape is [rows, columns], or [experts, rows, columns] for a stack of experts.
    """
    count, columns = (matrix.codes if isinstance(matrix, Quantized) else matrix).shape
    rows = [*experts, count // prod(experts)]

    def constant(suffix: str, data: Bytes, dtype: ov.Type, shape: Sequence[int]) -> ov.Node:
        tensor = ov.Tensor(spill(data), ov.Shape(list(shape)), dtype)
        node = ov.op.Constant(tensor, shared_memory=True)
        node.set_friendly_name(name + suffix)
        return node

    if not isinstance(matrix, Quantized):
        data = raw_bytes(as_float(name, matrix, torch.float16))
        stored = constant("", data, ov.Type.f16, [*rows, columns])
        return ops.convert(stored, ov.Type.f32, name=name + WIDENED)

    qtype = matrix.qtype
    shape = [*rows, columns // qtype.group, qtype.group] if qtype.group else [*rows, columns]
    dtype = getattr(ov.Type, f"{'u' if qtype.offset else 'i'}{qtype.bits}")

    def integers(suffix: str, values: Bytes, shape: Sequence[int], lowest: int = 0) -> ov.Node:
        # This makes only one copy, since a stack of experts is large.
        flat = np.pad(values.ravel(), (0, values.size % (8 // qtype.bits)))
        flat[: values.size] -= np.uint8(-lowest)
        flat &= np.uint8(2**qtype.bits - 1)
        return ops.convert(constant(suffix, pack_bits(flat, qtype.bits), dtype, shape), ov.Type.f16)

    node = integers("", matrix.codes.numpy(), shape, qtype.levels[0])
    scale_shape = [*shape[:-1], 1]
    if matrix.offsets is not None:
        zero_points = matrix.offsets.to(torch.uint8).numpy()
        node = ops.subtract(node, integers("/zero_point", zero_points, scale_shape))
    scales = constant("/scale", raw_bytes(matrix.scales), ov.Type.f16, scale_shape)
    node = ops.multiply(node, scales)
    if qtype.group:
        node = ops.reshape(node, np.array([*rows, columns]), special_zero=False)
    return ops.convert(node, ov.Type.f32)

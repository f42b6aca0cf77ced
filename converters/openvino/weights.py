"""Matrices in an OpenVINO graph, in the pattern that its plugins keep compressed."""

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

Keep = Callable[[Bytes], Bytes]
ALIGNMENT = 64
WIDENED = "/widened"
FUSED = "+"  # joins the names of the tensors that one constant holds


@contextmanager
def spilling(folder: Path, capacity: int) -> Iterator[Keep]:
    """OpenVINO saves a model only when all its constants exist, so they wait in a mapped file.

    The constants do not keep the mapping alive: save the model inside the `with`.
    """
    with tempfile.TemporaryFile(dir=folder) as scratch:
        scratch.truncate(capacity)
        mapped = np.memmap(scratch, np.uint8, "r+", shape=capacity)
        scratch.seek(0)

        def keep(data: Bytes) -> Bytes:
            start = scratch.seek(-scratch.tell() % ALIGNMENT, 1)
            # Written, not assigned: a full disk is then an error instead of a signal.
            scratch.write(np.ascontiguousarray(data).data)
            scratch.flush()
            return mapped[start : start + data.nbytes]

        yield keep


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


def matrix_node(name: str, matrix: Stored, keep: Keep, experts: Sequence[int] = ()) -> ov.Node:
    """Constant → [− zero point] → × scale → float32 [N, K], or [experts, N, K] of a stack."""
    count, columns = (matrix.codes if isinstance(matrix, Quantized) else matrix).shape
    rows = [*experts, count // prod(experts)]

    def constant(suffix: str, data: Bytes, kind: ov.Type, shape: Sequence[int]) -> ov.Node:
        node = ov.op.Constant(
            ov.Tensor(keep(data), ov.Shape(list(shape)), kind), shared_memory=True
        )
        node.set_friendly_name(name + suffix)
        return node

    if not isinstance(matrix, Quantized):
        data = raw_bytes(as_float(name, matrix, torch.float16))
        stored = constant("", data, ov.Type.f16, [*rows, columns])
        return ops.convert(stored, ov.Type.f32, name=name + WIDENED)

    qtype = matrix.qtype
    shape = [*rows, columns // qtype.group, qtype.group] if qtype.group else [*rows, columns]
    kind = getattr(ov.Type, f"{'u' if qtype.offset else 'i'}{qtype.bits}")

    def integers(suffix: str, values: Bytes, shape: Sequence[int], lowest: int = 0) -> ov.Node:
        # In one copy, since a stack of experts is large.
        flat = np.pad(values.ravel(), (0, values.size % (8 // qtype.bits)))
        flat[: values.size] -= np.uint8(-lowest)
        flat &= np.uint8(2**qtype.bits - 1)
        return ops.convert(constant(suffix, pack_bits(flat, qtype.bits), kind, shape), ov.Type.f16)

    node = integers("", matrix.codes.numpy(), shape, qtype.levels[0])
    each_group = [*shape[:-1], 1]
    if matrix.offsets is not None:
        zero_points = matrix.offsets.to(torch.uint8).numpy()
        node = ops.subtract(node, integers("/zero_point", zero_points, each_group))
    node = ops.multiply(node, constant("/scale", raw_bytes(matrix.scales), ov.Type.f16, each_group))
    if qtype.group:
        node = ops.reshape(node, np.array([*rows, columns]), special_zero=False)
    return ops.convert(node, ov.Type.f32)

"""ONNX and OpenVINO keep a Gated DeltaNet's value heads in the checkpoint's order.

onnxruntime's kernel reads them so, and so does a LoRA that openvino-genai applies.
"""

from dataclasses import replace

from torch import Tensor

from quantizers.model.decoder import Decoder
from quantizers.model.layers import GatedDeltaNet
from quantizers.model.names import role_of
from quantizers.qtypes.qtype import Stored, Tensors


def value_order(decoder: Decoder, name: str) -> tuple[int, Tensor] | None:
    """Return `GatedDeltaNet.value_order` for a tensor of such a layer."""
    layer = decoder.layer_of(name)
    return layer.value_order(role_of(name)) if isinstance(layer, GatedDeltaNet) else None


def group_span(decoder: Decoder, name: str, columns: int) -> int:
    """Return the length that a matrix's groups must divide: a row, or a head that moves."""
    layer, order = decoder.layer_of(name), value_order(decoder, name)
    return layer.head_size if isinstance(layer, GatedDeltaNet) and order and order[0] else columns


def in_saved_order(decoder: Decoder, tensors: Tensors) -> Tensors:
    def reordered(name: str) -> Stored:
        tensor = tensors(name)
        if not (order := value_order(decoder, name)):
            return tensor
        axis, index = order[0], order[1].argsort()
        if isinstance(tensor, Tensor):
            return tensor.index_select(axis, index)
        if axis == 0:
            return tensor.rows(index)
        width = tensor.qtype.width(len(index))
        groups = index[::width] // width
        offsets = None if tensor.offsets is None else tensor.offsets[:, groups]
        codes, scales = tensor.codes[:, index], tensor.scales[:, groups]
        return replace(tensor, codes=codes, scales=scales, offsets=offsets)

    return reordered

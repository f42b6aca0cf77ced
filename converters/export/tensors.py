"""Convert the tensors that the quantizers return to the bytes that the formats store."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from converters.errors import InputError
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention
from quantizers.qtypes.qtype import Quantized, Stored

Bytes = NDArray[Any]  # uint8; numpy's types lose that in bit operations
# The rows of these tensors are the channels that RoPE rotates.
ROTATED = (".q", ".k", ".q_bias", ".k_bias", ".q_norm", ".k_norm")


def as_float(name: str, tensor: Stored, dtype: torch.dtype) -> Tensor:
    """Cast an unquantized tensor, and refuse it if a value overflows or is not finite."""
    assert isinstance(tensor, Tensor), f"{name} was planned as a float tensor"
    converted = tensor.to(dtype)
    if not all(extreme.isfinite() for extreme in converted.aminmax()):
        raise InputError(
            f"Tensor {name} has values that are not finite as {str(dtype).removeprefix('torch.')}. "
            "Choose a wider type, or check the checkpoint."
        )
    return converted


def raw_bytes(tensor: Tensor) -> Bytes:
    return tensor.contiguous().view(torch.uint8).numpy()


def permute_to_halves(layer: Attention, count: int) -> NDArray[np.int64]:
    """Return the order of `count` rows that turns RoPE's pairs (2j, 2j+1) into (j, j + size/2)."""
    # llama.cpp's converter reorders whole heads in SmolLM3's blocks without RoPE too.
    size = layer.rope.size or layer.head_size
    order = np.r_[0:size:2, 1:size:2, size : layer.head_size]
    return np.arange(count).reshape(-1, layer.head_size)[:, order].ravel()


def permute_to_pairs(decoder: Decoder, name: str, tensor: Stored, interleaved: bool) -> Stored:
    """Reorder the rows of a query or key tensor for an engine whose RoPE is `interleaved` or not.

    Queries and keys are reordered alike, so the attention scores do not change.
    """
    layer = decoder.layer_of(name) if name.endswith(ROTATED) else None
    if not isinstance(layer, Attention) or interleaved == layer.rope.interleaved:
        return tensor
    count = len(tensor.codes if isinstance(tensor, Quantized) else tensor)
    order = permute_to_halves(layer, count)
    rows = torch.from_numpy(order.argsort() if interleaved else order)
    return tensor.rows(rows) if isinstance(tensor, Quantized) else tensor[rows]


def unpack_bits(packed: Bytes, bits: int) -> Bytes:
    """Undo `pack_bits` with a stride of one."""
    fields = [packed >> shift & np.uint8(2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


def pack_bits(values: Bytes, bits: int, stride: int = 1) -> Bytes:
    """Pack along the last axis. Values `stride` apart share a byte, the earlier in the low bits."""
    lanes = values.reshape(*values.shape[:-1], -1, 8 // bits, stride)
    packed = lanes[..., 0, :].copy()
    for lane in range(1, 8 // bits):
        packed |= lanes[..., lane, :] << (bits * lane)
    return packed.reshape(*values.shape[:-1], -1)

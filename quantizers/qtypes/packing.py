"""This module packs quantized matrices into plain named tensors, for the cache.

Codes are bit-packed, so that a matrix takes about as many bytes as it does in a model file.
"""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor

from quantizers.qtypes.qtype import Quantized, QuantType, Stored


def flattened(tensors: Mapping[str, Stored]) -> dict[str, Tensor]:
    """Return plain tensors, in which each field of a quantized matrix is named `name:field`."""
    flat: dict[str, Tensor] = {}
    for name, value in tensors.items():
        if isinstance(value, Quantized):
            fields = value.tensors()
            if value.codes.shape[1] % 8 == 0:
                fields |= _pack_planes(fields.pop("codes"), value.qtype.bits)
            flat |= {f"{name}:{field}": tensor for field, tensor in fields.items()}
        else:
            flat[name] = value
    return flat


def unflattened(flat: Mapping[str, Tensor], name: str, qtype: QuantType) -> Quantized:
    """Restore the quantized matrix `name` from the result of `flattened`."""
    fields = {key.split(":")[1]: t for key, t in flat.items() if key.startswith(f"{name}:")}
    if "codes" not in fields:
        parts = (
            _unpack_plane(fields.pop(f"plane{width}"), width).bitwise_left_shift_(low_bit)
            for width, low_bit in _plane_layout(qtype.bits).items()
        )
        fields["codes"] = reduce(Tensor.bitwise_or_, parts)
    return Quantized(qtype, **fields)


def _plane_layout(bits: int) -> dict[int, int]:
    """Cut a code into planes of 1, 2, 4 or 8 bits, and map each plane's width to its lowest bit.

    A 5-bit code gives {1: 0, 4: 1}.
    """
    return {width: bits % width for width in (1, 2, 4, 8) if bits & width}


def _pack_planes(codes: Tensor, bits: int) -> dict[str, Tensor]:
    planes = {}
    for width, low_bit in _plane_layout(bits).items():
        shifted = (
            (part >> low_bit).bitwise_and_(2**width - 1).bitwise_left_shift_(width * index)
            for index, part in enumerate(codes.chunk(8 // width, dim=1))
        )
        planes[f"plane{width}"] = reduce(Tensor.bitwise_or_, shifted)
    return planes


def _unpack_plane(plane: Tensor, width: int) -> Tensor:
    parts = [plane >> shift for shift in range(0, 8, width)]
    return torch.cat(parts, dim=1).bitwise_and_(2**width - 1)

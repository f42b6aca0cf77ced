"""Rounded matrices as plain tensors by name, in about the bytes that their files take."""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor

from quantizers.qtypes.qtype import Quantized, QuantType, Stored


def flattened(result: Mapping[str, Stored]) -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}
    for name, value in result.items():
        if isinstance(value, Quantized):
            fields = value.tensors()
            if value.codes.shape[1] % 8 == 0:
                fields |= _planes(fields.pop("codes"), value.qtype.bits)
            flat |= {f"{name}:{field}": tensor for field, tensor in fields.items()}
        else:
            flat[name] = value
    return flat


def unflattened(flat: Mapping[str, Tensor], name: str, qtype: QuantType) -> Quantized:
    fields = {key.split(":")[1]: t for key, t in flat.items() if key.startswith(f"{name}:")}
    if "codes" not in fields:
        parts = (
            _spread(fields.pop(f"plane{width}"), width).bitwise_left_shift_(place)
            for width, place in _widths(qtype.bits).items()
        )
        fields["codes"] = reduce(Tensor.bitwise_or_, parts)
    return Quantized(qtype, **fields)


def _widths(bits: int) -> dict[int, int]:
    """A code is cut into parts of 1, 2, 4 or 8 bits. For each, the lowest bit that it holds."""
    return {width: bits % width for width in (1, 2, 4, 8) if bits & width}


def _planes(codes: Tensor, bits: int) -> dict[str, Tensor]:
    planes = {}
    for width, place in _widths(bits).items():
        runs = enumerate(codes.chunk(8 // width, dim=1))
        shifted = (
            (run >> place).bitwise_and_(2**width - 1).bitwise_left_shift_(width * index)
            for index, run in runs
        )
        planes[f"plane{width}"] = reduce(Tensor.bitwise_or_, shifted)
    return planes


def _spread(plane: Tensor, width: int) -> Tensor:
    return torch.cat([plane >> at for at in range(0, 8, width)], dim=1).bitwise_and_(2**width - 1)

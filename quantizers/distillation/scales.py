"""What is tuned: a gain for each channel of a norm, and for each row of a rounded matrix.

A row's gain goes into its float16 scales, so the codes and the file's size stay as they are.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantizers.model.description import Decoder, in_block, unsliced
from quantizers.model.forward import Weights
from quantizers.qtypes.qtype import QuantType, Stored, Tensors, as_values

Gains = Mapping[str, Tensor]


def unit_gains(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> Gains:
    """The embedding, the head and experts have none: each of their rows meets too few tokens."""

    def tunable(name: str) -> bool:
        if not in_block(name) or name not in qtypes or qtypes[name].transposed:
            return name.endswith("norm")
        return not decoder.experts_in(name) and "shared" not in name

    return {name: torch.ones(shape[0]) for name, shape in decoder.shapes().items() if tunable(name)}


def with_gains(tensors: Tensors, gains: Gains) -> Tensors:
    return lambda name: _scaled(tensors(name), gains[name]) if name in gains else tensors(name)


def _scaled(stored: Stored, gain: Tensor) -> Stored:
    if isinstance(stored, Tensor):
        return stored * gain.to(stored.device)
    gain = gain.to(stored.scales.device)[:, None]
    if stored.d_dmin is not None:
        return replace(stored, d_dmin=(stored.d_dmin * gain[..., None]).half())
    if stored.offsets is not None and stored.qtype.offset == "minimum":
        stored = replace(stored, offsets=(stored.offsets * gain).half())
    return replace(stored, scales=(stored.scales * gain).half())


def as_weights(decoder: Decoder, tensors: Tensors, dtype: torch.dtype) -> Weights:
    """In the pieces that the forward pass reads."""
    held: dict[str, Stored] = {}

    def weight(piece: str) -> Tensor:
        if (name := unsliced(piece)) not in held:  # a stack's pieces are asked for in turn
            held.clear()
            held[name] = tensors(name)
        stored, pieces = held[name], decoder.slices_of(name)
        index = pieces.index(piece)
        if isinstance(stored, Tensor):
            return stored.chunk(len(pieces))[index]
        height = len(stored.codes) // len(pieces)
        return as_values(stored.rows(slice(index * height, (index + 1) * height)), dtype)

    return weight

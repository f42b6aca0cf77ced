"""Distillation learns a scale for each channel of a norm, and for each row of a quantized matrix.

A row's learned scale is folded into its float16 scales, so its codes and its size stay the same.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantizers.model.decoder import Decoder
from quantizers.model.forward import Weights
from quantizers.model.layers import MoE
from quantizers.model.names import in_block, unsliced
from quantizers.qtypes.qtype import QuantType, Stored, Tensors, as_values

LearnedScales = Mapping[str, Tensor]


def initial_scales(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> LearnedScales:
    """Return ones. The embedding, the head and experts get none: their rows see too few tokens."""

    def is_learned(name: str) -> bool:
        if not in_block(name) or name not in qtypes or qtypes[name].transposed:
            return name.endswith("norm")
        return not isinstance(decoder.layer_of(name), MoE)

    return {name: torch.ones(s[0]) for name, s in decoder.shapes().items() if is_learned(name)}


def with_scales(tensors: Tensors, scales: LearnedScales) -> Tensors:
    return lambda name: _scaled(tensors(name), scales[name]) if name in scales else tensors(name)


def _scaled(stored: Stored, scale: Tensor) -> Stored:
    if isinstance(stored, Tensor):
        return stored * scale.to(stored.device)
    scale = scale.to(stored.scales.device)[:, None]
    if stored.d_dmin is not None:
        return replace(stored, d_dmin=(stored.d_dmin * scale[..., None]).half())
    if stored.offsets is not None and stored.qtype.offset == "minimum":
        stored = replace(stored, offsets=(stored.offsets * scale).half())
    return replace(stored, scales=(stored.scales * scale).half())


def as_weights(decoder: Decoder, tensors: Tensors, dtype: torch.dtype) -> Weights:
    """Dequantize tensors for the forward pass, which reads stacked experts slice by slice."""
    latest: dict[str, Stored] = {}

    def weight(name: str) -> Tensor:
        if (stack := unsliced(name)) not in latest:  # a stack's slices are read one after another
            latest.clear()
            latest[stack] = tensors(stack)
        stored, slices = latest[stack], decoder.slices_of(stack)
        index = slices.index(name)
        if isinstance(stored, Tensor):
            return stored.chunk(len(slices))[index]
        height = len(stored.codes) // len(slices)
        return as_values(stored.rows(slice(index * height, (index + 1) * height)), dtype)

    return weight

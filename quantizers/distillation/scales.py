"""Distillation learns a factor for each float scale that a file stores, and for each norm weight.

A learned scale is the logarithm of such a factor. It is folded into the stored float16 value, so
the codes and the file's size stay the same. A type with super-blocks has its d and dmin learned,
since its groups' scales are integers. Zero points are integers too.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantizers.kernels.matmul import row_chunks
from quantizers.model.decoder import Decoder
from quantizers.model.forward import Weights
from quantizers.model.names import Shapes, unsliced
from quantizers.qtypes.qtype import (
    Quantized,
    QuantType,
    Stored,
    Tensors,
    as_values,
    d_dmin_by_group,
    grouped,
    steps_and_bases,
)

# A norm has [channels]. A matrix has [N, super-blocks or groups, 1], or 2 if it has minimums.
LearnedScales = Mapping[str, Tensor]


def scale_shapes(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> Shapes:
    """The embedding and the head get no learned scales, since most of their rows see no token."""
    shapes: Shapes = {}
    projections = decoder.projections()
    for name, shape in decoder.shapes().items():
        if name.endswith("norm"):
            shapes[name] = shape
        elif name in projections and (qtype := qtypes.get(name)):
            rows, columns = shape[::-1] if qtype.transposed else shape
            span = qtype.super_block or qtype.stored.width(columns)
            shapes[name] = rows, -(-columns // span), 1 + (qtype.offset == "minimum")
    return shapes


def with_scales(tensors: Tensors, scales: LearnedScales) -> Tensors:
    return lambda name: scaled(tensors(name), scales[name]) if name in scales else tensors(name)


def scaled(stored: Stored, scale: Tensor) -> Stored:
    """Fold a learned scale into a norm or a quantized matrix."""
    if isinstance(stored, Tensor):
        return stored * scale.to(stored.device, torch.float32).exp()
    factors = scale.to(stored.scales.device, torch.float32).exp()
    if stored.d_dmin is not None:
        return replace(stored, d_dmin=(stored.d_dmin * factors).half())
    if stored.offsets is not None and stored.qtype.offset == "minimum":
        stored = replace(stored, offsets=(stored.offsets * factors[..., 1]).half())
    return replace(stored, scales=(stored.scales * factors[..., 0]).half())


def differentiable(stored: Stored, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values of `scaled`, through which a gradient reaches the learned scale."""
    if isinstance(stored, Tensor):
        return as_values(scaled(stored, scale), dtype)
    values: Tensor = _Dequantize.apply(scale, replace(stored, qtype=stored.qtype.stored), dtype)
    return values.T if stored.qtype.transposed else values


class _Dequantize(torch.autograd.Function):
    """The gradient passes straight through the rounding to float16."""

    @staticmethod
    def forward(context: Any, scale: Tensor, matrix: Quantized, dtype: torch.dtype) -> Tensor:
        context.matrix = scaled(matrix, scale)
        values = as_values(context.matrix, dtype)
        context.save_for_backward(values)
        return values

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (values,), (grad,) = context.saved_tensors, gradients
        parts = (_scale_grad(context.matrix.rows(r), values[r], grad[r]) for r in row_chunks(grad))
        return torch.cat(list(parts)), None, None


def _scale_grad(matrix: Quantized, values: Tensor, grad: Tensor) -> Tensor:
    """A weight is step · level + base, and each term is its own derivative by its learned scale."""
    qtype, grad = matrix.qtype, grad.float()
    sums = grouped(grad * values, qtype).sum(-1, keepdim=True)  # [N, G, 1]
    if matrix.offsets is not None and qtype.offset == "minimum":
        d_dmin = d_dmin_by_group(qtype, matrix.d_dmin)
        _, bases = steps_and_bases(qtype, matrix.scales, matrix.offsets.float(), d_dmin)
        of_bases = (grouped(grad, qtype).sum(-1) * bases)[..., None]
        sums = torch.cat([sums - of_bases, of_bases], -1)
    if matrix.d_dmin is None:
        return sums
    return sums.unflatten(1, (matrix.d_dmin.shape[1], -1)).sum(2)


def split_rows(stored: Stored, count: int) -> list[Stored]:
    """Cut a stack of experts into so many equal parts."""
    if isinstance(stored, Tensor):
        return list(stored.chunk(count))
    height = len(stored.codes) // count
    return [stored.rows(slice(part * height, (part + 1) * height)) for part in range(count)]


def as_weights(decoder: Decoder, tensors: Tensors, dtype: torch.dtype) -> Weights:
    """Dequantize tensors for the forward pass, which reads stacked experts slice by slice."""
    latest: dict[str, Stored] = {}

    def weight(name: str) -> Tensor:
        if name not in latest:  # a stack's slices are read one after another
            latest.clear()
            names = decoder.slices_of(unsliced(name))
            latest.update(zip(names, split_rows(tensors(unsliced(name)), len(names)), strict=True))
        stored = latest[name]
        return stored if isinstance(stored, Tensor) else as_values(stored, dtype)

    return weight

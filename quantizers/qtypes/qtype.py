"""Grids, which say what a format can store, and tensors quantized onto them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from quantizers.kernels.codebook import Codebook
from quantizers.kernels.matmul import chunks


@dataclass(frozen=True)
class QuantType:
    """A weight is step · level + base, with one step and one base for each group of columns.

    The step is a float16 scale. The base is nothing, −step · an integer zero point, or a float16
    minimum. On a nested grid scales and minimums are integers instead, in units of float16
    values that `super_block` columns share. With a codebook, only some vectors of levels can be
    stored, and the scales are odd multiples of the least one.
    """

    levels: tuple[int, ...]  # ascending; where the ends differ, the negative one is longer
    group: int | None  # None: the whole row
    offset: Literal["zero_point", "minimum"] | None = None
    super_block: int | None = None
    scale_range: tuple[float, float] = (0, 0)  # on a nested grid
    transposed: bool = False  # the matrix is stored as its transpose, with groups down its columns
    codebook: Codebook | None = None

    @property
    def stored(self) -> "QuantType":
        """As it lies on the stored rows."""
        return replace(self, transposed=False)

    @property
    def bits(self) -> int:
        """Of an index into the levels. A codebook stores a weight in fewer."""
        return (len(self.levels) - 1).bit_length()

    @property
    def uniform(self) -> bool:
        return self.levels[-1] - self.levels[0] == len(self.levels) - 1

    def width(self, columns: int) -> int:
        return columns if self.transposed else self.group or columns


def is_coarse(qtypes: Iterable[QuantType]) -> bool:
    """Whether one of them loses so much that the noise of 8-bit products does not matter."""
    return any(qtype.bits <= 4 for qtype in qtypes)


def integer_qtype(bits: int, group: int | None, symmetric: bool = True) -> QuantType:
    if not symmetric:
        return QuantType(tuple(range(2**bits)), group, "zero_point")
    half = 2 ** (bits - 1)
    # −128 is left out so that one 8-bit grid serves every format: llama.cpp cannot negate it.
    return QuantType(tuple(range(max(-half, -127), half)), group)


@dataclass(frozen=True)
class Quantized:
    """A matrix on a grid, stored as [N, K] in G groups a row; the last group may be short."""

    qtype: QuantType
    codes: Tensor  # uint8 [N, K]: indices into the grid's levels
    scales: Tensor  # float16 [N, G]; in units on a nested grid
    offsets: Tensor | None = None  # float16 [N, G]: zero points or minimums
    d_dmin: Tensor | None = None  # float16 [N, K / nest, 2]: of the scales and of the minimums

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def rows(self, index: Tensor | slice) -> "Quantized":
        return Quantized(self.qtype, **{name: t[index] for name, t in self.tensors().items()})

    def dequantize(self) -> Tensor:
        if self.qtype.transposed:
            return replace(self, qtype=self.qtype.stored).dequantize().T
        columns = self.codes.shape[1]
        offsets = torch.zeros_like(self.scales) if self.offsets is None else self.offsets
        d_dmin = d_dmin_by_group(self.qtype, self.d_dmin)
        steps, bases = affine(self.qtype, self.scales.float(), offsets.float(), d_dmin)
        levels = steps.new_tensor(self.qtype.levels)[self.codes.int()]
        values = grouped(levels, self.qtype).mul_(steps[..., None]).add_(bases[..., None])
        return values.flatten(1)[:, :columns]


Stored = Tensor | Quantized
Tensors = Callable[[str], Stored]


def as_values(matrix: Stored, dtype: torch.dtype = torch.float32) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    flipped, shape = matrix.qtype.transposed, matrix.codes.shape
    values = matrix.scales.new_empty(shape[::-1] if flipped else shape, dtype=dtype)
    for rows in chunks(*shape):
        values[(slice(None), rows) if flipped else rows] = matrix.rows(rows).dequantize()
    return values


def stack_rows(parts: list[Quantized]) -> Quantized:
    tensors = [part.tensors() for part in parts]
    return Quantized(parts[0].qtype, **{n: torch.cat([t[n] for t in tensors]) for n in tensors[0]})


def join_rows(parts: list[Stored]) -> Stored:
    """Stack matrices that are all float, or all on one grid."""
    if len(parts) == 1:
        return parts[0]
    if quantized := [part for part in parts if isinstance(part, Quantized)]:
        return stack_rows(quantized)
    return torch.cat([part for part in parts if isinstance(part, Tensor)])


def grouped(matrix: Tensor, qtype: QuantType) -> Tensor:
    """[..., K] as [..., G, width], a short last group padded with zeros."""
    width = qtype.width(matrix.shape[-1])
    if missing := -matrix.shape[-1] % width:
        matrix = torch.nn.functional.pad(matrix, (0, missing))
    return matrix.unflatten(-1, (-1, width))


def d_dmin_by_group(qtype: QuantType, d_dmin: Tensor | None) -> Tensor | None:
    """A nested grid's units, repeated for each group: [N, G, 2]."""
    if d_dmin is None:
        return None
    assert qtype.super_block and qtype.group
    return d_dmin.float().repeat_interleave(qtype.super_block // qtype.group, dim=1)


def affine(
    qtype: QuantType, scales: Tensor, offsets: Tensor, d_dmin: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The steps and bases that stored scales and offsets stand for."""
    if d_dmin is not None:
        return scales * d_dmin[..., 0], offsets * d_dmin[..., 1]
    return scales, -offsets * scales if qtype.offset == "zero_point" else offsets

"""A `QuantType` says which values a format can store, and a `Quantized` is a matrix of them.

Throughout the package a matrix is [N, K], with N output and K input channels. Each row is cut into
G groups of `width` columns. llama.cpp calls a group a block, or in a K-quant a sub-block.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from quantizers.kernels.codebook import Codebook
from quantizers.kernels.matmul import constant, row_chunks


@dataclass(frozen=True)
class QuantType:
    """A quantization type stores a weight as step · level + base.

    Each weight has a *code*, which is an index into `levels`. Each group has a *scale* and perhaps
    an *offset*, from which its step and base follow:

        example          offset       step         base
        Q4_0, IQ4_NL     None         scale        0
        asymmetric int4  zero_point   scale        −scale · offset
        Q4_1             minimum      scale        offset
        Q6_K, IQ2_XS     None         d · scale    0
        Q4_K             minimum      d · scale    dmin · offset

    In the last two rows, the groups of a super-block share a float16 d and dmin, and their scales
    and offsets are small integers. dmin has the opposite sign to llama.cpp's, which subtracts it.
    With a codebook, only some vectors of levels can be stored, and the scales are odd multiples
    of the smallest one.
    """

    levels: tuple[int, ...]  # ascending; where the ends differ, the negative one is longer
    group: int | None  # columns in a group, or None for the whole row
    offset: Literal["zero_point", "minimum"] | None = None
    super_block: int | None = None  # columns in a super-block
    scale_range: tuple[float, float] = (0, 0)  # of the scales and offsets in a super-block
    transposed: bool = False  # the matrix is stored as its transpose, with groups down its columns
    codebook: Codebook | None = None

    @property
    def stored(self) -> "QuantType":
        """Return the type of the matrix as it is stored, in which groups run along the rows."""
        return replace(self, transposed=False)

    @property
    def bits(self) -> int:
        """Return the bits of a code. A file with a codebook takes fewer for each weight."""
        return (len(self.levels) - 1).bit_length()

    @property
    def uniform(self) -> bool:
        """Return whether the levels are consecutive integers."""
        return self.levels[-1] - self.levels[0] == len(self.levels) - 1

    def width(self, columns: int) -> int:
        """Return the width of a group in a row of `columns`. A transposed row is not divided."""
        return columns if self.transposed else self.group or columns


def is_coarse(qtypes: Iterable[QuantType]) -> bool:
    """Return whether any type loses so much that the noise of int8 matmuls does not matter."""
    return any(qtype.bits <= 4 for qtype in qtypes)


def integer_qtype(bits: int, group: int | None, symmetric: bool = True) -> QuantType:
    if not symmetric:
        return QuantType(tuple(range(2**bits)), group, "zero_point")
    half = 2 ** (bits - 1)
    # −128 is left out so that one 8-bit type serves every format: llama.cpp cannot negate it.
    return QuantType(tuple(range(max(-half, -127), half)), group)


@dataclass(frozen=True)
class Quantized:
    """This is a quantized matrix, before a format packs it. A row's last group may be short."""

    qtype: QuantType
    codes: Tensor  # uint8 [N, K]: indices into the type's levels
    scales: Tensor  # float16 [N, G]; in multiples of d if there are super-blocks
    offsets: Tensor | None = None  # float16 [N, G]: zero points or minimums
    d_dmin: Tensor | None = None  # float16 [N, K / super_block, 2]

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
        steps, bases = steps_and_bases(self.qtype, self.scales.float(), offsets.float(), d_dmin)
        # A gather is three times as fast as indexing.
        table = constant(self.qtype.levels, steps.device).expand(len(steps), -1)
        levels = table.gather(1, self.codes.long())
        values = grouped(levels, self.qtype).mul_(steps[..., None]).add_(bases[..., None])
        return values.flatten(1)[:, :columns]


Stored = Tensor | Quantized  # a tensor as it goes into a file
Tensors = Callable[[str], Stored]  # a function that loads a stored tensor by name


def as_values(matrix: Stored, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a stored tensor as floats. A quantized one is dequantized in chunks of rows."""
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    transposed, shape = matrix.qtype.transposed, matrix.codes.shape
    values = matrix.scales.new_empty(shape[::-1] if transposed else shape, dtype=dtype)
    for rows in row_chunks(matrix.codes):
        values[(slice(None), rows) if transposed else rows] = matrix.rows(rows).dequantize()
    return values


def stack_rows(parts: list[Quantized]) -> Quantized:
    tensors = [part.tensors() for part in parts]
    return Quantized(parts[0].qtype, **{n: torch.cat([t[n] for t in tensors]) for n in tensors[0]})


def join_rows(parts: list[Stored]) -> Stored:
    """Stack matrices that are all float, or all of one quantization type."""
    if len(parts) == 1:
        return parts[0]
    if quantized := [part for part in parts if isinstance(part, Quantized)]:
        return stack_rows(quantized)
    return torch.cat([part for part in parts if isinstance(part, Tensor)])


def grouped(matrix: Tensor, qtype: QuantType) -> Tensor:
    """Reshape [..., K] to [..., G, width], padding a short last group with zeros."""
    width = qtype.width(matrix.shape[-1])
    if padding := -matrix.shape[-1] % width:
        matrix = torch.nn.functional.pad(matrix, (0, padding))
    return matrix.unflatten(-1, (-1, width))


def d_dmin_by_group(qtype: QuantType, d_dmin: Tensor | None) -> Tensor | None:
    """Repeat each super-block's d and dmin for each of its groups, giving [N, G, 2]."""
    if d_dmin is None:
        return None
    assert qtype.super_block and qtype.group
    return d_dmin.float().repeat_interleave(qtype.super_block // qtype.group, dim=1)


def steps_and_bases(
    qtype: QuantType, scales: Tensor, offsets: Tensor, d_dmin: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the steps and bases that scales and offsets stand for, as `QuantType` lists them."""
    if d_dmin is not None:
        return scales * d_dmin[..., 0], offsets * d_dmin[..., 1]
    return scales, -offsets * scales if qtype.offset == "zero_point" else offsets

"""Validate a checkpoint's quantized weight from its header, and dequantize it on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import Tensor

from converters.checkpoint.quantization_config import FROM_FLOAT, MXFP4, Scheme
from converters.errors import InputError

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# This maps the last part of a tensor's name to what that tensor is in a quantized weight.
KINDS = {"weight": "weight", "weight_packed": "weight", "weight_shape": "shape"}
KINDS |= {"weight_scale": "scale", "weight_scale_inv": "scale"}  # both are multipliers
KINDS |= {"weight_zero_point": "zero point", "weight_g_idx": "g_idx"}
KINDS |= {"weight_global_scale": "global scale"}
_SAVE_AGAIN = "Download it again with its own config.json, or start from the float checkpoint"
# These are the values of the 16 FP4 codes.
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Prequantized:
    """This is a lazily dequantized weight: (code - zero point) · scale / global scale.

    Like a tensor, it has a shape and can be sliced by rows.
    """

    tensors: Mapping[str, Tensor]  # keyed by the values of `KINDS`
    scheme: Scheme
    rows: range
    columns: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.rows), self.columns))

    def __getitem__(self, rows: slice) -> "Prequantized":
        return replace(self, rows=self.rows[rows])

    def dequantize(self) -> Tensor:
        tensors, rows = self.tensors, self.rows
        height, width = self.scheme.block
        values = self._decode_codes(tensors["weight"][rows.start : rows.stop], self.columns)
        scales, zeros = tensors["scale"].float(), tensors.get("zero point")
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        if "global scale" in tensors:
            scales = scales / tensors["global scale"].float().reshape(())
        if zeros is not None and zeros.dtype == torch.int32:  # packed down the columns
            zeros = self._decode_codes(zeros.T, len(scales)).T
        groups = tensors.get("g_idx")
        if groups is None or groups.min() < 0:  # -1 means that no order was set
            groups = torch.arange(self.columns) // width if self.columns % width else None

        def broadcast(per_block: Tensor) -> Tensor:
            by_row = per_block[torch.arange(rows.start, rows.stop) // height]
            return (by_row if groups is None else by_row.index_select(1, groups.long()))[..., None]

        # With a group index, each column looks up its own scale, as if in a block of width 1.
        blocks = values.unflatten(1, (-1, width if groups is None else 1))
        if zeros is not None:
            blocks -= broadcast(zeros.float().reshape(scales.shape))
        values = blocks.mul_(broadcast(scales)).flatten(1)
        return values.bfloat16() if self.scheme == MXFP4 else values  # which holds them exactly

    def _decode_codes(self, codes: Tensor, count: int) -> Tensor:
        """Return `count` floats for each row. uint8 holds FP4 codes, and int32 packed integers."""
        if codes.dtype == torch.uint8:
            return _E2M1.index_select(0, _unpack(codes, 4, count).flatten().int()).view(-1, count)
        if codes.dtype == torch.int32:
            bits = self.scheme.bits
            return _unpack(codes, bits, count).float().sub_(1 << bits - 1)
        return codes.float()


Matrices = Mapping[str, Tensor | Prequantized]


def dequantize(matrix: Tensor | Prequantized) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, Prequantized) else matrix


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpack `count` codes from each row. Code j starts at bit j · bits, lowest bit first."""
    data, mask = words.flatten().view(torch.uint8).view(len(words), -1), (1 << bits) - 1
    if 8 % bits == 0:
        codes = [data >> shift & mask for shift in range(0, 8, bits)]
        return torch.stack(codes, dim=2).flatten(1)[:, :count]
    starts, wide = torch.arange(count) * bits, data.short()
    pairs = wide | wide.roll(-1, 1) << 8
    return pairs.index_select(1, starts // 8) >> (starts % 8).short() & mask


def read_prequantized(
    tensors: Mapping[str, Tensor], shape: Sequence[int], schemes: Sequence[Scheme], origin: str
) -> Prequantized:
    """Find the one scheme that fits a weight's tensors, and validate them.

    `shape` comes from the config, since the header of a packed weight does not determine it.
    """

    def error(cause: str, fix: str = _SAVE_AGAIN) -> InputError:
        return InputError(f"{origin} {cause}. {fix}.")

    def describe(kind: str) -> str:
        return f"{str(tensors[kind].dtype).removeprefix('torch.')} {list(tensors[kind].shape)}"

    def require(kind: str) -> None:
        if kind not in tensors:
            raise error(f"is quantized, but its {kind} is missing")

    require("weight")
    if tensors["weight"].dtype in FLOAT_TYPES or len(shape) != 2:
        cause = f"is {describe('weight')} but has a scale, which may or may not have been applied"
        raise error(cause, FROM_FLOAT)
    require("scale")
    rows, columns = shape
    matches = [
        replace(s, block=(min(s.block[0], rows), min(s.block[1], columns)))
        for s in schemes
        if _codes_fit(tensors["weight"], s, rows, columns)
    ]
    if not matches:
        raise error(f"is {describe('weight')}, which is not {list(shape)} in config.json's scheme")
    matches = [s for s in matches if _is_scale(tensors["scale"], _scale_shape(s, shape))]
    if not matches:
        raise error(f"has a scale of {describe('scale')}, which does not fit config.json's blocks")
    if len({(s.bits, s.block) for s in matches}) > 1:
        raise error("fits several of config.json's config_groups", FROM_FLOAT)

    if all(s.asymmetric for s in matches):
        require("zero point")
    if all(s.reordered for s in matches):
        require("g_idx")
    if (matches[0] == MXFP4) != (tensors["scale"].dtype == torch.float8_e8m0fnu):
        raise error(f"has a scale of {describe('scale')}, which does not fit config.json's scheme")
    if tensors["weight"].dtype == torch.uint8 and matches[0] != MXFP4:
        require("global scale")
    for kind, tensor in tensors.items():
        if not _is_valid(kind, tensor, matches[0], shape):
            raise error(f"has a {kind} of {describe(kind)}, which does not fit it")
    return Prequantized(tensors, matches[0], range(rows), columns)


def _codes_fit(codes: Tensor, scheme: Scheme, rows: int, columns: int) -> bool:
    packed = codes.dtype in (torch.int32, torch.uint8)
    width = ceil(columns * scheme.bits / (8 * codes.element_size())) if packed else columns
    floats = FP8_TYPES if scheme.bits == 8 else (torch.uint8,)
    types = (torch.int8, torch.int32) if scheme.integer else floats
    return codes.dtype in types and codes.shape == (rows, width)


def _scale_shape(scheme: Scheme, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(ceil(size / side) for size, side in zip(shape, scheme.block, strict=True))


def _is_scale(tensor: Tensor, scale_shape: tuple[int, ...]) -> bool:
    types = (*FLOAT_TYPES, *FP8_TYPES, torch.float8_e8m0fnu)
    return tensor.dtype in types and _has_shape(tensor, scale_shape)


def _has_shape(tensor: Tensor, scale_shape: tuple[int, ...]) -> bool:
    """Compare shapes up to trailing ones, since AutoRound saves per-row scales as a vector."""
    return scale_shape in (tensor.shape, (*tensor.shape, 1), (*tensor.shape, 1, 1))


def _is_valid(kind: str, tensor: Tensor, scheme: Scheme, shape: Sequence[int]) -> bool:
    """Check one tensor. The values of a tensor that is still on the Hub are checked later."""
    scale_shape = _scale_shape(scheme, shape)
    match kind:
        case "global scale":
            return _is_scale(tensor, (1, 1))
        case "zero point" if tensor.dtype == torch.int32:
            return tensor.shape == (ceil(scale_shape[0] * scheme.bits / 32), scale_shape[1])
        case "zero point":
            return tensor.dtype != torch.uint8 and _has_shape(tensor, scale_shape)
        case "g_idx":
            fits = tensor.shape == (shape[1],) and tensor.dtype in (torch.int32, torch.int64)
            return fits and (tensor.is_meta or _is_valid_g_idx(tensor, scale_shape[1]))
        case "shape":
            return tensor.shape == (2,) and (tensor.is_meta or tensor.tolist() == list(shape))
    return True


def _is_valid_g_idx(index: Tensor, count: int) -> bool:
    lowest, highest = map(int, index.aminmax())
    return lowest == highest == -1 or 0 <= lowest <= highest < count

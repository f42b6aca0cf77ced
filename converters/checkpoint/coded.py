"""A matrix that is stored quantized: checked from its header, and decoded when it is needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import Tensor

from converters.checkpoint.schemes import FROM_FLOAT, Scheme
from converters.errors import InputError

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# The last words of a quantized module's tensors, and what each is.
ROLES = {"weight": "weight", "weight_packed": "weight", "weight_shape": "shape"}
ROLES |= {"weight_scale": "scale", "weight_scale_inv": "scale"}  # both multiply
ROLES |= {"weight_zero_point": "zero point", "weight_g_idx": "g_idx"}
ROLES |= {"weight_global_scale": "global scale"}
_SAVE_AGAIN = "Download it again with its own config.json, or start from the float checkpoint"
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Coded:
    """(code - zero point) · scale / global scale."""

    parts: Mapping[str, Tensor]  # by role
    scheme: Scheme
    rows: range
    columns: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.rows), self.columns))

    def __getitem__(self, rows: slice) -> "Coded":
        return replace(self, rows=self.rows[rows])

    def decoded(self) -> Tensor:
        parts, (height, width) = self.parts, self.scheme.block
        values = self._numbers(parts["weight"][self.rows.start : self.rows.stop], self.columns)
        scales, zeros = parts["scale"].float(), parts.get("zero point")
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        if "global scale" in parts:
            scales = scales / parts["global scale"].float().reshape(())
        if zeros is not None and zeros.dtype == torch.int32:  # packed down the columns
            zeros = self._numbers(zeros.T, len(scales)).T
        groups = parts.get("g_idx")
        if groups is None or groups.min() < 0:  # -1: no order was set
            groups = torch.arange(self.columns) // width if self.columns % width else None

        def spread(by_block: Tensor) -> Tensor:
            by_row = by_block[torch.arange(self.rows.start, self.rows.stop) // height]
            return (by_row if groups is None else by_row.index_select(1, groups.long()))[..., None]

        blocks = values.unflatten(1, (-1, width if groups is None else 1))
        if zeros is not None:
            blocks -= spread(zeros.float().reshape(scales.shape))
        return blocks.mul_(spread(scales)).flatten(1)

    def _numbers(self, codes: Tensor, count: int) -> Tensor:
        if codes.dtype == torch.uint8:
            return _E2M1.index_select(0, _unpacked(codes, 4, count).flatten().int()).view(-1, count)
        if codes.dtype == torch.int32:
            bits = self.scheme.bits
            return _unpacked(codes, bits, count).float().sub_(1 << bits - 1)
        return codes.float()


def decoded(matrix: Tensor | Coded) -> Tensor:
    return matrix.decoded() if isinstance(matrix, Coded) else matrix


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """A row's code j starts at its bit j · bits, lowest first."""
    data, mask = words.flatten().view(torch.uint8).view(len(words), -1), (1 << bits) - 1
    if 8 % bits == 0:
        codes = [data >> shift & mask for shift in range(0, 8, bits)]
        return torch.stack(codes, dim=2).flatten(1)[:, :count]
    starts, wide = torch.arange(count) * bits, data.short()
    pairs = wide | wide.roll(-1, 1) << 8
    return pairs.index_select(1, starts // 8) >> (starts % 8).short() & mask


def read_coded(
    parts: Mapping[str, Tensor], shape: Sequence[int], schemes: Sequence[Scheme], where: str
) -> Coded:
    """Its scheme is the one that its tensors fit. `shape` is the config's, since a header does
    not tell a packed matrix's."""

    def refuse(cause: str, cure: str = _SAVE_AGAIN) -> InputError:
        return InputError(f"{where} {cause}. {cure}.")

    def spelled(role: str) -> str:
        return f"{str(parts[role].dtype).removeprefix('torch.')} {list(parts[role].shape)}"

    def need(role: str) -> None:
        if role not in parts:
            raise refuse(f"is quantized, but its {role} is missing")

    need("weight")
    if parts["weight"].dtype in FLOAT_TYPES or len(shape) != 2:
        cause = f"is {spelled('weight')} but has a scale, which may or may not have been applied"
        raise refuse(cause, FROM_FLOAT)
    need("scale")
    rows, columns = shape
    fitting = [
        replace(each, block=(min(each.block[0], rows), min(each.block[1], columns)))
        for each in schemes
        if _holds(parts["weight"], each, rows, columns)
    ]
    if not fitting:
        raise refuse(f"is {spelled('weight')}, which is not {list(shape)} as config.json codes it")
    fitting = [each for each in fitting if _is_scale(parts["scale"], _grid(each, shape))]
    if not fitting:
        raise refuse(f"has a scale of {spelled('scale')}, which does not fit config.json's blocks")
    if len({(each.bits, each.block) for each in fitting}) > 1:
        raise refuse("fits several of config.json's config_groups", FROM_FLOAT)

    scheme, qtype = fitting[0], _grid(fitting[0], shape)
    if all(each.asymmetric for each in fitting):
        need("zero point")
    if all(each.reordered for each in fitting):
        need("g_idx")
    if parts["weight"].dtype == torch.uint8:
        need("global scale")
    for role, tensor in parts.items():
        if not _is_sound(role, tensor, scheme, shape, qtype):
            raise refuse(f"has a {role} of {spelled(role)}, which does not fit it")
    return Coded(parts, scheme, range(rows), columns)


def _holds(codes: Tensor, scheme: Scheme, rows: int, columns: int) -> bool:
    packed = codes.dtype in (torch.int32, torch.uint8)
    width = ceil(columns * scheme.bits / (8 * codes.element_size())) if packed else columns
    floats = FP8_TYPES if scheme.bits == 8 else (torch.uint8,)
    types = (torch.int8, torch.int32) if scheme.integer else floats
    return codes.dtype in types and codes.shape == (rows, width)


def _grid(scheme: Scheme, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(ceil(size / side) for size, side in zip(shape, scheme.block, strict=True))


def _is_scale(tensor: Tensor, qtype: tuple[int, ...]) -> bool:
    return tensor.dtype in (*FLOAT_TYPES, *FP8_TYPES) and _fills(tensor, qtype)


def _fills(tensor: Tensor, qtype: tuple[int, ...]) -> bool:
    """AutoRound saves a scale for each row as a vector."""
    return qtype in (tensor.shape, (*tensor.shape, 1), (*tensor.shape, 1, 1))


def _is_sound(
    role: str, tensor: Tensor, scheme: Scheme, shape: Sequence[int], qtype: tuple[int, ...]
) -> bool:
    """Values that are still on the Hub are checked once they are here."""
    match role:
        case "global scale":
            return _is_scale(tensor, (1, 1))
        case "zero point" if tensor.dtype == torch.int32:
            return tensor.shape == (ceil(qtype[0] * scheme.bits / 32), qtype[1])
        case "zero point":
            return tensor.dtype != torch.uint8 and _fills(tensor, qtype)
        case "g_idx":
            fits = tensor.shape == (shape[1],) and tensor.dtype in (torch.int32, torch.int64)
            return fits and (tensor.is_meta or _are_groups(tensor, qtype[1]))
        case "shape":
            return tensor.shape == (2,) and (tensor.is_meta or tensor.tolist() == list(shape))
    return True


def _are_groups(index: Tensor, count: int) -> bool:
    least, most = map(int, index.aminmax())
    return least == most == -1 or 0 <= least <= most < count

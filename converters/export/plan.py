"""What a format will store of a model, known before any weight is read."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod

from quantizers.model.decoder import Decoder
from quantizers.qtypes.qtype import QuantType


@dataclass(frozen=True)
class DecodingTime:
    """Time for decoding a token, in any one unit, where a format's kernels differ in speed."""

    times: Mapping[tuple[str, ...], Mapping[QuantType | None, float]]  # of each option
    most_time: Callable[[int], float]  # that the picks for a file of so many bytes may add up to
    worth: float  # the most percent of KLD that a percent of time is worth


@dataclass(frozen=True)
class Choices:
    """What a format could store of a model, and at most how many bytes each choice would take."""

    # For matrices that must share a grid: their bytes on each grid, and under None as float16.
    options: Mapping[tuple[str, ...], Mapping[QuantType | None, int]]
    fixed_bytes: int
    time: DecodingTime | None = None

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + sum(min(sizes.values()) for sizes in self.options.values())

    @property
    def most_bytes(self) -> int:
        return self.fixed_bytes + sum(max(sizes.values()) for sizes in self.options.values())


@dataclass(frozen=True)
class FilePlan:
    qtypes: Mapping[str, QuantType]  # the matrices to round; the others stay float
    warnings: tuple[str, ...] = ()
    context: int | None = None  # that the artifact declares; None: the model's
    choices: Choices | None = None  # for a target with no type, in place of the next four
    types: dict[str, str] | None = None  # of each matrix, before any ratio
    size_range: tuple[int, int] = (0, 0)
    tensor_count: int | None = None  # where the format lists its tensors
    ratio: tuple[float, QuantType] | None = (
        None  # the share to keep narrow, and the grid of the rest
    )
    in_float16: Collection[str] | None = None  # tensors that must fit it; None: the matrices
    least_tokens: int = 0  # of calibration text, for a sound result
    retyped: bool = False  # pins have changed so much that the target's type no longer names it


def integer_options(group: int | None, symmetric: bool | None) -> list[tuple[int, bool]]:
    """The group sizes and symmetries to choose from, where the recipe leaves them open."""
    # Groups of 16 buy little for their bytes.
    groups = (32, 64, 128, 256) if group is None else (group,)
    return list(product(groups, (True, False) if symmetric is None else (symmetric,)))


def vector_elements(decoder: Decoder) -> int:
    """Of all that is never rounded."""
    return decoder.parameters - sum(map(prod, decoder.matrices().values()))


def qtype_name(qtype: QuantType) -> str:
    """Such as `int4_sym_g32`, for formats whose types have no names of their own."""
    group = f"_g{qtype.group}" if qtype.group else ""
    return f"int{qtype.bits}_{'asym' if qtype.offset else 'sym'}{group}"


def type_names(decoder: Decoder, kind: str, qtypes: Mapping[str, QuantType]) -> dict[str, str]:
    unrounded = "fp32" if kind == "fp32" else "fp16"
    matrices = decoder.matrices()
    return {name: qtype_name(qtypes[name]) if name in qtypes else unrounded for name in matrices}


def substitutions(changes: Mapping[str, tuple[int, str, str]]) -> tuple[str, ...]:
    """One warning for each (row length, wanted, stored) among the matrices named."""
    counts = Counter(changes.values())
    return tuple(
        f"{wanted} does not fit rows of {columns}: {count} "
        f"{'matrix takes' if count == 1 else 'matrices take'} {stored} instead."
        for (columns, wanted, stored), count in counts.items()
        if wanted != stored
    )

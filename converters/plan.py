"""What a format will store of a model, known before any weight is read."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product

from quantizers.decoder import Decoder
from quantizers.grids import Grid


@dataclass(frozen=True)
class Plan:
    grids: Mapping[str, Grid]  # the matrices to round; the others stay float
    warnings: tuple[str, ...] = ()
    context: int | None = None  # that the artifact declares; None: the model's


@dataclass(frozen=True)
class Pace:
    """Time for decoding a token, in any one unit, where a format's kernels differ in speed."""

    times: Mapping[tuple[str, ...], Mapping[Grid | None, float]]  # of each rung
    most_time: Callable[[int], float]  # that the rungs of a file of so many bytes may add up to
    dearest: float  # the most percent of KLD that a percent of time is worth


@dataclass(frozen=True)
class Ladder:
    """What a format could store of a model, and at most how many bytes each choice would take."""

    # For matrices that must share a grid: their bytes on each grid, and under None as float16.
    rungs: Mapping[tuple[str, ...], Mapping[Grid | None, int]]
    fixed_bytes: int
    pace: Pace | None = None

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + sum(min(sizes.values()) for sizes in self.rungs.values())

    @property
    def most_bytes(self) -> int:
        return self.fixed_bytes + sum(max(sizes.values()) for sizes in self.rungs.values())


def integer_rungs(group: int | None, symmetric: bool | None) -> list[tuple[int, bool]]:
    """The group sizes and symmetries to choose from, where the recipe leaves them open."""
    # Groups of 16 buy little for their bytes.
    groups = (32, 64, 128, 256) if group is None else (group,)
    return list(product(groups, (True, False) if symmetric is None else (symmetric,)))


def vector_elements(decoder: Decoder) -> int:
    return sum(shape[0] for shape in decoder.shapes().values() if len(shape) == 1)


def grid_name(grid: Grid) -> str:
    """Such as `int4_sym_g32`, for formats whose types have no names of their own."""
    group = f"_g{grid.group}" if grid.group else ""
    return f"int{grid.bits}_{'asym' if grid.offset else 'sym'}{group}"


def type_names(decoder: Decoder, kind: str, grids: Mapping[str, Grid]) -> dict[str, str]:
    unrounded = "fp32" if kind == "fp32" else "fp16"
    matrices = decoder.matrices()
    return {name: grid_name(grids[name]) if name in grids else unrounded for name in matrices}


def substitutions(changes: Mapping[str, tuple[int, str, str]]) -> tuple[str, ...]:
    """One warning for each (row length, wanted, stored) among the matrices named."""
    counts: dict[tuple[int, str, str], int] = defaultdict(int)
    for columns, wanted, stored in changes.values():
        if wanted != stored:
            counts[columns, wanted, stored] += 1
    return tuple(
        f"{wanted} does not fit rows of {columns}: {count} "
        f"{'matrix takes' if count == 1 else 'matrices take'} {stored} instead."
        for (columns, wanted, stored), count in counts.items()
    )

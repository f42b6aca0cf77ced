"""What a format will store of a model, known before any weight is read."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from quantizers.grids import Grid


@dataclass(frozen=True)
class Plan:
    grids: Mapping[str, Grid]  # the matrices to round; the others stay float
    warnings: tuple[str, ...] = ()


def grid_name(grid: Grid) -> str:
    """Such as `int4_sym_g32`, for formats whose types have no names of their own."""
    group = f"_g{grid.group}" if grid.group else ""
    return f"int{grid.bits}_{'asym' if grid.offset else 'sym'}{group}"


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

"""`method: rtn`: each weight goes to its nearest level, with no text."""

from torch import Tensor

from quantizers.grids.grid import Grid, Quantized
from quantizers.grids.nearest import round_nearest, round_searched
from quantizers.methods.method import Method


def rtn(weight: Tensor, grid: Grid, importance: Tensor | None = None) -> Quantized:
    """Nested and uneven grids suit the plain fit badly, so they get a search."""
    plain = grid.uniform and not grid.nest
    return round_nearest(weight, grid) if plain else round_searched(weight, grid)


RTN = Method(rtn)

"""Vectors that neighbouring weights are rounded to together, and the tables for finding one."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# Weights that are rounded at once: one entry, or two.
VECTOR = 8


@dataclass(frozen=True)
class Codebook:
    """A vector's levels are an entry, times signs or plus a shift of ±1."""

    packed: str  # the entries as int8, in hexadecimal, since a grid is hashed and kept as JSON
    size: Literal[4, 8]
    spread: float  # the root mean square of the weights that it suits best, in steps
    signs: Literal["any", "even"] | None = None  # even: so is the number of minuses in a VECTOR
    shift: Literal["group", "vector"] | None = None  # what shares one

    @cached_property
    def entries(self) -> NDArray[np.int8]:
        return np.frombuffer(bytes.fromhex(self.packed), np.int8).reshape(-1, self.size)

    @cached_property
    def shifts(self) -> NDArray[np.float32]:
        """A group takes one row, and each of its vectors one shift from that."""
        rows = {None: [[0]], "group": [[1], [-1]], "vector": [[1, -1]]}
        return np.array(rows[self.shift], np.float32)

    @cached_property
    def levels(self) -> tuple[int, ...]:
        choices = product(
            np.unique(self.entries), (1, -1) if self.signs else (1,), self.shifts.flat
        )
        return tuple(sorted(int(value * sign + shift) for value, sign, shift in choices))

    @cached_property
    def tree(self) -> tuple[NDArray[np.float32 | np.intp], ...]:
        """The entries by the parts that they share, whose costs then need adding only once.

        The distinct quarters; the first and the second halves, each as two quarters; and for each
        first half, between two `starts`, the second halves that may follow it.
        """
        parts = self.entries.reshape(-1, self.size // 4)
        quarters, kinds = np.unique(parts, axis=0, return_inverse=True)
        halves = np.unique(kinds.reshape(-1, 4), axis=0)
        firsts, starts = np.unique(halves[:, :2], axis=0, return_index=True)
        seconds, following = np.unique(halves[:, 2:], axis=0, return_inverse=True)
        starts = np.append(starts, len(halves))
        return quarters.astype(np.float32), firsts, seconds, starts, following.ravel()

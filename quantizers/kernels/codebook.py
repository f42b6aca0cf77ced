"""This module describes the codebooks of llama.cpp's IQ1, IQ2 and IQ3 types (its "grids")."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# This many neighbouring weights are quantized together, to one entry of 8 or two entries of 4.
VECTOR_SIZE = 8


@dataclass(frozen=True)
class Codebook:
    """A vector's levels are codebook entries, times signs (IQ2, IQ3) or plus ±1 (IQ1)."""

    entries_hex: str  # int8 in hexadecimal, since a type must be hashable and go into JSON
    size: Literal[4, 8]  # levels in an entry
    rms: float  # the root mean square of the weights that it suits best, in steps
    signs: Literal["any", "even"] | None = None  # even: a vector has an even number of minuses
    shift: Literal["group", "vector"] | None = None  # what shares one shift of ±1

    @cached_property
    def entries(self) -> NDArray[np.int8]:
        return np.frombuffer(bytes.fromhex(self.entries_hex), np.int8).reshape(-1, self.size)

    @cached_property
    def shifts(self) -> NDArray[np.float32]:
        """Return the allowed shifts: a group picks a row, and each vector a shift from that row."""
        rows = {None: [[0]], "group": [[1], [-1]], "vector": [[1, -1]]}
        return np.array(rows[self.shift], np.float32)

    @cached_property
    def levels(self) -> tuple[int, ...]:
        combinations = product(
            np.unique(self.entries), (1, -1) if self.signs else (1,), self.shifts.flat
        )
        return tuple(sorted(int(value * sign + shift) for value, sign, shift in combinations))

    @cached_property
    def tree(self) -> tuple[NDArray[np.float32 | np.intp], ...]:
        """Index the entries by their shared parts, so that a search computes each part's cost once.

        Return five arrays:

            quarters   the distinct quarters of entries
            firsts     the distinct first halves, each as two indices into `quarters`
            seconds    the distinct second halves, likewise
            starts     where each first half's run begins in `following`
            following  the second halves that complete each first half, as indices into `seconds`
        """
        parts = self.entries.reshape(-1, self.size // 4)
        quarters, indices = np.unique(parts, axis=0, return_inverse=True)
        halves = np.unique(indices.reshape(-1, 4), axis=0)
        firsts, starts = np.unique(halves[:, :2], axis=0, return_index=True)
        seconds, following = np.unique(halves[:, 2:], axis=0, return_inverse=True)
        starts = np.append(starts, len(halves))
        return quarters.astype(np.float32), firsts, seconds, starts, following.ravel()

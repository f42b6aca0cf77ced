"""Single rows and columns of a matrix, each held against the source's.

One wrong row is lost in a whole matrix's error. The limits here come from the source's weights and
the file's types, and not from the errors that are found, so damage cannot widen them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipelines.validation.checks import for_bits

TINY = 1e-30
# These go by the bits of the file's coarsest matrix, since GPTQ moves the others to repair it.
# Rows shrink by clipping and grow by tuning.
LEAST_ROW_SCALE = ((16, 0.98), (8, 0.7), (4, 0.4), (0, 0.25))
MOST_ROW_SCALE = ((16, 1.02), (8, 1.25), (4, 1.6), (0, 1.9))
# GPTQ may rewrite the one column that reads an outlier channel.
LEAST_COLUMN_SCALE = ((16, 0.98), (8, 0.6), (4, 0.15), (0, -2.0))
MOST_COLUMN_SCALE = ((16, 1.02), (8, 1.5), (4, 3.0), (0, 5.0))
SCALES = {
    "row": (LEAST_ROW_SCALE, MOST_ROW_SCALE),
    "column": (LEAST_COLUMN_SCALE, MOST_COLUMN_SCALE),
}
# A row of a block may be off by this share of its own or a typical row's norm, and a row of the
# embedding or head, which repairs nothing, by a far smaller one.
INPUT_ROW_ERROR, TABLE_ROW_ERROR = ((16, 0.02), (8, 0.25), (0, 0.5)), 0.02
# An output projection's row repairs one channel of the residual stream, which may be an outlier.
OUTPUT_ROW_ERROR = ((16, 0.02), (8, 0.5), (0, 1.5))
# To that comes so many times the error of rounding the source's row to its type.
# In q and k, GPTQ passes the errors of a head's other rows on to those that matter least.
NOISE_FACTOR, QK_NOISE_FACTOR = 3, 16
LEAST_COSINE = 0.5
# A row that is smaller than this share of a typical one has no scale or direction to speak of.
SMALL = 0.1


@dataclass(frozen=True)
class Channels:
    """The rows, or the columns, of a matrix that was fitted to the source's."""

    scales: Tensor  # from the source's to the file's
    sizes: Tensor  # the source's squared norms, which say how much each matters
    errors: Tensor  # the file's squared errors, after scaling
    noise: Tensor  # the squared errors of plain rounding, at the source's scale
    resolved: Tensor  # whether it is large enough for quantization to keep its scale

    def then(self, other: "Channels") -> "Channels":
        """Return the channels that pass through both."""
        both = self.resolved & other.resolved
        scales, sizes = self.scales * other.scales, self.sizes * other.sizes
        return replace(self, scales=scales, sizes=sizes, resolved=both)

    def taking(self, index: Tensor) -> "Channels":
        return Channels(*(values[index] for values in vars(self).values()))

    @property
    def drift(self) -> float:
        return share(((self.scales - 1).square() * self.sizes).sum(), self.sizes.sum())


@dataclass(frozen=True)
class Outlier:
    """The worst of the rows or columns that are past a limit."""

    parts: tuple[str, ...]  # the tensors that it lies in
    axis: str
    index: int
    count: int
    fault: str


def fitted_channels(sums: Tensor) -> Channels:
    """`sums` has the inner products file·file, file·source and source·source, and the noise."""
    squares, both, sizes, noise = sums
    scales = both / sizes.clamp(min=TINY)
    # The root mean square is then over half a step. Error feedback passes noise between rows.
    least = (3 * noise.clamp(min=noise.mean())).clamp(min=SMALL**2 * sizes.mean())
    return Channels(scales, sizes, (squares - scales * both).clamp(min=0), noise, sizes > least)


def scale_outliers(
    parts: tuple[str, ...], axis: str, channels: Channels, coarsest: int
) -> Iterator[Outlier]:
    least, most = (for_bits(limits, coarsest) for limits in SCALES[axis])
    scales = channels.scales
    excess = torch.maximum((1 - scales) / (1 - least), (scales - 1) / (most - 1))
    for index, count in _past_limit(excess.where(channels.resolved, 0)):
        yield Outlier(parts, axis, index, count, f"is scaled by {scales[index]:z.2f}")


def direction_outliers(part: str, rows: Channels) -> Iterator[Outlier]:
    """For rows whose scale is free, because the next matrix undoes it."""
    along = rows.scales * rows.sizes.sqrt()
    cosines = along / (along.square() + rows.errors).sqrt().clamp(min=TINY)
    excess = (1 - cosines) / (1 - LEAST_COSINE)
    for index, count in _past_limit(excess.where(rows.resolved, 0)):
        fault = f"has a cosine of {cosines[index]:.2f} with the source's"
        yield Outlier((part,), "row", index, count, fault)


def block_row_outliers(part: str, rows: Channels, allowed: float) -> Iterator[Outlier]:
    """Small rows are held to a typical one's limit, as they take on the errors of others."""
    if not rows.resolved.any():
        return
    squares, usual = rows.scales.square(), rows.scales[rows.resolved].median().square()
    sizes, noise = ((squares * x).clamp(min=usual * x.mean()) for x in (rows.sizes, rows.noise))
    factor = QK_NOISE_FACTOR if part in ("q", "k") else NOISE_FACTOR
    limits = allowed * sizes.sqrt() + factor * noise.sqrt()
    yield from _error_outliers(part, rows.errors.sqrt(), limits, sizes.sqrt())


def table_row_outliers(part: str, rows: Channels) -> Iterator[Outlier]:
    norms = rows.sizes.clamp(min=rows.sizes.mean() / 4).sqrt()
    limits = TABLE_ROW_ERROR * norms + NOISE_FACTOR * rows.noise.sqrt()
    unscaled = rows.errors + (rows.scales - 1).square() * rows.sizes
    yield from _error_outliers(part, unscaled.sqrt(), limits, norms)


def share(squares: Tensor, total: Tensor) -> float:
    """At most 1, which also stands for what is not a number."""
    return float((squares / total.clamp(min=TINY)).sqrt().nan_to_num(1.0, 1.0).clamp(max=1))


def _error_outliers(part: str, errors: Tensor, limits: Tensor, norms: Tensor) -> Iterator[Outlier]:
    for index, count in _past_limit(errors / limits.clamp(min=TINY)):
        error, limit = (float(x[index] / norms[index]) for x in (errors, limits))
        fault = f"is {error:.0%} from the source's (the limit is {limit:.0%})"
        yield Outlier((part,), "row", index, count, fault)


def _past_limit(excess: Tensor) -> Iterator[tuple[int, int]]:
    """If any is over 1 or not a number, yield the worst one's index and how many there are."""
    if count := int((~(excess <= 1)).sum()):
        yield int(excess.argmax()), count

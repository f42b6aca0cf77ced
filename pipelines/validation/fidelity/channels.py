"""This module checks the single rows and columns of a matrix against the source's.

One wrong row disappears in the error of a whole matrix. The limits here come from the source's
weights and the file's types, and not from the measured errors, so damage cannot widen them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipelines.validation.checks import for_bits
from quantizers.methods.gptq.experts import MAX_CORRECTION
from quantizers.model.names import unsliced

TINY = 1e-30
# These tables for `for_bits` go by the file's lowest bit width, since GPTQ changes the other
# matrices to make up for that one. Rows shrink by clipping, and grow by distillation.
MIN_ROW_SCALE = ((16, 0.98), (8, 0.7), (4, 0.4), (0, 0.25))
MAX_ROW_SCALE = ((16, 1.02), (8, 1.25), (4, 1.6), (0, 1.9))
# GPTQ may rewrite the one column that reads an outlier channel.
MIN_COLUMN_SCALE = ((16, 0.98), (8, 0.6), (4, 0.15), (0, -2.0))
MAX_COLUMN_SCALE = ((16, 1.02), (8, 1.5), (4, 3.0), (0, 5.0))
# A row of a block may be off by this fraction of its own or a typical row's norm. A row of the
# embedding or head makes up for no other matrix, and so gets a far lower limit.
INPUT_ROW_ERROR, TABLE_ROW_ERROR = ((16, 0.02), (8, 0.25), (0, 0.5)), 0.02
# An output projection's row corrects one channel of the residual stream, which may be an outlier.
OUTPUT_ROW_ERROR = ((16, 0.02), (8, 0.5), (0, 1.5))
# Under this many bits, GPTQ can rewrite such rows of an expert altogether. That takes at least half
# of a row's squared norm, so its whole correction is enough for only this share of the rows.
EXPERT_ROW_BITS, REWRITTEN_ROWS = 4, 2 * MAX_CORRECTION**2
# Each limit also includes this many times the row's round-to-nearest error. In queries and keys,
# GPTQ passes the errors of a head's other rows on to those that matter least.
NOISE_FACTOR, QK_NOISE_FACTOR = 3, 16
MIN_COSINE = 0.5
# A row that is smaller than this fraction of a typical one has no meaningful scale or direction.
SMALL_ROW = 0.1


@dataclass(frozen=True)
class Channels:
    """This is a least-squares fit of each row or column of a file's matrix to the source's."""

    scales: Tensor  # the file's channel is about the source's times this
    sq_norms: Tensor  # the source's squared norms, which say how much each matters
    sq_errors: Tensor  # the file's squared errors, after scaling
    noise: Tensor  # the squared errors that round-to-nearest would leave, at the source's scale
    measurable: Tensor  # whether the channel is large enough for quantization to keep its scale

    def compose(self, other: "Channels") -> "Channels":
        """Multiply the scales at the two ends of each channel, which should give 1."""
        both = self.measurable & other.measurable
        scales, sq_norms = self.scales * other.scales, self.sq_norms * other.sq_norms
        return replace(self, scales=scales, sq_norms=sq_norms, measurable=both)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Channels":
        return Channels(*(function(values) for values in vars(self).values()))

    @property
    def drift(self) -> float:
        """Return the root mean square distance of the scales from 1, weighted by the norms."""
        return relative_rms(((self.scales - 1).square() * self.sq_norms).sum(), self.sq_norms.sum())


@dataclass(frozen=True)
class Violation:
    """This is the worst of the rows or columns that are past a limit."""

    names: tuple[str, ...]  # the tensors that the channel passes through
    axis: str
    index: int
    count: int  # how many are past the limit
    problem: str


def fit_channels(sums: Tensor) -> Channels:
    """Fit each channel from its file·file, file·source and source·source, and its noise."""
    squares, dots, sq_norms, noise = sums
    scales = dots / sq_norms.clamp(min=TINY)
    # Above three times the noise, a channel's root mean square is over half a quantization step.
    # The noise is at least the mean, since error feedback passes it between rows.
    threshold = (3 * noise.clamp(min=noise.mean())).clamp(min=SMALL_ROW**2 * sq_norms.mean())
    sq_errors = (squares - scales * dots).clamp(min=0)
    return Channels(scales, sq_norms, sq_errors, noise, sq_norms > threshold)


def check_scales(
    names: tuple[str, ...], axis: str, channels: Channels, min_bits: int
) -> Iterator[Violation]:
    low = for_bits(MIN_ROW_SCALE if axis == "row" else MIN_COLUMN_SCALE, min_bits)
    high = for_bits(MAX_ROW_SCALE if axis == "row" else MAX_COLUMN_SCALE, min_bits)
    scales = channels.scales
    excess = torch.maximum((1 - scales) / (1 - low), (scales - 1) / (high - 1))
    for index, count in _past_limit(excess.where(channels.measurable, 0)):
        yield Violation(names, axis, index, count, f"is scaled by {scales[index]:z.2f}")


def check_directions(name: str, rows: Channels) -> Iterator[Violation]:
    """Check the directions of rows that may have any scale, because the next matrix undoes it."""
    along = rows.scales * rows.sq_norms.sqrt()
    cosines = along / (along.square() + rows.sq_errors).sqrt().clamp(min=TINY)
    excess = (1 - cosines) / (1 - MIN_COSINE)
    for index, count in _past_limit(excess.where(rows.measurable, 0)):
        problem = f"has a cosine of {cosines[index]:.2f} with the source's"
        yield Violation((name,), "row", index, count, problem)


def check_rows(name: str, kind: str, rows: Channels, min_bits: int) -> Iterator[Violation]:
    """Check each row's error in a projection, whose `kind` is "input", "qk" or "output".

    Small rows absorb the errors of others, so they get the limit of a typical row.
    """
    if not rows.measurable.any():
        return
    squares, typical = rows.scales.square(), rows.scales[rows.measurable].median().square()
    norms = (squares * rows.sq_norms).clamp(min=typical * rows.sq_norms.mean()).sqrt()
    noise = (squares * rows.noise).clamp(min=typical * rows.noise.mean()).sqrt()
    allowed = for_bits(OUTPUT_ROW_ERROR if kind == "output" else INPUT_ROW_ERROR, min_bits)
    limits = allowed * norms + (QK_NOISE_FACTOR if kind == "qk" else NOISE_FACTOR) * noise
    yield from _check_errors(name, rows.sq_errors.sqrt(), limits, norms)


def check_output_rows(name: str, rows: Channels, min_bits: int) -> list[Violation]:
    """Check the scale and the error of each row of an output projection, or of an expert's."""
    is_narrow_expert = name != unsliced(name) and min_bits < EXPERT_ROW_BITS
    allowed = REWRITTEN_ROWS * len(rows.scales) if is_narrow_expert else 0
    found = (
        *check_scales((name,), "row", rows, min_bits),
        *check_rows(name, "output", rows, min_bits),
    )
    return [violation for violation in found if violation.count > allowed]


def check_table_rows(name: str, rows: Channels) -> Iterator[Violation]:
    """Check the error of each row of the embedding or the head, which may not be scaled."""
    norms = rows.sq_norms.clamp(min=rows.sq_norms.mean() / 4).sqrt()
    limits = TABLE_ROW_ERROR * norms + NOISE_FACTOR * rows.noise.sqrt()
    unscaled = rows.sq_errors + (rows.scales - 1).square() * rows.sq_norms
    yield from _check_errors(name, unscaled.sqrt(), limits, norms)


def relative_rms(squares: Tensor, total: Tensor) -> float:
    """Return √(squares / total), capped at 1. NaN also becomes 1."""
    return float((squares / total.clamp(min=TINY)).sqrt().nan_to_num(1.0, 1.0).clamp(max=1))


def _check_errors(name: str, errors: Tensor, limits: Tensor, norms: Tensor) -> Iterator[Violation]:
    for index, count in _past_limit(errors / limits.clamp(min=TINY)):
        error, limit = (float(x[index] / norms[index]) for x in (errors, limits))
        problem = f"is {error:.0%} from the source's (the limit is {limit:.0%})"
        yield Violation((name,), "row", index, count, problem)


def _past_limit(excess: Tensor) -> Iterator[tuple[int, int]]:
    """If any value is over 1 or NaN, yield the worst one's index and how many there are."""
    if count := int((~(excess <= 1)).sum()):
        yield int(excess.argmax()), count

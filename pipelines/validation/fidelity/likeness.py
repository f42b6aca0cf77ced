"""How like the source's a file's tensors are.

Methods move size from what makes a channel to what reads it, which leaves the model as it was:
from a norm to its readers, from k to q, from v to o, and from up to down. So each matrix is fitted
as the source's with a scale for each channel, and the scales at a channel's two ends must cancel.
Rounding leaves an error after that fit, but next to no drift in the channels' sizes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import vecdot

from converters.readback.contents import FileTensor
from pipelines.validation.checks import for_bits
from pipelines.validation.fidelity.channels import (
    INPUT_ROW_ERROR,
    OUTPUT_ROW_ERROR,
    TINY,
    Channels,
    Outlier,
    block_row_outliers,
    direction_outliers,
    fitted_channels,
    scale_outliers,
    share,
    table_row_outliers,
)
from pipelines.validation.fidelity.misplaced import misplaced_rows, suspicion
from quantizers.kernels.matmul import chunks
from quantizers.model.decoder import Block
from quantizers.model.forward import Weights
from quantizers.model.layers.base import ScalePair
from quantizers.model.names import unsliced
from quantizers.qtypes.qtype import grouped, integer_qtype

CHUNK_ELEMENTS = 1 << 17
# No rounding takes a whole row to zero that has this share of the mean row's squared length.
ORDINARY_ROW = 0.01
# Weights this small, as a dead expert's, are beyond float16 scales, and need only stay small.
FAINT = 1e-4


@dataclass(frozen=True)
class Likeness:
    """Root mean squares, as shares of what should be there."""

    errors: dict[str, float]  # of each matrix
    drifts: dict[tuple[str, ...], float]  # of the channels that pass through these tensors
    outliers: list[Outlier]
    noise: float  # the largest error that plain rounding of the source would leave in a matrix


@dataclass(frozen=True)
class Fit:
    error: float
    rows: Channels
    columns: Channels

    @property
    def noise(self) -> float:
        return share(self.rows.noise.sum(), self.rows.sizes.sum())


def block_likeness(
    block: Block,
    found: Mapping[str, Tensor],
    source: Weights,
    stored: Mapping[str, FileTensor],
    coarsest: int,
) -> Likeness:
    """By the names of the block's pieces. `coarsest` is the least bits of the file's matrices."""
    fits, drifts, outliers = dict[str, Fit](), dict[tuple[str, ...], float](), list[Outlier]()
    pairs = [pair for layer in block for pair in layer.scale_pairs()]
    # Each output projection may have a pair, with the projection whose rows are its inputs.
    feeding = {pair.consumers[0]: pair for pair in pairs if not pair.consumer_rows}
    outputs = {name: layer.norm for layer in block for name in layer.output_slices()}
    producers = {feeding[name].producer for name in outputs if name in feeding}
    row_pairs = [pair for pair in pairs if pair.consumer_rows]
    makers = producers.union(*((pair.producer, *pair.consumers) for pair in row_pairs))
    norms = {layer.norm: layer.scale_pairs()[0].consumers for layer in block}
    for norm, readers in norms.items():
        gain = source(norm)
        moved = _moved(found[norm], gain)
        for name in readers:
            weight = source(name)
            fits[name] = fit = _fit(found[name], weight, stored[unsliced(name)], moved)
            drifts[norm, name] = max(fit.columns.drift, 0 if name in makers else fit.rows.drift)
            outliers += _norm_outliers((norm, name), fit.columns, gain, coarsest)
            if name in producers:
                outliers += direction_outliers(name, fit.rows)
            elif name not in makers:
                outliers += scale_outliers((name,), "row", fit.rows, coarsest)
            outliers += block_row_outliers(name, fit.rows, for_bits(INPUT_ROW_ERROR, coarsest))
            suspicions = suspicion(fit.rows)
            outliers += misplaced_rows(name, found[name].__getitem__, weight, moved, suspicions)

    for name, norm in outputs.items():
        weight, tensor = source(name), stored[unsliced(name)]
        fits[name] = fit = _fit(found[name], weight, tensor, scales_rows=False)
        pair = feeding.get(name)
        parts = (pair.producer, name) if pair else (name,)
        channels, expected = fit.columns, torch.ones(weight.shape[1])
        if pair:
            made = _for_consumers(pair, fits[pair.producer].rows)
            channels = made.then(fit.columns)
            # A wrong row's scale says nothing about its column's.
            sound = made.resolved & (made.errors < made.scales.square() * made.sizes)
            expected = torch.where(sound, 1 / made.scales, fit.columns.scales)
        drifts[(norm, *parts) if pair else parts] = channels.drift
        rows, columns = _refit(found[name], weight, tensor, expected)
        outliers += scale_outliers((name,), "row", rows, coarsest)
        outliers += block_row_outliers(name, rows, for_bits(OUTPUT_ROW_ERROR, coarsest))
        outliers += scale_outliers(parts, "column", columns, coarsest)

    for pair in row_pairs:
        key, query = pair.producer, pair.consumers[0]
        channels = _for_consumers(pair, fits[key].rows).then(fits[query].rows)
        norm = next(norm for norm, readers in norms.items() if key in readers)
        drifts[norm, query, key] = channels.drift
        outliers += scale_outliers((key, query), "row", channels, coarsest)
    for name in (each for each in found if each not in (*fits, *norms)):
        expected, matrix = source(name).float(), name.removesuffix("_bias")
        if matrix in makers:
            expected = expected * fits[matrix].rows.scales
        drifts[name,] = share((found[name] - expected).square().sum(), expected.square().sum())
    errors = {name: fit.error for name, fit in fits.items()}
    return Likeness(errors, drifts, outliers, max(fit.noise for fit in fits.values()))


def table_likeness(
    name: str,
    found: Mapping[str, Tensor],
    source: Mapping[str, Tensor],
    stored: FileTensor,
    coarsest: int,
) -> tuple[Likeness, Channels, Tensor]:
    """Compare some rows of the embedding, or of the head, which comes with `final_norm`.

    Also return those rows, and the scales of the columns.
    """
    norm, ones = "final_norm", torch.ones(found[name].shape[1])
    gain = source[norm] if norm in found else ones
    moved = _moved(found.get(norm, ones), gain)
    fit = _fit(found[name], source[name], stored, moved)
    # Tuning changes the final norm's gains, which no row should be charged for.
    scales = moved * fit.columns.scales.where(fit.columns.resolved, 1)
    if norm in found and fit.rows.resolved.any():  # what all gains share was fitted to the rows
        scales = scales * fit.rows.scales[fit.rows.resolved].median()
    rows = _fit(found[name], source[name], stored, scales).rows
    outliers = [
        *table_row_outliers(name, rows),
        *scale_outliers((name,), "row", rows, coarsest),
        *_norm_outliers(tuple(found), fit.columns, gain, coarsest),
    ]
    drift = max(fit.rows.drift, fit.columns.drift)
    return Likeness({name: fit.error}, {tuple(found): drift}, outliers, fit.noise), rows, scales


def _norm_outliers(
    parts: tuple[str, ...], columns: Channels, gain: Tensor, coarsest: int
) -> Iterator[Outlier]:
    """A faint gain has few digits in float16, and its column hardly matters."""
    resolved = columns.resolved & (gain.abs() > FAINT)
    return scale_outliers(parts, "column", replace(columns, resolved=resolved), coarsest)


def _moved(found_gain: Tensor, source_gain: Tensor) -> Tensor:
    """What a norm's readers must have gained. A gain that is zero in both has moved nothing."""
    return torch.where(found_gain == source_gain, 1.0, source_gain / found_gain)


def _for_consumers(pair: ScalePair, channels: Channels) -> Channels:
    return channels.taking(pair.for_consumers(torch.arange(len(channels.scales))))


def _refit(
    found: Tensor, source: Tensor, stored: FileTensor, moved: Tensor
) -> tuple[Channels, Channels]:
    """Return the rows and the columns of an output projection whose columns should be `moved`."""
    if not stored.transposed:
        fit = _fit(found, source, stored, moved)
        return fit.rows, fit.columns
    fit = _fit(found.T, source.T, stored)  # its groups lie within columns
    return fit.columns, replace(fit.rows, scales=fit.rows.scales / moved)


def _fit(
    found: Tensor,
    source: Tensor,
    stored: FileTensor,
    moved: Tensor | None = None,
    scales_rows: bool = True,
) -> Fit:
    """By least squares: a scale for each row, and then for each column."""
    height, width = found.shape
    rows, columns = torch.zeros(4, height), torch.zeros(4, width)
    groups = integer_qtype(2, min(stored.group, width))
    # A step is the group's peak over 2^(bits − 1), and rounding's variance is step² / 12.
    variance = 4.0 ** (1 - max(stored.bits, 2)) / 12
    for run in chunks(height, width, CHUNK_ELEMENTS):
        f, w = found[run], source[run].to(torch.float32, copy=True)
        w = w if moved is None else w.mul_(moved)
        noise = grouped(w.abs(), groups).amax(-1).square_().mul_(variance)
        row_noise = noise.mean(1) * width
        rows[:, run] = torch.stack([vecdot(f, f), vecdot(f, w), vecdot(w, w), row_noise])
        if scales_rows:
            scales = (rows[1, run] / rows[2, run].clamp(min=TINY))[:, None]
            w, noise = w.mul_(scales), noise.mul_(scales.square())
        columns[:3] += torch.stack([vecdot(a, b, dim=0) for a, b in ((f, f), (f, w), (w, w))])
        columns[3] += noise.sum(0).repeat_interleave(groups.width(width))[:width]
    found_size, source_size = (rows[[0, 2]].sum(1) / found.numel()).sqrt()
    if source_size < FAINT:
        unweighted = (fitted_channels(torch.zeros(4, n)) for n in found.shape)
        unscaled = (replace(each, scales=each.scales + 1) for each in unweighted)
        return Fit(float(not found_size < 10 * FAINT), *unscaled)
    by_row, by_column = fitted_channels(rows), fitted_channels(columns)
    squares, both, *_ = columns.double()
    error = share((squares - by_column.scales * both).sum().clamp(min=0), squares.sum())
    blank = (rows[0] == 0) & (rows[2] > ORDINARY_ROW * rows[2].mean())
    return Fit(1.0 if blank.any() else error, by_row, by_column)

"""This module measures how far a file's tensors are from the source's.

Smoothing and AWQ divide a channel by a scale in one tensor and multiply it in the next, which
leaves the model unchanged. Each layer lists the pairs of tensors that allow this (`scale_pairs`).
So each matrix is fitted as the source's times a scale for each row and column, and the scales at a
channel's two ends must cancel. What the fit leaves is the matrix's *error*, and what does not
cancel is the *drift*. Quantization causes error, but almost no drift.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import vecdot

from converters.readback.contents import FileTensor
from pipelines.validation.fidelity import channels
from pipelines.validation.fidelity.channels import TINY, Channels, Violation, relative_rms
from pipelines.validation.fidelity.misplaced import error_ratios, misplaced_rows
from quantizers.kernels.matmul import chunks
from quantizers.model.decoder import Block
from quantizers.model.forward import Weights
from quantizers.model.names import unsliced
from quantizers.model.params import Params
from quantizers.qtypes.qtype import grouped, integer_qtype

CHUNK_ELEMENTS = 1 << 17
# Quantization never zeroes a whole row that has this fraction of the mean row's squared norm.
ORDINARY_ROW = 0.01
# Weights this small, as in a dead expert, underflow float16 scales, and need only stay small.
NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class Comparison:
    """This says how some tensors differ from the source's, in relative root mean squares."""

    errors: dict[str, float]  # of each matrix
    drifts: dict[tuple[str, ...], float]  # of the channels that pass through these tensors
    violations: list[Violation]
    noise: float  # the largest error that round-to-nearest would leave in a matrix


@dataclass(frozen=True)
class Fit:
    """A file's matrix is fitted as the source's times a scale for each row and column."""

    error: float
    rows: Channels
    columns: Channels

    @property
    def noise(self) -> float:
        return relative_rms(self.rows.noise.sum(), self.rows.sq_norms.sum())


def compare_block(
    block: Block, actual: Params, source: Weights, stored: Mapping[str, FileTensor], min_bits: int
) -> Comparison:
    """Compare a block's tensors with the source's, by role or expert slice.

    `actual` has the values of the `stored` tensors, and `min_bits` is the file's lowest bit width.
    """
    fits, drifts, violations = dict[str, Fit](), dict[tuple[str, ...], float](), list[Violation]()
    # Each of these is a pair of matrices. A layer's first pair, that of its norm, is left out.
    pairs = [(layer, pair) for layer in block for pair in layer.scale_pairs()[1:]]
    column_pairs = {name: p for _, p in pairs if not p.consumer_rows for name in p.consumers}
    row_pairs = [(layer, p, name) for layer, p in pairs if p.consumer_rows for name in p.consumers]
    producers = {pair.producer for pair in column_pairs.values()}
    # The rows of these matrices may have any scale, as long as their partners undo it.
    scalable = producers.union(*((pair.producer, name) for _, pair, name in row_pairs))

    # The columns of an input projection must undo the change in its norm.
    for layer in block:
        norm = layer.norm
        source_norm = source(norm) if layer.pre_norm else torch.ones(layer.hidden)
        scales = _undoing_scales(actual.get(norm, source_norm), source_norm)
        for name in layer.scale_pairs()[0].consumers:
            weight = source(name)
            fits[name] = fit = _fit(actual[name], weight, stored[unsliced(name)], scales)
            drifts[norm, name] = max(fit.columns.drift, 0 if name in scalable else fit.rows.drift)
            violations += _check_norm((norm, name), fit.columns, source_norm, min_bits)
            if name in producers:
                violations += channels.check_directions(name, fit.rows)
            elif name not in scalable:
                violations += channels.check_scales((name,), "row", fit.rows, min_bits)
            kind = "qk" if name in layer.score_heads() else "input"
            violations += channels.check_rows(name, kind, fit.rows, min_bits)
            ratios = error_ratios(fit.rows)
            violations += misplaced_rows(name, actual[name].__getitem__, weight, scales, ratios)

    # The columns of an output projection must undo the row scales of their producer, if any.
    for layer in block:
        for name in layer.output_slices():
            weight, tensor = source(name), stored[unsliced(name)]
            fits[name] = fit = _fit(actual[name], weight, tensor, fit_rows=False)
            if pair := column_pairs.get(name):
                path: tuple[str, ...] = (pair.producer, name)
                feeding = fits[pair.producer].rows.map(pair.for_consumers)
                drifts[layer.norm, *path] = feeding.compose(fit.columns).drift
                # A wrong row's scale says nothing about its column's.
                close = feeding.sq_errors < feeding.scales.square() * feeding.sq_norms
                scales = (1 / feeding.scales).where(feeding.measurable & close, fit.columns.scales)
            else:
                path, scales = (name,), torch.ones(weight.shape[1])
                drifts[path] = fit.columns.drift
            rows, columns = _refit(actual[name], weight, tensor, scales)
            violations += channels.check_output_rows(name, rows, min_bits)
            violations += channels.check_scales(path, "column", columns, min_bits)

    # Where two matrices' rows are multiplied with each other, their scales must cancel.
    for layer, pair, name in row_pairs:
        product = fits[pair.producer].rows.map(pair.for_consumers).compose(fits[name].rows)
        drifts[layer.norm, name, pair.producer] = product.drift
        violations += channels.check_scales((pair.producer, name), "row", product, min_bits)

    # A table is rounded to nearest, so nothing in it may be scaled.
    for name in (name for layer in block for name in layer.tables):
        fits[name] = fit = _fit(actual[name], source(name), stored[name])
        drifts[name,] = max(fit.rows.drift, fit.columns.drift)
        violations += channels.check_table_rows(name, fit.rows)

    # All other tensors must be unchanged, except that a bias is scaled with its matrix's rows.
    compared = {*fits, *(layer.norm for layer in block)}
    for name in (name for name in actual if name not in compared):
        expected, matrix = source(name).float(), name.removesuffix("_bias")
        if matrix in scalable:
            expected = expected * fits[matrix].rows.scales
        difference = actual[name] - expected
        drifts[name,] = relative_rms(difference.square().sum(), expected.square().sum())
    errors = {name: fit.error for name, fit in fits.items()}
    return Comparison(errors, drifts, violations, max(fit.noise for fit in fits.values()))


def compare_table(
    name: str, actual: Params, source: Params, stored: FileTensor, min_bits: int
) -> tuple[Comparison, Channels, Tensor]:
    """Compare some rows of the embedding, or of the head, which comes with `final_norm`.

    Also return the fit of those rows, and the scales of the columns.
    """
    norm, ones = "final_norm", torch.ones(actual[name].shape[1])
    norm_weight = source[norm] if norm in actual else ones
    column_scales = _undoing_scales(actual.get(norm, ones), norm_weight)
    fit = _fit(actual[name], source[name], stored, column_scales)
    # Distillation changes the final norm's weights, which must not count as an error of the rows.
    scales = column_scales * fit.columns.scales.where(fit.columns.measurable, 1)
    if norm in actual and fit.rows.measurable.any():  # their common factor was fitted to the rows
        scales = scales * fit.rows.scales[fit.rows.measurable].median()
    rows = _fit(actual[name], source[name], stored, scales).rows
    violations = [
        *channels.check_table_rows(name, rows),
        *channels.check_scales((name,), "row", rows, min_bits),
        *_check_norm(tuple(actual), fit.columns, norm_weight, min_bits),
    ]
    drift = max(fit.rows.drift, fit.columns.drift)
    comparison = Comparison({name: fit.error}, {tuple(actual): drift}, violations, fit.noise)
    return comparison, rows, scales


def _check_norm(
    names: tuple[str, ...], columns: Channels, norm_weight: Tensor, min_bits: int
) -> Iterator[Violation]:
    """Check the columns after a norm, except where its weight is too small for float16."""
    measurable = columns.measurable & (norm_weight.abs() > NEGLIGIBLE)
    return channels.check_scales(names, "column", replace(columns, measurable=measurable), min_bits)


def _undoing_scales(actual_norm: Tensor, source_norm: Tensor) -> Tensor:
    """Return the column scales that undo a norm's change. A weight that stays zero gives 1."""
    return torch.where(actual_norm == source_norm, 1.0, source_norm / actual_norm)


def _refit(
    actual: Tensor, source: Tensor, stored: FileTensor, column_scales: Tensor
) -> tuple[Channels, Channels]:
    """Fit an output projection's rows and columns, given the `column_scales` it should have."""
    if not stored.transposed:
        fit = _fit(actual, source, stored, column_scales)
        return fit.rows, fit.columns
    fit = _fit(actual.T, source.T, stored)  # its groups lie within columns
    return fit.columns, replace(fit.rows, scales=fit.rows.scales / column_scales)


def _fit(
    actual: Tensor,
    source: Tensor,
    stored: FileTensor,
    column_scales: Tensor | None = None,
    fit_rows: bool = True,
) -> Fit:
    """Apply `column_scales` to the source, then fit row scales and column scales in turn."""
    height, width = actual.shape
    rows, columns = torch.zeros(4, height), torch.zeros(4, width)
    groups = integer_qtype(2, min(stored.group, width))
    # A step is the group's peak over 2^(bits − 1), and rounding's variance is step² / 12.
    variance = 4.0 ** (1 - max(stored.bits, 2)) / 12
    for chunk in chunks(height, width, CHUNK_ELEMENTS):
        f, w = actual[chunk], source[chunk].to(torch.float32, copy=True)
        w = w if column_scales is None else w.mul_(column_scales)
        noise = grouped(w.abs(), groups).amax(-1).square_().mul_(variance)
        row_noise = noise.mean(1) * width
        rows[:, chunk] = torch.stack([vecdot(f, f), vecdot(f, w), vecdot(w, w), row_noise])
        if fit_rows:
            scales = (rows[1, chunk] / rows[2, chunk].clamp(min=TINY))[:, None]
            w, noise = w.mul_(scales), noise.mul_(scales.square())
        columns[:3] += torch.stack([vecdot(a, b, dim=0) for a, b in ((f, f), (f, w), (w, w))])
        columns[3] += noise.sum(0).repeat_interleave(groups.width(width))[:width]
    actual_rms, source_rms = (rows[[0, 2]].sum(1) / actual.numel()).sqrt()
    if source_rms < NEGLIGIBLE:
        unweighted = (channels.fit_channels(torch.zeros(4, n)) for n in actual.shape)
        unscaled = (replace(each, scales=each.scales + 1) for each in unweighted)
        return Fit(float(not actual_rms < 10 * NEGLIGIBLE), *unscaled)
    by_row, by_column = channels.fit_channels(rows), channels.fit_channels(columns)
    squares, dots, *_ = columns.double()
    error = relative_rms((squares - by_column.scales * dots).sum().clamp(min=0), squares.sum())
    zeroed = (rows[0] == 0) & (rows[2] > ORDINARY_ROW * rows[2].mean())
    return Fit(1.0 if zeroed.any() else error, by_row, by_column)

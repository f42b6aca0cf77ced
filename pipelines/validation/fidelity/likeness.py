"""How like the source's a file's tensors are.

Methods move size from what makes a channel to what reads it, which leaves the model as it was:
from a norm to its readers, from k to q, from v to o, and from up to down. So each matrix is fitted
as the source's with a scale for each channel, and the scales at a channel's two ends must cancel.
Rounding leaves an error after that fit, but next to no drift in the channels' sizes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot

from quantizers.kernels.products import slabs
from quantizers.model.description import BlockSpec
from quantizers.model.forward import FEED_FORWARD, Weights, sublayers
from quantizers.model.layers import Block

SLAB_ELEMENTS = 1 << 17
TINY = 1e-30
# No rounding takes a whole row to zero that has this share of the mean row's squared length.
ORDINARY_ROW = 0.01
# Weights this small, as a dead expert's, are beyond float16 scales, and need only stay small.
FAINT = 1e-4


@dataclass(frozen=True)
class Likeness:
    """Root mean squares, as shares of what should be there."""

    errors: dict[str, float]  # of each matrix
    drifts: dict[tuple[str, ...], float]  # of the channels that pass through these tensors


@dataclass(frozen=True)
class Channels:
    scales: Tensor  # from the source's to the file's
    sizes: Tensor  # squared lengths, which say how much each matters

    def then(self, other: "Channels") -> "Channels":
        return Channels(self.scales * other.scales, self.sizes * other.sizes)

    @property
    def drift(self) -> float:
        return _share(((self.scales - 1).square() * self.sizes).sum(), self.sizes.sum())


@dataclass(frozen=True)
class Fit:
    error: float
    rows: Channels
    columns: Channels


def block_likeness(spec: BlockSpec, found: Block, source: Weights) -> Likeness:
    """By the names of the block's pieces."""
    fits, drifts = dict[str, Fit](), dict[tuple[str, ...], float]()
    mixer, layers = sublayers(spec)[0], spec.feed_forwards
    makers = ["v", *(names["up"] for names in layers), *["q", "k"] * (not spec.qk_norm)]
    gating = [names[part] for names in layers for part in FEED_FORWARD.readers]
    for norm, readers in (("attn_norm", mixer.readers), ("ffn_norm", gating + spec.routers)):
        moved = _moved(found[norm], source(norm))
        for name in readers:
            fits[name] = fit = _fit(found[name], source(name), moved)
            drifts[norm, name] = max(fit.columns.drift, 0 if name in makers else fit.rows.drift)
    for name in (mixer.writer, *(names["down"] for names in layers)):
        fits[name] = _fit(found[name], source(name), scales_rows=False)

    if spec.recurrence:
        drifts["out",] = fits["out"].columns.drift
    else:
        k, v = (_for_query_heads(spec, fits[part].rows) for part in "kv")
        if not spec.qk_norm:
            drifts["attn_norm", "q", "k"] = k.then(fits["q"].rows).drift
        drifts["attn_norm", "v", "o"] = v.then(fits["o"].columns).drift
    for _, up, down in (names.values() for names in layers):
        drifts["ffn_norm", up, down] = fits[up].rows.then(fits[down].columns).drift
    for name in (each for each in found if each not in (*fits, "attn_norm", "ffn_norm")):
        expected, matrix = source(name).float(), name.removesuffix("_bias")
        if matrix in ("q", "k", "v", "up"):
            expected = expected * fits[matrix].rows.scales
        drifts[name,] = _share((found[name] - expected).square().sum(), expected.square().sum())
    return Likeness({name: fit.error for name, fit in fits.items()}, drifts)


def table_likeness(name: str, found: Block, source: Block) -> Likeness:
    """Of the embedding, or of some of the head's rows, which come with `final_norm`."""
    norm = "final_norm"
    moved = _moved(found[norm], source[norm]) if norm in found else None
    fit = _fit(found[name], source[name], moved)
    return Likeness({name: fit.error}, {tuple(found): max(fit.rows.drift, fit.columns.drift)})


def _moved(found_gain: Tensor, source_gain: Tensor) -> Tensor:
    """What a norm's readers must have gained. A gain that is zero in both has moved nothing."""
    return torch.where(found_gain == source_gain, 1.0, source_gain / found_gain)


def _for_query_heads(spec: BlockSpec, channels: Channels) -> Channels:
    sharing = spec.heads // spec.kv_heads
    heads = (each.view(spec.kv_heads, -1) for each in (channels.scales, channels.sizes))
    return Channels(*(each.repeat_interleave(sharing, 0).flatten() for each in heads))


def _fit(
    found: Tensor, source: Tensor, moved: Tensor | None = None, scales_rows: bool = True
) -> Fit:
    """By least squares: a scale for each row, and then for each column."""
    rows, columns = torch.zeros(3, len(found)), torch.zeros(3, found.shape[1])
    for run in slabs(len(found), found.shape[1], SLAB_ELEMENTS):
        f, w = found[run], source[run].to(torch.float32, copy=True)
        w = w if moved is None else w.mul_(moved)
        rows[:, run] = torch.stack([vecdot(f, f), vecdot(f, w), vecdot(w, w)])
        if scales_rows:
            w *= (rows[1, run] / rows[2, run].clamp(min=TINY))[:, None]
        columns += torch.stack([vecdot(a, b, dim=0) for a, b in ((f, f), (f, w), (w, w))])
    found_size, source_size = (rows[[0, 2]].sum(1) / found.numel()).sqrt()
    if source_size < FAINT:
        unweighted = (Channels(torch.ones(n), torch.zeros(n)) for n in found.shape)
        return Fit(float(not found_size < 10 * FAINT), *unweighted)
    by_row, by_column = (
        Channels(both / sizes.clamp(min=TINY), sizes) for _, both, sizes in (rows, columns)
    )
    squares, both, _ = columns.double()
    error = _share((squares - by_column.scales * both).sum().clamp(min=0), squares.sum())
    blank = (rows[0] == 0) & (rows[2] > ORDINARY_ROW * rows[2].mean())
    return Fit(1.0 if blank.any() else error, by_row, by_column)


def _share(squares: Tensor, total: Tensor) -> float:
    """At most 1, which also stands for what is not a number."""
    return float((squares / total.clamp(min=TINY)).sqrt().nan_to_num(1.0, 1.0).clamp(max=1))

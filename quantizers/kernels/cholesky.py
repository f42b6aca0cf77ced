"""Cholesky factors and solves, a panel at a time, so that nearly all of the work is `linear`'s."""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from quantizers.kernels.matmul import chunks, linear

PANEL = 512


def damped_cholesky(hessian: Tensor, damping: float, order: Tensor | None = None) -> Tensor:
    """The lower factor of H + damping·m·I, where m is the median of H's diagonal.

    The usual mean is swamped by a few huge channels. Damping rises until the factor exists.
    """
    diagonal = hessian.diagonal()
    live = diagonal[diagonal > 0]
    extra = damping * (live.median() if len(live) else 1.0)
    lower = torch.empty_like(hessian)
    for _ in range(16):
        for rows in chunks(*hessian.shape):
            if order is None:
                lower[rows] = hessian[rows]
            else:
                part = hessian.index_select(0, order[rows])
                torch.gather(part, 1, order.expand_as(part), out=lower[rows])
        lower.diagonal().add_(extra)
        if _factored_in_place(lower):
            return lower
        extra *= 4
    raise FloatingPointError("the model's activations are not finite")


def _factored_in_place(matrix: Tensor) -> bool:
    for panel in chunks(len(matrix), 1, PANEL):
        done, rest = slice(panel.start), slice(panel.stop, None)
        matrix[panel.start :, panel] -= linear(matrix[panel.start :, done], matrix[panel, done])
        corner, failed = torch.linalg.cholesky_ex(matrix[panel, panel])
        if failed:
            return False
        matrix[panel, panel], matrix[panel, rest] = corner, 0
        matrix[rest, panel] = _divided(matrix[rest, panel], corner.T, upper=True)
    return True


def reversed_in_place(matrix: Tensor) -> Tensor:
    """`flip(0, 1)` without a second matrix."""
    flat = matrix.view(-1)
    for run in chunks(len(flat) // 2, 1):
        early, late = flat[run], flat[len(flat) - run.stop : len(flat) - run.start]
        early[:], late[:] = late.flip(0), early.flip(0)
    return matrix


def solve_in_place(rows: Tensor, lower: Tensor) -> Tensor:
    """rows · (LLᵀ)⁻¹"""
    for panel in chunks(len(lower), 1, PANEL):
        left = rows[:, panel] - linear(rows[:, : panel.start], lower[panel, : panel.start])
        rows[:, panel] = _divided(left, lower[panel, panel].T, upper=True)
    return divide_in_place(rows, lower)


def divide_in_place(rows: Tensor, lower: Tensor) -> Tensor:
    """rows · L⁻¹"""
    for panel in reversed(list(chunks(len(lower), 1, PANEL))):
        left = rows[:, panel] - linear(rows[:, panel.stop :], lower[panel.stop :, panel].T)
        rows[:, panel] = _divided(left, lower[panel, panel], upper=False)
    return rows


def _divided(rows: Tensor, triangle: Tensor, upper: bool) -> Tensor:
    if len(rows) <= 2 * len(triangle):
        return solve_triangular(triangle, rows, upper=upper, left=False)
    # Many rows get through a product sooner than through a solve.
    identity = torch.eye(len(triangle), device=rows.device)
    return linear(rows, solve_triangular(triangle, identity, upper=upper).T)

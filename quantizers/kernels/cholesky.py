"""This module has a blocked Cholesky factorization and blocked triangular solves.

They take a panel of columns at a time, so that nearly all of the work is done by `linear`.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from quantizers.kernels.matmul import linear, panels, row_chunks

PANEL = 512


def damped_cholesky(
    hessian: Tensor, damping: float, order: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """Return the lower Cholesky factor of H + damping·m·S², with both permuted to `order`.

    S is diag(`scales`), or the identity, and m is the median of diag(H) / S². GPTQ uses the mean,
    which a few outlier channels dominate. If the factorization fails, the damping is raised.
    """
    squares = hessian.new_ones(len(hessian)) if scales is None else scales**2
    diagonal = hessian.diagonal() / squares
    median = diagonal.where(diagonal > 0, torch.nan).nanmedian(0).values
    ridge = damping * median.nan_to_num(1.0, torch.inf) * squares
    ridge = ridge if order is None else ridge[order]
    lower = torch.empty_like(hessian)
    for _ in range(16):
        for rows in row_chunks(hessian):
            if order is None:
                lower[rows] = hessian[rows]
            else:
                part = hessian.index_select(0, order[rows])
                torch.gather(part, 1, order.expand_as(part), out=lower[rows])
        lower.diagonal().add_(ridge)
        if _cholesky_in_place(lower):
            return lower
        ridge *= 4
    raise FloatingPointError("the model's activations are not finite")


def _cholesky_in_place(matrix: Tensor) -> bool:
    """Overwrite a matrix by its lower factor. Return False if it is not positive definite."""
    failures = []
    for panel in panels(matrix, PANEL):
        before, after = slice(panel.start), slice(panel.stop, None)
        matrix[panel.start :, panel] -= linear(matrix[panel.start :, before], matrix[panel, before])
        corner, failed = torch.linalg.cholesky_ex(matrix[panel, panel])
        if matrix.is_cpu and failed:
            return False
        failures.append(failed)
        matrix[panel, panel], matrix[panel, after] = corner, 0
        matrix[after, panel] = _divide(matrix[after, panel], corner.T, upper=True)
    return not torch.stack(failures).any()


def flip_in_place(matrix: Tensor) -> Tensor:
    """Reverse both axes, like `flip(0, 1)`, without allocating a second matrix."""
    flat = matrix.view(-1)
    for chunk in row_chunks(flat[: len(flat) // 2, None]):
        front, back = flat[chunk], flat[len(flat) - chunk.stop : len(flat) - chunk.start]
        front[:], back[:] = back.flip(0), front.flip(0)
    return matrix


def solve_in_place(rows: Tensor, lower: Tensor) -> Tensor:
    """Overwrite `rows` by rows · (LLᵀ)⁻¹."""
    for panel in panels(lower, PANEL):
        remainder = rows[:, panel] - linear(rows[:, : panel.start], lower[panel, : panel.start])
        rows[:, panel] = _divide(remainder, lower[panel, panel].T, upper=True)
    return divide_in_place(rows, lower)


def divide_in_place(rows: Tensor, lower: Tensor) -> Tensor:
    """Overwrite `rows` by rows · L⁻¹."""
    for panel in reversed(list(panels(lower, PANEL))):
        remainder = rows[:, panel] - linear(rows[:, panel.stop :], lower[panel.stop :, panel].T)
        rows[:, panel] = _divide(remainder, lower[panel, panel], upper=False)
    return rows


def _divide(rows: Tensor, triangle: Tensor, upper: bool) -> Tensor:
    """Return rows · triangle⁻¹."""
    if len(rows) <= 2 * len(triangle):
        return solve_triangular(triangle, rows, upper=upper, left=False)
    # For many rows, a matmul by the inverse is faster than a solve.
    identity = torch.eye(len(triangle), device=rows.device)
    return linear(rows, solve_triangular(triangle, identity, upper=upper).T)

"""This module has a blocked Cholesky factorization and blocked triangular solves.

They take a panel of columns at a time, so that nearly all of the work is done by `linear`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from quantizers.kernels.hessian import add_gram, mirrored
from quantizers.kernels.matmul import linear, panels, row_chunks

PANEL = 512
LOW_RANK = 3  # columns for each token


def damped_cholesky(
    hessian: Tensor, damping: float, order: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """Return the lower Cholesky factor of H + damping·m·S², with both permuted to `order`.

    S is diag(`scales`), or the identity, and m is the median of diag(H) / S². GPTQ uses the mean,
    which a few outlier channels dominate. If the factorization fails, the damping is raised.
    """
    squares = hessian.new_ones(hessian.shape[:-1]) if scales is None else scales**2
    ordered_squares = squares if order is None else squares.gather(-1, order)
    lower = torch.empty_like(hessian)
    for ridge in _ridges(diagonal_of(hessian) / squares, damping):
        if order is None:
            lower.copy_(hessian)
        else:
            _permute(hessian, order, lower)
        diagonal_of(lower).add_(ridge * ordered_squares)
        if _cholesky_in_place(lower):
            break
    return lower


def _ridges(diagonal: Tensor, damping: float) -> Iterator[Tensor]:
    """Yield damping·m, and then ever larger values to try. Raise an error when they run out."""
    median = diagonal.where(diagonal > 0, torch.nan).nanmedian(-1, keepdim=True).values
    for attempt in range(16):
        yield 4.0**attempt * damping * median.nan_to_num(1.0, torch.inf)
    raise FloatingPointError("the model's activations are not finite")


def is_low_rank(tokens: int, columns: int) -> bool:
    """Return whether `damped_pivots` is faster without forming the Hessian."""
    return columns >= LOW_RANK * tokens


def damped_pivots(sequences: list[Tensor], damping: float, order: Tensor) -> Tensor:
    """Return the diagonal of `damped_cholesky` for the Hessian of these inputs, and free them."""
    columns = len(order)
    if not is_low_rank(sum(map(len, sequences)), columns):
        hessian = torch.zeros(columns, columns, device=order.device)
        while sequences:
            add_gram(hessian, sequences.pop(0))
        return damped_cholesky(mirrored(hessian), damping, order).diagonal().clone()
    inputs = gather_columns(torch.cat(sequences), order).float()
    sequences.clear()
    attempts = (_low_rank_pivots(inputs, r) for r in _ridges(inputs.square().sum(0), damping))
    return next(pivots for pivots in attempts if pivots is not None)


def _low_rank_pivots(inputs: Tensor, ridge: Tensor) -> Tensor | None:
    """Return the pivots of XᵀX + ridge·I, in time linear in the columns, or None if that fails.

    Once some columns are eliminated, the Schur complement of the others is XᵀPX + ridge·I, where P
    has a row and a column for each token. So each panel only has to update P.
    """
    remainder, pivots = torch.eye(len(inputs), device=inputs.device), []  # P
    for panel in inputs.T.split(PANEL):
        projected = linear(panel, remainder)
        corner = linear(projected, panel)
        diagonal_of(corner).add_(ridge)
        corner, failed = torch.linalg.cholesky_ex(corner)
        if failed:
            return None
        pivots.append(corner.diagonal())
        explained = _divide(projected.T, corner.mT, upper=True)
        remainder -= linear(explained, explained)
    return torch.cat(pivots)


def diagonal_of(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def gather_columns(matrix: Tensor, columns: Tensor, out: Tensor | None = None) -> Tensor:
    """Return matrix[:, columns]. A gather is several times faster on a CPU than that indexing."""
    return torch.gather(matrix, -1, columns[..., None, :].expand(*matrix.shape[:-1], -1), out=out)


def _permute(matrix: Tensor, order: Tensor, out: Tensor) -> None:
    """Put both the rows and the columns in this order."""
    if matrix.ndim == 3:
        gather_columns(gather_columns(matrix.mT, order).mT, order, out)
        return
    for rows in row_chunks(matrix):
        gather_columns(matrix.index_select(0, order[rows]), order, out[rows])


def _cholesky_in_place(matrix: Tensor) -> bool:
    """Overwrite a matrix by its lower factor. Return False if it is not positive definite."""
    failures = []
    for panel in panels(matrix, PANEL):
        before, rest, after = slice(panel.start), slice(panel.start, None), slice(panel.stop, None)
        matrix[..., rest, panel] -= linear(matrix[..., rest, before], matrix[..., panel, before])
        corner, failed = torch.linalg.cholesky_ex(matrix[..., panel, panel])
        if matrix.is_cpu and failed:
            return False
        failures.append(failed)
        matrix[..., panel, panel], matrix[..., panel, after] = corner, 0
        matrix[..., after, panel] = _divide(matrix[..., after, panel], corner.mT, upper=True)
    return not torch.stack(failures).any()


def flip_in_place(matrix: Tensor) -> Tensor:
    """Reverse both axes, like `flip(-2, -1)`, without allocating a second matrix."""
    flat, size = matrix.view(*matrix.shape[:-2], -1), matrix.shape[-2:].numel()
    for chunk in row_chunks(flat[..., : size // 2, None]):
        front, back = flat[..., chunk], flat[..., size - chunk.stop : size - chunk.start]
        front[:], back[:] = back.flip(-1), front.flip(-1)
    return matrix


def solve_in_place(rows: Tensor, lower: Tensor) -> Tensor:
    """Overwrite `rows` by rows · (LLᵀ)⁻¹."""
    for panel in panels(lower, PANEL):
        before = slice(panel.start)
        remainder = rows[..., panel] - linear(rows[..., before], lower[..., panel, before])
        rows[..., panel] = _divide(remainder, lower[..., panel, panel].mT, upper=True)
    return divide_in_place(rows, lower)


def divide_in_place(rows: Tensor, lower: Tensor) -> Tensor:
    """Overwrite `rows` by rows · L⁻¹."""
    for panel in reversed(list(panels(lower, PANEL))):
        after = slice(panel.stop, None)
        remainder = rows[..., panel] - linear(rows[..., after], lower[..., after, panel].mT)
        rows[..., panel] = _divide(remainder, lower[..., panel, panel], upper=False)
    return rows


def _divide(rows: Tensor, triangle: Tensor, upper: bool) -> Tensor:
    """Return rows · triangle⁻¹."""
    if rows.shape[-2] <= 2 * triangle.shape[-1]:
        return solve_triangular(triangle, rows, upper=upper, left=False)
    # For many rows, a matmul by the inverse is faster than a solve.
    identity = torch.eye(triangle.shape[-1], device=rows.device).expand_as(triangle)
    return linear(rows, solve_triangular(triangle, identity, upper=upper).mT)

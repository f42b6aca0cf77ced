"""This is Adam for the learned scales. Its whole state is one buffer, which may be a mapped file.

A row moves only in steps that give it a gradient, as in `torch.optim.SparseAdam`. Otherwise an
expert would keep drifting after its last token, and leap at its next.
"""

from math import prod

import torch
from torch import Tensor

from quantizers.model.forward import Allocate
from quantizers.model.names import Shapes

BETA1, BETA2, EPSILON = 0.8, 0.99, 1e-12


def state_sizes(shapes: Shapes) -> list[int]:
    """Count each tensor's floats: its values, their two moments, and each row's steps so far."""
    return [3 * prod(shape) + shape[0] for shape in shapes.values()]


class Adam:
    def __init__(self, shapes: Shapes, allocate: Allocate) -> None:
        sizes = state_sizes(shapes)
        self.buffer = allocate((sum(sizes),), torch.float32).zero_()
        self._shapes = shapes
        self._states = dict(zip(shapes, self.buffer.split(sizes), strict=True))
        self.values = {name: self._views(name, state)[0] for name, state in self._states.items()}

    def _views(self, name: str, state: Tensor) -> tuple[Tensor, ...]:
        rows, *rest = shape = self._shapes[name]
        return *state[:-rows].view(3, *shape), state[-rows:].view(rows, *(1 for _ in rest))

    @torch.no_grad()
    def step(self, name: str, grad: Tensor, rate: float) -> None:
        state, grad = self._states[name].to(grad.device), grad.nan_to_num(0, 0, 0)
        values, mean, square, steps = self._views(name, state)
        moves = grad.reshape(len(grad), -1).any(1).view_as(steps).float()
        steps += moves
        mean.lerp_(grad, (1 - BETA1) * moves)
        square.lerp_(grad.square(), (1 - BETA2) * moves)
        mean_bias, square_bias = (1 - beta ** steps.clamp(min=1) for beta in (BETA1, BETA2))
        values.addcdiv_(
            mean * (moves / mean_bias), (square / square_bias).sqrt_() + EPSILON, value=-rate
        )
        self._states[name].copy_(state)

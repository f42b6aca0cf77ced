"""A `BlockState` is everything that one layer passes on to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Shared = dict[str, Tensor]
# A layer may ask for these two: the stream as it enters the first block, and the ids as floats.
EMBEDDINGS, IDS = "embeddings", "ids"


@dataclass(frozen=True)
class BlockState:
    """Every tensor is [sequences, tokens, width], and indexing the state indexes them all."""

    residual: Tensor  # the residual stream, in float32
    shared: Shared = field(default_factory=dict)  # what layers leave for later ones, by name

    def tensors(self) -> list[Tensor]:
        return [self.residual, *self.shared.values()]

    def map(self, function: Callable[[Tensor], Tensor]) -> "BlockState":
        shared = {name: function(tensor) for name, tensor in self.shared.items()}
        return BlockState(function(self.residual), shared)

    def to(self, device: torch.device) -> "BlockState":
        return self.map(lambda tensor: tensor.to(device))

    def requiring_grad(self) -> "BlockState":
        return self.map(lambda tensor: tensor.detach().requires_grad_())

    def __getitem__(self, index: Any) -> "BlockState":
        return self.map(lambda tensor: tensor[index])

    def __setitem__(self, index: Any, state: "BlockState") -> None:
        for own, new in zip(self.tensors(), state.tensors(), strict=True):
            own[index].copy_(new)


def backward(
    outputs: BlockState, gradients: BlockState, inputs: BlockState, others: list[Tensor]
) -> tuple[BlockState, tuple[Tensor, ...]]:
    """Given the `gradients` at the `outputs`, return those at the `inputs` and at the `others`."""
    residual, *rest = torch.autograd.grad(
        outputs.tensors(), inputs.tensors() + others, gradients.tensors(), materialize_grads=True
    )
    shared = dict(zip(inputs.shared, rest, strict=False))
    return BlockState(residual, shared), tuple(rest[len(shared) :])

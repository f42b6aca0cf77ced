"""The feed-forward layer as PowerInfer computes it: only the neurons that a predictor picks.

A block has two more matrices, `fc1` and `fc2`. They read the stream before its norm.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.matmul import linear
from quantizers.model.description import BlockSpec
from quantizers.model.forward import ATTENTION, FEED_FORWARD, batches
from quantizers.model.layers import Block

PREDICTOR_PARTS = ("fc1", "fc2")


@dataclass(frozen=True)
class Tally:
    """Counts over the pairs of a token and a neuron, in one block."""

    firings: Tensor  # for each neuron
    picked: int
    caught: int  # fired, and was picked
    pairs: int

    def shares(self) -> dict[str, float]:
        fired = int(self.firings.sum())
        return {
            "sparsity": 1 - fired / self.pairs,
            "predicted_sparsity": 1 - self.picked / self.pairs,
            "recall": self.caught / fired if fired else 1.0,
        }


def predict(fc1: Tensor, fc2: Tensor, inputs: Tensor) -> Tensor:
    return linear(linear(inputs, fc1).relu_(), fc2)


@torch.no_grad()
def pass_attention(spec: BlockSpec, block: Block, stream: Tensor) -> None:
    for batch in batches(stream):
        visiting = stream[batch].to(block["q"].device)
        stream[batch].copy_(ATTENTION.run(spec, block, visiting))


@torch.no_grad()
def pass_feed_forward(spec: BlockSpec, block: Block, stream: Tensor, threshold: float) -> Tally:
    """The predictor is float32, whatever the block's type."""
    firings, picked, caught = torch.zeros(spec.ffn, dtype=torch.int64), 0, 0

    def only(chosen: Tensor, _: BlockSpec, block: Block, x: Tensor) -> Tensor:
        nonlocal picked, caught
        gates = linear(x, block["gate"]).relu_()
        fired = gates > 0
        firings.add_(fired.sum((0, 1)).cpu())
        picked += int(chosen.count_nonzero())
        caught += int((chosen & fired).count_nonzero())
        return gates.mul_(chosen).mul_(linear(x, block["up"]))

    for batch in batches(stream):
        visiting = stream[batch].to(block["gate"].device)
        chosen = predict(block["fc1"], block["fc2"], visiting) >= threshold
        sparse = replace(FEED_FORWARD, inner=partial(only, chosen))
        stream[batch].copy_(sparse.run(spec, block, visiting))
    return Tally(firings, picked, caught, stream[..., 0].numel() * spec.ffn)

"""The feed-forward layer as PowerInfer computes it: only the neurons that a predictor picks.

A block has two more matrices, `fc1` and `fc2`. They read the stream before its norm.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.decoder import ATTENTION, Block, Decoder, batches, rms_norm, run_sublayer
from quantizers.products import linear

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
def pass_attention(decoder: Decoder, block: Block, stream: Tensor) -> None:
    for batch in batches(stream):
        visiting = stream[batch].to(block["q"].device)
        stream[batch].copy_(run_sublayer(decoder, block, ATTENTION, visiting))


@torch.no_grad()
def pass_feed_forward(decoder: Decoder, block: Block, stream: Tensor, threshold: float) -> Tally:
    """The predictor is float32, whatever the block's type."""
    firings, picked, caught = torch.zeros(decoder.ffn, dtype=torch.int64), 0, 0
    for batch in batches(stream):
        visiting = stream[batch].to(block["gate"].device)
        chosen = predict(block["fc1"], block["fc2"], visiting) >= threshold
        x = rms_norm(decoder, visiting, block["ffn_norm"])
        gates = linear(x, block["gate"]).relu_()
        fired = gates > 0
        firings += fired.sum((0, 1)).cpu()
        picked += int(chosen.count_nonzero())
        caught += int((chosen & fired).count_nonzero())
        inner = gates.mul_(chosen).mul_(linear(x, block["up"]))
        stream[batch].copy_(visiting + linear(inner, block["down"]))
    return Tally(firings, picked, caught, stream[..., 0].numel() * decoder.ffn)

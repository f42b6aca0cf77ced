"""This runs an MLP as PowerInfer does, on only the neurons that a predictor picks.

The predictor is two more matrices, `fc1` and `fc2`. It reads the residual stream before the norm.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.kernels.matmul import linear
from quantizers.model.forward import batches
from quantizers.model.layers import Layer
from quantizers.model.params import Params
from quantizers.model.state import BlockState

PREDICTOR_ROLES = ("fc1", "fc2")


@dataclass(frozen=True)
class NeuronCounts:
    """These count pairs of a token and a neuron, in one block."""

    firings: Tensor  # for each neuron
    picked: int
    true_positives: int  # fired, and was picked
    pairs: int

    def metrics(self) -> dict[str, float]:
        fired = int(self.firings.sum())
        return {
            "sparsity": 1 - fired / self.pairs,
            "predicted_sparsity": 1 - self.picked / self.pairs,
            "recall": self.true_positives / fired if fired else 1.0,
        }


def predict(fc1: Tensor, fc2: Tensor, inputs: Tensor) -> Tensor:
    return linear(linear(inputs, fc1).relu_(), fc2)


@torch.no_grad()
def run_dense(layer: Layer, params: Params, state: BlockState) -> None:
    """Advance the state past a layer, in place."""
    for batch in batches(state.residual):
        state[batch] = layer.forward(params, state[batch].to(params[layer.norm].device)).state


@torch.no_grad()
def run_sparse(mlp: Layer, params: Params, state: BlockState, threshold: float) -> NeuronCounts:
    """Advance the state past a ReLU MLP, in place. The predictor always runs in float32."""
    firings = torch.zeros(mlp.inner_width(), dtype=torch.int64)
    picked = true_positives = 0
    for batch in batches(state.residual):
        residual = state.residual[batch].to(params["gate"].device)
        chosen = predict(params["fc1"], params["fc2"], residual) >= threshold
        x = mlp.normalize(params, residual)
        gates = linear(x, params["gate"]).relu_()
        fired = gates > 0
        firings += fired.sum((0, 1)).cpu()
        picked += int(chosen.count_nonzero())
        true_positives += int((chosen & fired).count_nonzero())
        inner = gates.mul_(chosen).mul_(linear(x, params["up"]))
        state.residual[batch].copy_(residual + mlp.output(params, inner))
    pairs = state.residual[..., 0].numel() * len(firings)
    return NeuronCounts(firings, picked, true_positives, pairs)

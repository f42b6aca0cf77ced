"""The gated feed-forward layer computes down(up(x) · activation(gate(x)))."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from quantizers.model.layers.base import Layer, ScalePair
from quantizers.model.names import Shapes
from quantizers.model.params import Params
from quantizers.model.state import Shared

MLP_ROLES = ("gate", "up", "down")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": partial(silu, inplace=True),
    "relu": partial(relu, inplace=True),
    "gelu_pytorch_tanh": partial(gelu, approximate="tanh"),
}


@dataclass(frozen=True, kw_only=True)
class MLP(Layer):
    norm = "ffn_norm"
    input_projections = ("gate", "up")
    output_projection = "down"

    intermediate: int
    activation: str = "silu"
    ffn_bias: bool = False

    def own_shapes(self) -> Shapes:
        wide = (self.intermediate, self.hidden)
        shapes: Shapes = {"gate": wide, "up": wide, "down": (self.hidden, self.intermediate)}
        if self.ffn_bias:
            shapes |= {f"{role}_bias": shapes[role][:1] for role in MLP_ROLES}
        return shapes

    def scale_pairs(self) -> list[ScalePair]:
        return [*super().scale_pairs(), ScalePair("up", ("down",))]

    def inner(self, params: Params, x: Tensor, shared: Shared, cache: None = None) -> Tensor:
        return params.project("up", x).mul_(ACTIVATIONS[self.activation](params.project("gate", x)))

"""Gemma's per-layer embeddings give each block its own vector for a token.

That vector is the mean, scaled by √2, of a row of the block's table and a projection of the token's
embedding. The residual stream gates it, and it is then projected back onto the stream.
"""

from dataclasses import dataclass

from torch import Tensor

from quantizers.model.layers.base import Layer
from quantizers.model.layers.mlp import ACTIVATIONS
from quantizers.model.names import Shapes
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import EMBEDDINGS, IDS, Shared

TABLE, PROJECTION, NORM_WEIGHT = "per_layer_embedding", "per_layer_in", "per_layer_norm_weight"


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Layer):
    """Files hold each of TABLE, PROJECTION and NORM_WEIGHT once for all blocks: see `stacking`."""

    norm = "per_layer_norm"
    pre_norm = False
    input_projections = ("per_layer_gate",)
    output_projection = "per_layer_out"
    float_matrices = (PROJECTION,)
    tables = (TABLE,)

    vocab: int
    width: int

    def own_shapes(self) -> Shapes:
        narrowing = (self.width, self.hidden)
        shapes: Shapes = {TABLE: (self.vocab, self.width), NORM_WEIGHT: (self.width,)}
        shapes |= {PROJECTION: narrowing, "per_layer_gate": narrowing}
        return shapes | {"per_layer_out": (self.hidden, self.width)}

    def shared_widths(self) -> dict[str, int]:
        return {EMBEDDINGS: self.hidden, IDS: 1}

    def inner(self, params: Params, x: Tensor, shared: Shared, cache: None = None) -> Tensor:
        projected = params.project(PROJECTION, shared[EMBEDDINGS].to(x) * self.hidden**-0.5)
        rows = params.look_up(TABLE, shared[IDS][..., 0].long()).to(x) * self.width**0.5
        vector = (rms_norm(projected, params[NORM_WEIGHT], self.epsilon) + rows) * 2**-0.5
        return ACTIVATIONS["gelu_pytorch_tanh"](params.project("per_layer_gate", x)) * vector

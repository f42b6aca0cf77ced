"""gpt-oss's experts have biases, and compute (clip(up, ±7) + 1) · g · sigmoid(1.702 g).

Here g is min(gate, 7). No scale can pass from `up` to `down` through the clip.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from quantizers.model.layers.base import ScalePair
from quantizers.model.layers.mlp import MLP, MLP_ROLES
from quantizers.model.layers.moe import MoE
from quantizers.model.names import Shapes
from quantizers.model.params import Params
from quantizers.model.state import Shared

LIMIT, ALPHA = 7.0, 1.702
BIASES = tuple(f"{role}_bias" for role in MLP_ROLES)


@dataclass(frozen=True, kw_only=True)
class ClampedMLP(MLP):
    def scale_pairs(self) -> list[ScalePair]:
        return super().scale_pairs()[:1]

    def inner(self, params: Params, x: Tensor, shared: Shared, cache: None = None) -> Tensor:
        gate = params.project("gate", x).clamp(max=LIMIT)
        return (params.project("up", x).clamp(-LIMIT, LIMIT) + 1) * gate * (ALPHA * gate).sigmoid()


@dataclass(frozen=True, kw_only=True)
class ClampedMoE(MoE):
    stacked_roles = (*MLP_ROLES, *BIASES)

    @cached_property
    def expert(self) -> MLP:
        hidden, epsilon, width = self.hidden, self.epsilon, self.intermediate
        return ClampedMLP(hidden=hidden, epsilon=epsilon, intermediate=width, ffn_bias=True)

    def own_shapes(self) -> Shapes:
        shapes = super().own_shapes()
        return shapes | {f"{role}_bias": shapes[role][:1] for role in ("router", *MLP_ROLES)}

    def scale_pairs(self) -> list[ScalePair]:
        return super().scale_pairs()[:1]

    def expert_batches(self, tokens: Mapping[int, int], together: bool) -> list[list[int]]:
        """A batched matmul has no bias, and these experts are large enough to go alone."""
        return super().expert_batches(tokens, together=False)


@dataclass(frozen=True, kw_only=True)
class Mxfp4MoE(ClampedMoE):
    """Its experts were trained in MXFP4, so no method changes the layer and a file copies them."""

    float_matrices = (*MoE.float_matrices, *MLP_ROLES)

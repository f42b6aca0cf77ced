"""In Gemma 4, routed experts run beside a shared one, and each side has norms of its own.

    residual += norm(norm(shared(norm(residual))) + norm(experts(norm(residual))))

That is two layers here. The first leaves its result for the second, and the stream as it was.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantizers.model.layers.base import Layer, ScalePair
from quantizers.model.layers.mlp import ACTIVATIONS
from quantizers.model.layers.moe import MoE
from quantizers.model.names import Shapes
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import BlockState, Shared

SHARED_OUTPUT = "shared_expert"
TINY = 1e-20


@dataclass(frozen=True, kw_only=True)
class SharedExpert(Layer):
    norm = "shared_norm"
    input_projections = ("shared_gate", "shared_up")
    output_projection = "shared_down"

    intermediate: int

    def own_shapes(self) -> Shapes:
        wide = (self.intermediate, self.hidden)
        return {"shared_gate": wide, "shared_up": wide, "shared_down": wide[::-1]}

    def shared_widths(self) -> dict[str, int]:
        return {SHARED_OUTPUT: self.hidden}

    def scale_pairs(self) -> list[ScalePair]:
        return [*super().scale_pairs(), ScalePair("shared_up", ("shared_down",))]

    def inner(self, params: Params, x: Tensor, shared: Shared, cache: None = None) -> Tensor:
        gate = ACTIVATIONS["gelu_pytorch_tanh"](params.project("shared_gate", x))
        return params.project("shared_up", x).mul_(gate)

    def advance(self, params: Params, state: BlockState, output: Tensor) -> BlockState:
        update = self.update(params, output).float()
        return replace(state, shared=state.shared | {SHARED_OUTPUT: update})


@dataclass(frozen=True, kw_only=True)
class ParallelMoE(MoE):
    """Its router has a norm of its own, so smoothing leaves the router as it is."""

    @property
    def routers(self) -> tuple[str, ...]:
        return ()

    def own_shapes(self) -> Shapes:
        vectors: Shapes = {"router_scale": (self.hidden,), "expert_scale": (self.num_experts,)}
        return super().own_shapes() | vectors | {"sum_norm": (self.hidden,)}

    def _norm_weight(self, params: Params) -> Tensor:
        """Return the experts' norm without zeros, so that the router can divide by it."""
        return torch.where(params[self.norm] == 0, TINY, params[self.norm])

    def normalize(self, params: Params, residual: Tensor) -> Tensor:
        return rms_norm(residual, self._norm_weight(params), self.epsilon)

    def route(self, params: Params, x: Tensor) -> tuple[Tensor, Tensor]:
        scales = params["router_scale"].float() / self._norm_weight(params) / self.hidden**0.5
        probs, weights = super().route(params, x * scales.nan_to_num(0, 0, 0))
        return probs, weights * params["expert_scale"]

    def advance(self, params: Params, state: BlockState, output: Tensor) -> BlockState:
        total = self.update(params, output) + state.shared[SHARED_OUTPUT]
        return self.add(params, state, rms_norm(total, params["sum_norm"], self.epsilon))

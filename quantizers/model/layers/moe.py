"""A mixture of experts routes each token to a few of many MLPs, and sums their outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from quantizers.kernels.matmul import GPU_CHUNK_ELEMENTS, linear
from quantizers.model.layers.base import ScalePair
from quantizers.model.layers.mlp import MLP, MLP_ROLES
from quantizers.model.names import Shapes, expert_slice, unsliced
from quantizers.model.params import Params
from quantizers.model.state import Shared

T = TypeVar("T")
# A batch of experts has at most so many tokens, once each is padded to the busiest one's number.
MAX_BATCH_TOKENS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class MoE(MLP):
    """The fields of `MLP` describe one expert. Each expert has Hessians of its own."""

    float_matrices: ClassVar[tuple[str, ...]] = ("router", "shared_router")
    stacked_roles: ClassVar[tuple[str, ...]] = MLP_ROLES  # each expert has a slice of these

    num_experts: int
    top_k: int
    raw_routing_weights: bool = False  # the chosen experts' weights are not divided by their sum
    shared_expert: bool = False  # one more expert takes every token, weighted by a sigmoid gate

    @cached_property
    def expert(self) -> MLP:
        """Return one expert, without what the layer does to the experts' sum."""
        mlp = MLP(**{field.name: getattr(self, field.name) for field in fields(MLP)})
        return replace(mlp, post_norm=False, residual_scale=1.0, output_scale=False)

    @cached_property
    def expert_names(self) -> list[dict[str, str]]:
        """Map `gate`, `up` and `down` to each expert's matrices. The shared expert is last."""
        experts = range(self.num_experts)
        names = [{role: expert_slice(role, e) for role in self.stacked_roles} for e in experts]
        return [*names, {r: f"shared_{r}" for r in MLP_ROLES}] if self.shared_expert else names

    @property
    def routers(self) -> tuple[str, ...]:
        return ("router", "shared_router") if self.shared_expert else ("router",)

    def own_shapes(self) -> Shapes:
        one = super().own_shapes()
        shapes: Shapes = {"router": (self.num_experts, self.hidden)}
        shapes |= {role: (self.num_experts * one[role][0], one[role][1]) for role in MLP_ROLES}
        if self.shared_expert:
            shapes["shared_router"] = (1, self.hidden)
            shapes |= {f"shared_{role}": one[role] for role in ("down", "gate", "up")}
        return shapes | {role: shape for role, shape in one.items() if role not in MLP_ROLES}

    def slices_of(self, role: str) -> list[str]:
        if role not in self.stacked_roles:
            return [role]
        return [expert_slice(role, expert) for expert in range(self.num_experts)]

    def output_slices(self) -> list[str]:
        return [names["down"] for names in self.expert_names]

    def scale_pairs(self) -> list[ScalePair]:
        inputs = (names[role] for names in self.expert_names for role in self.input_projections)
        inner = [ScalePair(names["up"], (names["down"],)) for names in self.expert_names]
        return [ScalePair(self.norm, (*inputs, *self.routers)), *inner]

    def inner_width(self) -> int:
        return self.intermediate * (self.top_k + self.shared_expert)

    def flops(self, context: int) -> int:
        return self.expert.flops(context) * (self.top_k + self.shared_expert)

    def for_expert(self, index: int, values: Mapping[str, T]) -> dict[str, T]:
        """Pick one expert's values, under an MLP's roles. A slice takes the value of its stack."""
        keys = {r: n if n in values else unsliced(n) for r, n in self.expert_names[index].items()}
        return {role: values[key] for role, key in keys.items() if key in values}

    def expert_params(self, batch: Sequence[int], params: Params) -> Params:
        """Return one expert's matrices, or those of several stacked to [experts, rows, columns]."""
        experts = [self.for_expert(index, params) for index in batch]
        matrices = {role: batched([each[role] for each in experts]) for role in experts[0]}
        return Params(matrices, params.matmul)

    def expert_batches(self, tokens: Mapping[int, int], together: bool) -> list[list[int]]:
        """Group experts, given each one's number of tokens. Unless `together`, each is alone.

        A GPU takes many at once, since launches would take most of the time for one. Experts with
        similar numbers of tokens go together, so that they need little padding.
        """
        if not together:
            return [[index] for index in tokens]
        most = GPU_CHUNK_ELEMENTS // max(self.hidden, self.intermediate) ** 2
        routed = sorted(tokens.keys() - {self.num_experts}, key=lambda i: (-tokens[i], i))
        batches = []
        while routed:
            size = max(1, min(most, MAX_BATCH_TOKENS // max(tokens[routed[0]], 1)))
            batches.append(routed[:size])
            del routed[:size]
        return [*batches, [self.num_experts]] if self.num_experts in tokens else batches

    def route(self, params: Params, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's probabilities of the experts, and its routing weights.

        An expert that is not chosen has a routing weight of 0.
        """
        scores = linear(x.float(), params["router"].float())
        probs = (scores + params["router_bias"] if "router_bias" in params else scores).softmax(-1)
        weights, chosen = probs.topk(self.top_k)
        if not self.raw_routing_weights:
            weights = weights / weights.sum(-1, keepdim=True)
        weights = torch.zeros_like(probs).scatter(-1, chosen, weights)
        if not self.shared_expert:
            return probs, weights
        gate = linear(x.float(), params["shared_router"].float()).sigmoid()
        return torch.cat([probs, torch.ones_like(gate)], -1), torch.cat([weights, gate], -1)

    def sum_experts(self, params: Params, x: Tensor, routing_weights: Tensor) -> Tensor:
        inputs, weights = x.flatten(0, -2), routing_weights.flatten(0, -2)
        total = torch.zeros_like(inputs, dtype=torch.float32)
        counts = {i: n for i, n in enumerate(weights.count_nonzero(0).cpu().tolist()) if n}
        for batch in self.expert_batches(counts, together=x.device.type == "cuda"):
            experts = self.expert_params(batch, params)
            shares = batched([weights[:, index] for index in batch])
            # An expert with fewer tokens is padded with others, whose routing weights are 0.
            tokens = (shares == 0).argsort(stable=True)[..., : counts[batch[0]]]
            outputs = experts.project("down", self.expert.inner(experts, inputs[tokens], {}))
            add_to_rows(total, tokens, outputs * shares.gather(-1, tokens)[..., None])
        return total.view(x.shape)

    def inner(self, params: Params, x: Tensor, shared: Shared, cache: None = None) -> Tensor:
        return self.sum_experts(params, x, self.route(params, x)[1])

    def output(self, params: Params, inner: Tensor) -> Tensor:
        """Return `inner` as it is, since each expert has applied its own output projection."""
        return inner


def batched(tensors: Sequence[Tensor]) -> Tensor:
    """Stack a tensor of each expert in a batch. A lone expert's stays as it is."""
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))


def add_to_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """Add a batch of experts' outputs to their tokens' rows."""
    if rows.ndim == 1 or total.is_cpu:
        total.index_add_(0, rows.flatten(), values.flatten(0, -2).to(total))
    else:  # Rows repeat, and on a GPU only this adds to them in a fixed order.
        total.index_put_((rows,), values.to(total), accumulate=True)

"""Each expert is calibrated on the tokens that are routed to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks
from quantizers.model.forward import BATCH_TOKENS, Weights, batches
from quantizers.model.layers import MoE
from quantizers.model.names import unsliced
from quantizers.model.params import Params
from quantizers.qtypes.qtype import Quantized, Stored

# A token that nearly chose an expert is weighted by this share of its lowest routing weight.
NEAR_MISS = 0.5


@dataclass(frozen=True)
class ExpertTokens:
    """One expert's statistics come from these tokens: the routed ones, then any near misses."""

    indices: Tensor
    weights: Tensor  # [tokens, 1]: the share of the expert's error that reaches each one's output
    routed: int  # how many of them were routed to the expert

    def routed_batches(self) -> Iterator[slice]:
        return chunks(self.routed, 1, BATCH_TOKENS)


def routed_inputs(
    layer: MoE, params: Params, residual: Tensor, buffer: Tensor
) -> tuple[Tensor, list[ExpertTokens]]:
    """Return the experts' inputs [tokens, hidden], kept in `buffer`, and each expert's tokens."""
    routes = []
    for batch in batches(residual):
        normed = layer.normalize(params, residual[batch].to(params[layer.norm].device))
        buffer[batch].copy_(normed)
        routes.append(torch.stack(layer.route(params, normed.flatten(0, 1))).cpu())
    probs, weights = torch.cat(routes, dim=1)
    return buffer.flatten(0, 1), list(expert_tokens(probs, weights, minimum=layer.hidden))


def expert_tokens(probs: Tensor, weights: Tensor, minimum: int) -> Iterator[ExpertTokens]:
    """Yield each expert's tokens. The router's `probs` and `weights` are [tokens, experts].

    An expert with fewer than `minimum` tokens also gets those that came nearest to choosing it,
    since similar tokens of another text might choose it.
    """
    lowest_prob, lowest_weight = (each.where(weights > 0, 1.0).amin(1) for each in (probs, weights))
    for prob, weight in zip(probs.T, weights.T, strict=True):
        routed = weight.nonzero()[:, 0]
        missing = max(0, min(minimum, len(weight)) - len(routed))
        near = (prob / lowest_prob).index_fill_(0, routed, -1.0).topk(missing).indices
        token_weights = torch.cat([weight[routed], NEAR_MISS * lowest_weight[near]])
        yield ExpertTokens(torch.cat([routed, near]), token_weights[:, None], len(routed))


def smoothed_norm_and_routers(layer: MoE, weights: Weights, scales: Tensor) -> dict[str, Stored]:
    """Return the norm and the routers for experts whose inputs are divided by `scales`."""
    routers = {router: weights(router) * scales for router in layer.routers}
    return {layer.norm: weights(layer.norm) / scales, **routers}


def store_expert(
    results: dict[str, Stored], layer: MoE, index: int, matrices: Mapping[str, Stored]
) -> None:
    """Copy one expert's matrices into their stacks in `results`, so that none is held twice."""
    for role, matrix in matrices.items():
        name = layer.expert_names[index][role]
        stack = unsliced(name)
        if stack == name:  # the shared expert is not stacked
            results[name] = matrix
            continue
        if stack not in results:
            results[stack] = _empty_stack(matrix, layer.num_experts)
        for field, stacked in _fields(results[stack]).items():
            stacked.unflatten(0, (layer.num_experts, -1))[index].copy_(_fields(matrix)[field])


def _fields(matrix: Stored) -> dict[str, Tensor]:
    return matrix.tensors() if isinstance(matrix, Quantized) else {"values": matrix}


def _empty_stack(matrix: Stored, count: int) -> Stored:
    empty = {name: t.new_empty(count * len(t), *t.shape[1:]) for name, t in _fields(matrix).items()}
    return Quantized(matrix.qtype, **empty) if isinstance(matrix, Quantized) else empty["values"]

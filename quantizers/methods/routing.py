"""Each expert is calibrated on the tokens that are routed to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quantizers.kernels.matmul import chunks
from quantizers.model.forward import BATCH_TOKENS, Weights, batches
from quantizers.model.layers import MoE
from quantizers.model.layers.moe import MAX_BATCH_TOKENS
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

    def split(self) -> list[tuple[Tensor, Tensor]]:
        """Return the indices and the weights of the routed tokens, and those of the near misses."""
        parts = slice(self.routed), slice(self.routed, None)
        return [(self.indices[part], self.weights[part]) for part in parts]


@dataclass(frozen=True)
class TokenBatch:
    """These are the tokens of a batch of experts. Those with fewer are padded with weights of 0."""

    indices: Tensor  # [experts, tokens], or [tokens] for a lone expert
    weights: Tensor  # the same, with a last axis of 1

    @classmethod
    def padded(cls, experts: Sequence[tuple[Tensor, Tensor]], like: Tensor) -> "TokenBatch":
        """Join each expert's indices and weights, and move them to the device of `like`."""
        joined = (pad_sequence(list(each), batch_first=True) for each in zip(*experts, strict=True))
        return cls(*((each[0] if len(experts) == 1 else each).to(like.device) for each in joined))

    def __getitem__(self, part: slice) -> "TokenBatch":
        return TokenBatch(self.indices[..., part], self.weights[..., part, :])

    def __len__(self) -> int:
        return self.indices.shape[-1]

    def parts(self) -> Iterator[slice]:
        """Split the tokens into parts that stay near a CPU's cache. A GPU takes them at once."""
        return chunks(len(self), 1, BATCH_TOKENS if self.indices.is_cpu else MAX_BATCH_TOKENS)


def routed_inputs(
    layer: MoE, params: Params, residual: Tensor, buffer: Tensor
) -> tuple[Tensor, list[ExpertTokens]]:
    """Return the experts' inputs [tokens, hidden], kept in `buffer`, and each expert's tokens."""
    routes, device = [], params[layer.norm].device
    for batch in batches(residual, device):
        normed = layer.normalize(params, residual[batch].to(device))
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


def store_experts(
    results: dict[str, Stored], layer: MoE, batch: Sequence[int], matrices: Mapping[str, Stored]
) -> None:
    """Copy a batch of experts' matrices into their stacks in `results`, so none is held twice."""
    for role, matrix in matrices.items():
        name = layer.expert_names[batch[0]][role]
        stack = unsliced(name)
        if stack == name:  # the shared expert is not stacked
            results[name] = matrix
            continue
        matrix = matrix.flatten(0, -2) if isinstance(matrix, Tensor) else matrix
        if stack not in results:
            results[stack] = _empty_stack(matrix, len(batch), layer.num_experts)
        for field, stacked in _fields(results[stack]).items():
            values = _fields(matrix)[field].unflatten(0, (len(batch), -1))
            stacked.unflatten(0, (layer.num_experts, -1))[list(batch)] = values


def _fields(matrix: Stored) -> dict[str, Tensor]:
    return matrix.tensors() if isinstance(matrix, Quantized) else {"values": matrix}


def _empty_stack(matrix: Stored, experts: int, total: int) -> Stored:
    """Allocate for `total` experts, given a matrix with the rows of so many."""
    fields = _fields(matrix).items()
    empty = {name: t.new_empty(len(t) // experts * total, *t.shape[1:]) for name, t in fields}
    return Quantized(matrix.qtype, **empty) if isinstance(matrix, Quantized) else empty["values"]

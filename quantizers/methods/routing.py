"""The calibration text as each expert sees it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks
from quantizers.model.description import BlockSpec, unsliced
from quantizers.model.forward import BATCH_TOKENS, EXPERTS, Weights, batches
from quantizers.model.layers import Block, rms_norm, route
from quantizers.qtypes.qtype import Quantized, Stored

# Tokens that only came near an expert count for this much of those that just reached it.
NEAR_MISS = 0.5


@dataclass(frozen=True)
class Visitors:
    """The tokens that an expert's statistics come from. Those routed to it come first."""

    tokens: Tensor
    weights: Tensor  # [tokens, 1]: how much of the expert's error reaches each one's output
    routed: int

    def runs(self) -> Iterator[slice]:
        """Of the routed ones."""
        return chunks(self.routed, 1, BATCH_TOKENS)


def routed_inputs(
    spec: BlockSpec, block: Block, stream: Tensor, room: Tensor
) -> tuple[Tensor, list[Visitors]]:
    """The experts' inputs [tokens, hidden], which are kept in `room`, and each one's visitors."""
    gain, routes = block[EXPERTS.norm], []
    for batch in batches(stream):
        normed = rms_norm(stream[batch].to(gain.device), gain, spec.epsilon)
        room[batch].copy_(normed)
        routes.append(torch.stack(route(spec, block, normed.flatten(0, 1))).cpu())
    chances, shares = torch.cat(routes, dim=1)
    return room.flatten(0, 1), list(visitors(chances, shares, least=spec.hidden))


def visitors(chances: Tensor, shares: Tensor, least: int) -> Iterator[Visitors]:
    """An expert with fewer than `least` tokens also gets those that came nearest to choosing it,
    which on another text might. `chances` and `shares` are [tokens, experts]."""
    last_chosen, least_share = (each.where(shares > 0, 1.0).amin(1) for each in (chances, shares))
    for chance, share in zip(chances.T, shares.T, strict=True):
        routed = share.nonzero()[:, 0]
        lacking = max(0, min(least, len(share)) - len(routed))
        near = (chance / last_chosen).index_fill_(0, routed, -1.0).topk(lacking).indices
        weights = torch.cat([share[routed], NEAR_MISS * least_share[near]])
        yield Visitors(torch.cat([routed, near]), weights[:, None], len(routed))


def shared_results(spec: BlockSpec, weights: Weights, scales: Tensor) -> dict[str, Stored]:
    """The norm and the routers, once the experts' inputs are divided by `scales`."""
    routers = {router: weights(router) * scales for router in spec.routers}
    return {EXPERTS.norm: weights(EXPERTS.norm) / scales, **routers}


def put_expert(
    results: dict[str, Stored], spec: BlockSpec, index: int, matrices: Mapping[str, Stored]
) -> None:
    """Copy one of the `feed_forwards` into its stacks, so that no expert is held twice."""
    for part, matrix in matrices.items():
        whole = unsliced(name := spec.feed_forwards[index][part])
        if whole == name:
            results[name] = matrix
            continue
        count = len(spec.slices_of(whole))
        if whole not in results:
            results[whole] = _room_for(matrix, count)
        for field, stack in _fields(results[whole]).items():
            stack.unflatten(0, (count, -1))[index].copy_(_fields(matrix)[field])


def _fields(matrix: Stored) -> dict[str, Tensor]:
    return matrix.tensors() if isinstance(matrix, Quantized) else {"values": matrix}


def _room_for(matrix: Stored, count: int) -> Stored:
    room = {name: t.new_empty(count * len(t), *t.shape[1:]) for name, t in _fields(matrix).items()}
    return Quantized(matrix.qtype, **room) if isinstance(matrix, Quantized) else room["values"]

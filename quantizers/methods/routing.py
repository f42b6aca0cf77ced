"""The calibration text as each expert sees it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.grids.grid import Stored, join_rows
from quantizers.kernels.products import slabs
from quantizers.model.description import BlockSpec, whole_of
from quantizers.model.forward import BATCH_TOKENS, EXPERTS, Weights, batches
from quantizers.model.layers import Block, rms_norm, route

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
        return slabs(self.routed, 1, BATCH_TOKENS)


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


def stacked(
    spec: BlockSpec, experts: list[dict[str, Stored]], weights: Weights, scales: Tensor
) -> dict[str, Stored]:
    """The whole sublayer, from its `feed_forwards` as rounded and the scales of their inputs."""
    stacks: dict[str, list[Stored]] = defaultdict(list)
    for names in spec.feed_forwards:
        for part, matrix in experts.pop(0).items():
            stacks[whole_of(names[part])].append(matrix)
    results = {part: join_rows(stacks.pop(part)) for part in list(stacks)}
    results[EXPERTS.norm] = weights(EXPERTS.norm) / scales
    return results | {router: weights(router) * scales for router in spec.routers}

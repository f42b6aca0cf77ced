"""Changes to the weights that leave the float model's function as it was."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import ATTENTION, Sublayer, Weights
from quantizers.model.layers import Block


class Transform(Protocol):
    """Applied before a method sees the weights. Its `repr` is part of the cache's keys, so it is
    a frozen dataclass of plain values."""

    def __call__(self, decoder: Decoder, weights: Weights) -> Weights: ...


@dataclass(frozen=True)
class Site:
    """Channels that `maker` produces and that `users` take as their inputs."""

    maker: str
    users: tuple[str, ...]


def sites(sublayer: Sublayer) -> list[Site]:
    """Attention's output is a mix of values, so a scale passes through it too."""
    maker = "v" if sublayer is ATTENTION else sublayer.maker
    reading = Site(sublayer.norm, sublayer.readers)
    return [reading, Site(maker, (sublayer.writer,))] if maker else [reading]


def fold(spec: BlockSpec, block: Block, site: Site, scales: Tensor) -> Block:
    """Move `scales`, one for each of the maker's channels, from the maker to the users."""
    maker = block[site.maker]
    folded = {site.maker: maker / (scales if maker.ndim == 1 else scales[:, None])}
    if (bias := f"{site.maker}_bias") in block:
        folded[bias] = block[bias] / scales
    columns = for_users(spec, site, scales)
    return block | folded | {user: block[user] * columns for user in site.users}


def for_users(spec: BlockSpec, site: Site, scales: Tensor) -> Tensor:
    """Query heads that share a value head must share its scales."""
    if site.maker != "v":
        return scales
    sharing = spec.heads // spec.kv_heads
    return scales.view(spec.kv_heads, -1).repeat_interleave(sharing, dim=0).flatten()

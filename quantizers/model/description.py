"""The pre-norm decoder that every family maps onto: a BlockSpec for each block.

Tensors are named `embedding`, `final_norm`, `head` and `<block>.<part>`. Matrices are
[outputs, inputs].
"""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Every kind of scaling comes down to one divisor for each frequency."""

    base: float
    size: int  # how many leading channels of a head rotate
    interleaved: bool = False  # pairs are (2j, 2j+1), not (j, j + size/2)
    divisors: tuple[float, ...] | None = None
    long_divisors: tuple[float, ...] | None = None  # for sequences past `short_context`
    short_context: int = 0
    amplitude: float = 1.0

    @property
    def linear_factor(self) -> float | None:
        """The divisor, where all frequencies have the same."""
        even = self.divisors and not self.long_divisors and len(set(self.divisors)) == 1
        return self.divisors[0] if self.divisors and even else None

    def frequencies(self, length: int) -> Tensor:
        plain = self.base ** -(torch.arange(0, self.size, 2, dtype=torch.float64) / self.size)
        long = self.long_divisors and length > self.short_context
        divisors = self.long_divisors if long else self.divisors
        return (plain / torch.tensor(divisors or 1.0)).float()

    def rotation(self, length: int) -> Rotation:
        """Cosines and sines, each [length, size/2]."""
        angles = torch.outer(torch.arange(length).float(), self.frequencies(length))
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


@dataclass(frozen=True)
class BlockSpec:
    """A field with a default is a feature: a format that does not list it refuses the model."""

    hidden: int
    epsilon: float  # of its norms
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    ffn: int
    window: int | None = None  # a token sees this many positions, its own included
    qkv_bias: bool = False
    activation: str = "silu"

    def shapes(self) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        biases = {"q_bias": (queries,), "k_bias": (keys,), "v_bias": (keys,)}
        return {
            "attn_norm": (self.hidden,),
            "q": (queries, self.hidden),
            "k": (keys, self.hidden),
            "v": (keys, self.hidden),
            **(biases if self.qkv_bias else {}),
            "o": (self.hidden, queries),
            "ffn_norm": (self.hidden,),
            "gate": (self.ffn, self.hidden),
            "up": (self.ffn, self.hidden),
            "down": (self.hidden, self.ffn),
        }


@dataclass(frozen=True)
class Decoder:
    vocab: int
    context: int
    blocks: tuple[BlockSpec, ...]
    tied: bool = False

    @property
    def hidden(self) -> int:
        return self.blocks[0].hidden

    @property
    def epsilon(self) -> float:
        """Of the final norm."""
        return self.blocks[-1].epsilon

    @cached_property
    def uniform(self) -> BlockSpec:
        """For a header that describes all blocks at once. Its format has refused any others."""
        (spec,) = set(self.blocks)
        return spec

    @property
    def head(self) -> str:
        """The name of the tensor that makes the logits."""
        return "embedding" if self.tied else "head"

    @property
    def parameters(self) -> int:
        return sum(prod(shape) for shape in self.shapes().values())

    def shapes(self) -> Shapes:
        table = (self.vocab, self.hidden)
        return {
            "embedding": table,
            **{
                f"{index}.{part}": shape
                for index, spec in enumerate(self.blocks)
                for part, shape in spec.shapes().items()
            },
            "final_norm": (self.hidden,),
            self.head: table,
        }

    def matrices(self) -> Shapes:
        return {name: shape for name, shape in self.shapes().items() if len(shape) == 2}


def in_block(name: str) -> bool:
    return "." in name


def with_blocks(decoder: Decoder, **changes: Any) -> Decoder:
    return replace(decoder, blocks=tuple(replace(spec, **changes) for spec in decoder.blocks))


def features(decoder: Decoder) -> set[str]:
    """Such as `window`, `activation relu`, `rope.divisors` and `window by block`."""
    return {name for spec in set(decoder.blocks) for name in _features(spec, decoder.blocks[0])}


def _features(part: Any, first: Any) -> Iterator[str]:
    for each in fields(part):
        value, usual = getattr(part, each.name), each.default
        if value != getattr(first, each.name, usual):
            yield f"{each.name} by block"
        if is_dataclass(value):
            yield from (f"{each.name}.{name}" for name in _features(value, value))
        if usual is not MISSING and value != usual:
            yield f"{each.name} {value}" if isinstance(value, str) else each.name

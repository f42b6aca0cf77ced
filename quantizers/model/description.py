"""The pre-norm decoder that every family maps onto: a BlockSpec for each block.

Tensors are named `embedding`, `final_norm`, `head` and `<block>.<part>`. Matrices are
[outputs, inputs]. In a block of experts, `gate`, `up` and `down` are all the experts' matrices
stacked by rows, as files hold them. Work is done on their *pieces*, such as `3.gate#17`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import repeat
from math import prod
from typing import Any

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]
Shapes = dict[str, tuple[int, ...]]

MLP_ROLES = ("gate", "up", "down")
# These have two axes, but are small and decide much, so they stay as exact as the vectors.
UNROUNDED_PARTS = ("router", "shared_router", "conv", "alpha", "beta")


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Every kind of scaling comes down to one divisor for each frequency."""

    base: float
    size: int  # how many leading channels of a head rotate; 0 in a block without positions
    interleaved: bool = False  # pairs are (2j, 2j+1), not (j, j + size/2)
    divisors: tuple[float, ...] | None = None
    long_divisors: tuple[float, ...] | None = None  # for sequences past `short_context`
    short_context: int = 0
    amplitude: float = 1.0
    yarn: tuple[float, int] | None = None  # the factor and original context behind the divisors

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
class Experts:
    count: int
    used: int  # for each token
    raw_shares: bool = False  # the chosen ones' chances are not divided by their sum
    shared: bool = False  # one more takes every token, with a share by a sigmoid gate of its own


@dataclass(frozen=True)
class Recurrence:
    """A gated delta rule in place of attention. Value head j reads key head j mod `key_heads`."""

    key_heads: int
    value_heads: int
    head_size: int
    reach: int  # of its convolution

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of its queries, keys and values."""
        keys = self.key_heads * self.head_size
        return keys, keys, self.value_heads * self.head_size


@dataclass(frozen=True)
class BlockSpec:
    """A field with a default is a feature: a format that does not list it refuses the model."""

    hidden: int
    epsilon: float  # of its norms
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    ffn: int  # of one expert, where it has several
    window: int | None = None  # a token sees this many positions, its own included
    qkv_bias: bool = False
    activation: str = "silu"
    o_bias: bool = False
    ffn_bias: bool = False
    qk_norm: bool = False  # each query and key head is normalised before it is rotated
    post_norms: bool = False  # so is each sublayer's output, before it joins the stream
    attention_scale: float | None = None  # of the scores, if not 1/√head_size
    score_cap: float | None = None  # scores become cap · tanh(score / cap)
    output_gate: bool = False  # each head's rows of q are followed by those of a sigmoid gate
    residual_scale: float = 1.0  # of what a sublayer adds to the stream
    experts: Experts | None = None
    recurrence: Recurrence | None = None

    @property
    def scale(self) -> float:
        return self.attention_scale or float(self.head_size**-0.5)

    def shapes(self) -> Shapes:
        stream, count = (self.hidden,), self.experts.count if self.experts else 1
        biases = {"gate_bias": (self.ffn,), "up_bias": (self.ffn,), "down_bias": stream}
        shared: Shapes = {"shared_router": (1, self.hidden), "shared_down": (self.hidden, self.ffn)}
        shared |= dict.fromkeys(("shared_gate", "shared_up"), (self.ffn, self.hidden))
        return {
            "attn_norm": stream,
            **(self._recurrent(self.recurrence) if self.recurrence else self._attending()),
            **({"attn_post_norm": stream} if self.post_norms else {}),
            "ffn_norm": stream,
            **({"router": (count, self.hidden)} if self.experts else {}),
            "gate": (count * self.ffn, self.hidden),
            "up": (count * self.ffn, self.hidden),
            "down": (count * self.hidden, self.ffn),
            **(shared if self.experts and self.experts.shared else {}),
            **(biases if self.ffn_bias else {}),
            **({"ffn_post_norm": stream} if self.post_norms else {}),
        }

    def _attending(self) -> Shapes:
        mixed, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        queries, head = mixed * (1 + self.output_gate), (self.head_size,)
        biases = {"q_bias": (queries,), "k_bias": (keys,), "v_bias": (keys,)}
        return {
            "q": (queries, self.hidden),
            "k": (keys, self.hidden),
            "v": (keys, self.hidden),
            **(biases if self.qkv_bias else {}),
            **({"q_norm": head, "k_norm": head} if self.qk_norm else {}),
            "o": (self.hidden, mixed),
            **({"o_bias": (self.hidden,)} if self.o_bias else {}),
        }

    def _recurrent(self, rule: Recurrence) -> Shapes:
        channels, values, heads = sum(rule.widths), rule.widths[2], rule.value_heads
        return {
            "qkv": (channels, self.hidden),
            "z": (values, self.hidden),
            "alpha": (heads, self.hidden),
            "beta": (heads, self.hidden),
            "alpha_bias": (heads,),
            "decay": (heads,),
            "conv": (channels, rule.reach),
            "state_norm": (rule.head_size,),
            "out": (self.hidden, values),
        }

    def slices_of(self, part: str) -> list[str]:
        if self.experts and part in MLP_ROLES:
            return [piece(part, expert) for expert in range(self.experts.count)]
        return [part]

    @cached_property
    def feed_forwards(self) -> list[dict[str, str]]:
        """The pieces that are gate, up and down: of the dense layer, or of each expert."""
        routed = zip(*map(self.slices_of, MLP_ROLES), strict=True)
        shared = [tuple(f"shared_{part}" for part in MLP_ROLES)]
        every = [*routed, *shared * bool(self.experts and self.experts.shared)]
        return [dict(zip(MLP_ROLES, names, strict=True)) for names in every]

    @property
    def routers(self) -> list[str]:
        return [part for part in ("router", "shared_router") if part in self.shapes()]

    @property
    def active_neurons(self) -> int:
        """For each token."""
        return self.ffn * (self.experts.used + self.experts.shared if self.experts else 1)

    def pieces(self) -> Shapes:
        found: Shapes = {}
        for part, (rows, *rest) in self.shapes().items():
            names = self.slices_of(part)
            found |= dict.fromkeys(names, (rows // len(names), *rest))
        return found


@dataclass(frozen=True)
class Decoder:
    vocab: int
    context: int
    blocks: tuple[BlockSpec, ...]
    tied: bool = False
    # These are features too.
    embedding_scale: float = 1.0  # of the rows that are looked up
    logit_divisor: float = 1.0
    logit_cap: float | None = None

    @property
    def hidden(self) -> int:
        return self.blocks[0].hidden

    @property
    def epsilon(self) -> float:
        """Of the final norm."""
        return self.blocks[-1].epsilon

    @cached_property
    def typical(self) -> BlockSpec:
        """For a header that describes all blocks at once: one that attends, rotates and sees far,
        if there is one. Its format has refused any difference that it does not write."""
        return min(self.blocks, key=lambda s: (bool(s.recurrence), not s.rope.size, bool(s.window)))

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(spec.rope for spec in self.blocks if spec.rope.size))

    @property
    def window(self) -> int | None:
        """Of the blocks that have one."""
        return min(filter(None, (spec.window for spec in self.blocks)), default=None)

    @property
    def head(self) -> str:
        """The name of the tensor that makes the logits."""
        return "embedding" if self.tied else "head"

    @property
    def parameters(self) -> int:
        return sum(prod(shape) for shape in self.shapes().values())

    def shapes(self) -> Shapes:
        return self._named(BlockSpec.shapes)

    def pieces(self) -> Shapes:
        return self._named(BlockSpec.pieces)

    def _named(self, parts: Callable[[BlockSpec], Shapes]) -> Shapes:
        table = (self.vocab, self.hidden)
        return {
            "embedding": table,
            **{
                f"{index}.{part}": shape
                for index, spec in enumerate(self.blocks)
                for part, shape in parts(spec).items()
            },
            "final_norm": (self.hidden,),
            self.head: table,
        }

    def matrices(self) -> Shapes:
        """The tensors that may be rounded."""
        return {name: shape for name, shape in self.shapes().items() if is_matrix(name, shape)}

    def spec_of(self, name: str) -> BlockSpec:
        return self.blocks[int(name.partition(".")[0])]

    def slices_of(self, name: str) -> list[str]:
        if not in_block(name):
            return [name]
        index, _, part = name.partition(".")
        return [f"{index}.{each}" for each in self.spec_of(name).slices_of(part)]

    def experts_in(self, name: str) -> Experts | None:
        """Whose matrices this tensor stacks."""
        stacks = in_block(name) and role_of(name) in MLP_ROLES
        return self.spec_of(name).experts if stacks else None


def in_block(name: str) -> bool:
    return "." in name


def piece(name: str, expert: int) -> str:
    return f"{name}#{expert}"


def unsliced(name: str) -> str:
    """The tensor of which it is a piece."""
    return name.partition("#")[0]


def role_of(name: str) -> str:
    return unsliced(name).rpartition(".")[2]


def is_matrix(name: str, shape: Sequence[int]) -> bool:
    return len(shape) == 2 and role_of(name) not in UNROUNDED_PARTS


def with_blocks(
    decoder: Decoder, where: Iterable[object] = repeat(True), **changes: Any
) -> Decoder:
    """`where` says for each block whether it changes."""
    chosen = zip(decoder.blocks, where, strict=False)
    return replace(decoder, blocks=tuple(replace(s, **changes) if yes else s for s, yes in chosen))


def features(decoder: Decoder) -> set[str]:
    """Such as `window`, `activation relu`, `rope.divisors` and `window by block`."""
    found = {name for spec in set(decoder.blocks) for name in _features(spec, decoder.blocks[0])}
    return found | set(_features(decoder, decoder)) - {"tied"}


def _features(part: Any, first: Any) -> Iterator[str]:
    for each in fields(part):
        value, usual = getattr(part, each.name), each.default
        if value != getattr(first, each.name, usual):
            yield f"{each.name} by block"
        if is_dataclass(value):
            yield from (f"{each.name}.{name}" for name in _features(value, value))
        if usual is not MISSING and value != usual:
            yield f"{each.name} {value}" if isinstance(value, str) else each.name

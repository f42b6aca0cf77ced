"""Every family maps onto this pre-norm decoder: an embedding, blocks of layers, and a head."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import repeat
from math import prod
from typing import Any, TypeVar

import torch

from quantizers.model.layers import MLP_ROLES, Attention, Layer, MoE
from quantizers.model.names import Shapes, in_block, role_of
from quantizers.model.rope import NO_ROPE, Rope

Block = tuple[Layer, ...]
Kind = TypeVar("Kind", bound=Layer)


@dataclass(frozen=True)
class Decoder:
    vocab: int
    context: int
    blocks: tuple[Block, ...]
    tied: bool = False
    # These are features, like the fields of a layer that have a default.
    embedding_scale: float = 1.0  # multiplies the rows that are looked up
    logit_divisor: float = 1.0
    logit_cap: float | None = None

    @property
    def all_layers(self) -> list[Layer]:
        return [layer for block in self.blocks for layer in block]

    def layers(self, kind: type[Kind]) -> list[Kind]:
        """List its layers of one kind, in order. An MoE counts as an MLP too."""
        return [layer for layer in self.all_layers if isinstance(layer, kind)]

    def common(self, kind: type[Kind], field: str) -> Any:
        """Return the value that all layers of a kind share, for a header that states it once.

        A format that calls this must have refused, at planning, a model whose layers differ.
        """
        (value,) = {getattr(layer, field) for layer in self.layers(kind)}
        return value

    @property
    def hidden(self) -> int:
        return self.blocks[0][0].hidden

    @property
    def epsilon(self) -> float:
        """The final norm has the epsilon of the last layer."""
        return self.blocks[-1][-1].epsilon

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(each.rope for each in self.layers(Attention) if each.rope.size))

    @property
    def global_attention(self) -> Attention:
        """Return the first full attention that has RoPE, or else the first with a window."""
        return min(self.layers(Attention), key=lambda a: (not a.rope.size, bool(a.window)))

    @property
    def global_rope(self) -> Rope:
        return self.global_attention.rope if self.layers(Attention) else NO_ROPE

    @property
    def window(self) -> int | None:
        """Return the shortest sliding window, if any layer has one."""
        return min(filter(None, (layer.window for layer in self.layers(Attention))), default=None)

    @property
    def head(self) -> str:
        """Name the tensor that makes the logits."""
        return "embedding" if self.tied else "head"

    @property
    def parameters(self) -> int:
        return sum(prod(shape) for shape in self.shapes().values())

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        """Return the size of all the layers' decoding caches for one sequence."""
        return sum(layer.cache_bytes(length, dtype) for layer in self.all_layers)

    def shapes(self) -> Shapes:
        return self._named(Layer.shapes)

    def sliced_shapes(self) -> Shapes:
        return self._named(Layer.sliced_shapes)

    def matrices(self) -> Shapes:
        """Return the shapes of the tensors that may be quantized."""
        return {name: s for name, s in self._named(Layer.matrices).items() if name != "final_norm"}

    def tables(self) -> list[str]:
        """List the blocks' matrices whose rows are looked up."""
        blocks = enumerate(self.blocks)
        return [f"{i}.{role}" for i, block in blocks for layer in block for role in layer.tables]

    def projections(self) -> Shapes:
        """Return the shapes of the blocks' other matrices."""
        tables = set(self.tables())
        return {n: s for n, s in self.matrices().items() if in_block(n) and n not in tables}

    def _named(self, shapes_of: Callable[[Layer], Shapes]) -> Shapes:
        named: Shapes = {"embedding": (self.vocab, self.hidden)}
        for index, block in enumerate(self.blocks):
            for layer in block:
                named |= {f"{index}.{role}": shape for role, shape in shapes_of(layer).items()}
        return named | {"final_norm": (self.hidden,), self.head: named["embedding"]}

    def layer_of(self, name: str) -> Layer | None:
        """Return the layer that has this tensor, or None if it lies outside the blocks."""
        block = self.blocks[int(name.partition(".")[0])] if in_block(name) else ()
        return next((layer for layer in block if role_of(name) in layer.shapes()), None)

    def slices_of(self, name: str) -> list[str]:
        if not (layer := self.layer_of(name)):
            return [name]
        index, _, role = name.partition(".")
        return [f"{index}.{each}" for each in layer.slices_of(role)]

    def experts_in(self, name: str) -> MoE | None:
        """Return the layer whose experts this tensor stacks, if it is such a stack."""
        role = role_of(name)
        layer = self.layer_of(name) if role.removesuffix("_bias") in MLP_ROLES else None
        return layer if isinstance(layer, MoE) and role in layer.stacked_roles else None


def block_shapes(block: Block) -> Shapes:
    return {role: shape for layer in block for role, shape in layer.shapes().items()}


def map_layers(
    decoder: Decoder,
    kind: type[Kind],
    change: Callable[[Kind], Layer],
    where: Iterable[object] = repeat(True),
) -> Decoder:
    """Replace each layer of a kind by `change` of it, in the blocks for which `where` is true."""
    blocks = tuple(
        tuple(change(layer) if chosen and isinstance(layer, kind) else layer for layer in block)
        for block, chosen in zip(decoder.blocks, where, strict=False)
    )
    return replace(decoder, blocks=blocks)


def with_layers(
    decoder: Decoder, kind: type[Any], where: Iterable[object] = repeat(True), **changes: Any
) -> Decoder:
    """Change fields of each layer of a kind, in the blocks for which `where` is true."""
    return map_layers(decoder, kind, lambda layer: replace(layer, **changes), where)

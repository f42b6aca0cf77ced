"""Gemma 4's encoders take an image of any size, and look a patch's column and row up in tables."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from quantizers.model.forward import Weights, block_weights
from quantizers.model.names import Shapes
from quantizers.model.params import rms_norm
from quantizers.model.rope import Rope
from quantizers.model.vision import COLOURS, VisionEncoder, squares, with_biases

ROPE_BASE = 100.0
LIMITS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class Gemma4Encoder(VisionEncoder):
    """Its blocks are like the decoder's. A patch's values are in the order row, column, colour."""

    positions: int  # along each axis
    clipped: bool  # each of a block's matrices has LIMITS
    standardized: bool  # the pooled patches are shifted and scaled

    @property
    def input_size(self) -> tuple[int, int]:
        return 8 * self.merge * self.patch_size, 9 * self.merge * self.patch_size

    def shapes(self) -> Shapes:
        width, inner = self.hidden, self.intermediate
        block: Shapes = dict.fromkeys("qkvo", (width, width))
        block |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        block |= {f"{role}_{limit}": (1,) for role in block for limit in LIMITS if self.clipped}
        block |= dict.fromkeys(("q_norm", "k_norm"), (width // self.heads,))
        block |= {f"{a}_{b}": (width,) for a in ("attn", "ffn") for b in ("norm", "post_norm")}
        shapes: Shapes = {"patch": (width, COLOURS * self.patch_size**2)}
        shapes["position_embedding"] = (2, self.positions * width)
        shapes |= {f"{i}.{role}": each for i in range(self.blocks) for role, each in block.items()}
        shapes |= dict.fromkeys(("std_shift", "std_scale") if self.standardized else (), (width,))
        return shapes | self._projector_shapes()

    @torch.no_grad()
    def embeddings(self, weights: Weights, image: Tensor) -> Tensor:
        grid = len(image) // self.patch_size, image.shape[1] // self.patch_size
        x = squares(image / 127.5 - 1, self.patch_size).flatten(1) @ weights("patch").T
        x = x + _positions(weights("position_embedding").view(2, -1, self.hidden), grid)
        for index in range(self.blocks):
            own = block_weights(weights, index)
            attended = self._attention(own, self._norm(own, "attn_norm", x), grid)
            x = x + self._norm(own, "attn_post_norm", attended)
            gate, up = (
                self._linear(own, r, self._norm(own, "ffn_norm", x)) for r in ("gate", "up")
            )
            output = self._linear(own, "down", functional.gelu(gate, approximate="tanh") * up)
            x = x + self._norm(own, "ffn_post_norm", output)
        pooled = squares(x.unflatten(0, grid), self.merge).mean(1) * self.hidden**0.5
        if self.standardized:
            pooled = (pooled - weights("std_shift")) * weights("std_scale")
        return self._projector(weights, pooled)

    def _norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, weights(name), self.epsilon)

    def _linear(self, weights: Weights, role: str, x: Tensor) -> Tensor:
        if not self.clipped:
            return x @ weights(role).T
        limits = [weights(f"{role}_{limit}") for limit in LIMITS]
        return (x.clamp(*limits[:2]) @ weights(role).T).clamp(*limits[2:])

    def _attention(self, weights: Weights, x: Tensor, grid: tuple[int, int]) -> Tensor:
        heads = (self._linear(weights, role, x).view(1, len(x), self.heads, -1) for role in "qkv")
        q, k, v = (each.transpose(1, 2) for each in heads)
        q = self._rotate(self._norm(weights, "q_norm", q), grid)
        k = self._rotate(self._norm(weights, "k_norm", k), grid)
        v = rms_norm(v, torch.ones(()), self.epsilon)
        attended = functional.scaled_dot_product_attention(q, k, v, scale=1.0)[0]
        return self._linear(weights, "o", attended.transpose(0, 1).flatten(1))

    def _rotate(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        """Rotate the first half of a head by the patch's column, and the second by its row."""
        rope = Rope(ROPE_BASE, x.shape[-1] // 2)
        angles = _places(grid)[..., None] * rope.frequencies(0)
        return rope.rotate(x.unflatten(-1, (2, -1)), angles.cos(), angles.sin()).flatten(-2)

    def _projector_shapes(self) -> Shapes:
        return {"input_projection": (self.output, self.hidden)}

    def _projector(self, weights: Weights, merged: Tensor) -> Tensor:
        return rms_norm(merged, torch.ones(()), self.epsilon) @ weights("input_projection").T


@dataclass(frozen=True)
class Gemma4UnifiedEncoder(Gemma4Encoder):
    """The 12B has no blocks. One matrix between LayerNorms reads all of a token's pixels."""

    def shapes(self) -> Shapes:
        values = COLOURS * (self.merge * self.patch_size) ** 2
        shapes: Shapes = {"patch_norm": (values,), "patch": (self.hidden, values)}
        shapes |= dict.fromkeys(("patch_post_norm", "position_norm"), (self.hidden,))
        positions: Shapes = {"position_embedding": (self.positions, 2 * self.hidden)}
        return with_biases(shapes) | positions | self._projector_shapes()

    @torch.no_grad()
    def embeddings(self, weights: Weights, image: Tensor) -> Tensor:
        side = self.merge * self.patch_size
        x = self._norm(weights, "patch_norm", squares(image / 255, side).flatten(1))
        x = self._norm(weights, "patch_post_norm", x @ weights("patch").T + weights("patch_bias"))
        tables = weights("position_embedding").view(-1, 2, self.hidden).transpose(0, 1)
        x = x + _positions(tables, (len(image) // side, image.shape[1] // side))
        return self._projector(weights, self._norm(weights, "position_norm", x))

    def _norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weights(name), weights(f"{name}_bias"))


def _places(grid: tuple[int, int]) -> Tensor:
    """Return each patch's column and row."""
    return torch.cartesian_prod(*map(torch.arange, grid)).flip(1)


def _positions(tables: Tensor, grid: tuple[int, int]) -> Tensor:
    return tables[torch.arange(2), _places(grid)].sum(1)

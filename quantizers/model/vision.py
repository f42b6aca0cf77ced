"""A vision encoder turns an image into embeddings, which the decoder reads in place of tokens'.

Each is a vision transformer (Dosovitskiy et al., arXiv 2010.11929) and a projector, which merges
neighbouring patches and maps them to the decoder's width. Tensors are named as the decoder's are.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from quantizers.model.forward import Weights, block_weights
from quantizers.model.names import Shapes
from quantizers.model.params import rms_norm
from quantizers.model.rope import Rope

COLOURS = 3


def with_biases(shapes: Shapes) -> Shapes:
    return shapes | {f"{name}_bias": shape[:1] for name, shape in shapes.items()}


def _project(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights(name), weights(f"{name}_bias"))


def squares(grid: Tensor, side: int) -> Tensor:
    """Cut [rows, columns, width] into squares, and return [squares, side², width] in row order."""
    cut = grid.unflatten(1, (-1, side)).unflatten(0, (-1, side))
    return cut.transpose(1, 2).flatten(0, 1).flatten(1, 2)


@dataclass(frozen=True)
class VisionEncoder(ABC):
    """By itself this is SigLIP's transformer (Zhai et al., arXiv 2303.15343)."""

    frames: ClassVar[int] = 1  # of a video, that one patch spans

    hidden: int
    intermediate: int
    blocks: int
    heads: int
    epsilon: float
    image_size: int  # the side, in pixels, for which the positions were learned
    patch_size: int
    merge: int  # a square of patches with this side becomes one embedding
    output: int  # the decoder's width
    mean: tuple[float, ...]  # of each colour, from 0 to 1
    std: tuple[float, ...]

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def merged_width(self) -> int:
        return self.hidden * self.merge**2

    @property
    def input_size(self) -> tuple[int, int]:
        """Return a height and a width at which an image needs no resizing."""
        return self.image_size, self.image_size

    def shapes(self) -> Shapes:
        """Return each tensor's shape. The patches' convolution is a matrix here."""
        width, inner = self.hidden, self.intermediate
        block: Shapes = {"attn_norm": (width,), **self._qkv_shapes(), "o": (width, width)}
        block |= {"ffn_norm": (width,), "up": (inner, width), "down": (width, inner)}
        shapes: Shapes = {"patch": (width, COLOURS * self.frames * self.patch_size**2)}
        shapes |= {
            f"{i}.{role}": shape for i in range(self.blocks) for role, shape in block.items()
        }
        positions: Shapes = {"position_embedding": (self.patches_per_side**2, width)}
        return positions | with_biases(shapes | {"final_norm": (width,)}) | self._projector_shapes()

    @torch.no_grad()
    def embeddings(self, weights: Weights, image: Tensor) -> Tensor:
        """Return a row for each token of an image, given as bytes [height, width, colours]."""
        pixels = (image / 255 - torch.tensor(self.mean)) / torch.tensor(self.std)
        grid = len(image) // self.patch_size, image.shape[1] // self.patch_size
        patches = squares(pixels, self.patch_size).mT.repeat(1, 1, self.frames).flatten(1)
        x = _project(weights, "patch", patches) + self._positions(weights, grid)
        extras = []
        for index in range(self.blocks):
            own = block_weights(weights, index)
            x = x + self._attention(own, self._norm(own, "attn_norm", x), grid)
            inner = _project(own, "up", self._norm(own, "ffn_norm", x))
            x = x + _project(own, "down", functional.gelu(inner, approximate="tanh"))
            extras += self._extra_outputs(own, index, x.unflatten(0, grid))
        merged = squares(self._norm(weights, "final_norm", x).unflatten(0, grid), self.merge)
        return torch.cat([self._projector(weights, merged), *extras], dim=1)

    def _norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        weight, bias = weights(name), weights(f"{name}_bias")
        return functional.layer_norm(x, weight.shape, weight, bias, self.epsilon)

    def _attention(self, weights: Weights, x: Tensor, grid: tuple[int, int]) -> Tensor:
        qkv = torch.cat([_project(weights, role, x) for role in self._qkv_shapes()], dim=1)
        q, k, v = qkv.view(1, len(x), 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        q, k = self._rotate(q, grid), self._rotate(k, grid)
        attended = functional.scaled_dot_product_attention(q, k, v)[0]
        return _project(weights, "o", attended.transpose(0, 1).flatten(1))

    def _qkv_shapes(self) -> Shapes:
        return dict.fromkeys("qkv", (self.hidden, self.hidden))

    def _positions(self, weights: Weights, grid: tuple[int, int]) -> Tensor:
        return weights("position_embedding")

    def _rotate(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        return x

    def _extra_outputs(self, weights: Weights, index: int, x: Tensor) -> list[Tensor]:
        return []

    @abstractmethod
    def _projector_shapes(self) -> Shapes: ...

    @abstractmethod
    def _projector(self, weights: Weights, merged: Tensor) -> Tensor:
        """Map [tokens, merge², hidden] to [tokens, output]."""


@dataclass(frozen=True)
class Idefics3Encoder(VisionEncoder):
    """Idefics3 and SmolVLM cut an image into tiles, and concatenate the patches that they merge."""

    tiles: int  # along the image's longer side

    def _projector_shapes(self) -> Shapes:
        return {"projection": (self.output, self.merged_width)}

    def _projector(self, weights: Weights, merged: Tensor) -> Tensor:
        return merged.flatten(1) @ weights("projection").T


@dataclass(frozen=True)
class Gemma3Encoder(VisionEncoder):
    """Gemma 3 averages the patches that it merges. Its projection is saved transposed."""

    def _projector_shapes(self) -> Shapes:
        return {"pooled_norm": (self.hidden,), "transposed_projection": (self.hidden, self.output)}

    def _projector(self, weights: Weights, merged: Tensor) -> Tensor:
        pooled = rms_norm(merged.mean(1), 1 + weights("pooled_norm"), self.epsilon)
        return pooled @ weights("transposed_projection")


@dataclass(frozen=True)
class Qwen3VLEncoder(VisionEncoder):
    """Qwen3-VL and Qwen3.5 take an image of any size, and give its patches a RoPE on two axes."""

    frames: ClassVar[int] = 2

    # These blocks have mergers of their own, whose outputs are added after the decoder's first
    # blocks (DeepStack, arXiv 2406.04334). They follow the embedding in each row.
    deepstack: tuple[int, ...]

    @property
    def input_size(self) -> tuple[int, int]:
        return 6 * self.merge * self.patch_size, 10 * self.merge * self.patch_size

    def _qkv_shapes(self) -> Shapes:
        return {"qkv": (3 * self.hidden, self.hidden)}

    def _positions(self, weights: Weights, grid: tuple[int, int]) -> Tensor:
        learned = weights("position_embedding").T.unflatten(1, (self.patches_per_side, -1))
        resized = functional.interpolate(learned[None], grid, mode="bilinear", align_corners=True)
        return resized[0].flatten(1).T

    def _rotate(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        """Rotate half of a head's pairs by the patch's row, and the others by its column."""
        size, places = x.shape[-1], torch.cartesian_prod(*map(torch.arange, grid))
        angles = (places[..., None] * Rope(1e4, size // 2).frequencies(0)).flatten(1)
        return Rope(1e4, size).rotate(x, angles.cos(), angles.sin())

    def _extra_outputs(self, weights: Weights, index: int, x: Tensor) -> list[Tensor]:
        if index not in self.deepstack:
            return []
        merged = squares(x, self.merge).flatten(1)
        return [self._projector(weights, self._norm(weights, "merger_norm", merged))]

    def _projector_shapes(self) -> Shapes:
        width = self.merged_width
        merger: Shapes = {"merger_up": (width, width), "merger_down": (self.output, width)}
        own = {"merger_norm": (width,), **merger}
        return with_biases(merger | {f"{i}.{r}": own[r] for i in self.deepstack for r in own})

    def _projector(self, weights: Weights, merged: Tensor) -> Tensor:
        inner = functional.gelu(_project(weights, "merger_up", merged.flatten(1)))
        return _project(weights, "merger_down", inner)

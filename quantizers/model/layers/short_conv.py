"""LFM2's gated short convolution replaces attention: C · conv(B · x), for each channel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantizers.model.layers.base import Layer
from quantizers.model.names import Shapes
from quantizers.model.params import Params
from quantizers.model.state import Shared


@dataclass
class ConvCache:
    inputs: Tensor  # [sequences, conv_kernel − 1, hidden], the latest ones


@dataclass(frozen=True, kw_only=True)
class ShortConv(Layer):
    norm = "attn_norm"
    input_projections = ("conv_in",)
    output_projection = "conv_out"
    float_matrices = ("conv",)

    conv_kernel: int

    def own_shapes(self) -> Shapes:
        shapes: Shapes = {"conv_in": (3 * self.hidden, self.hidden)}
        return shapes | {"conv": (self.hidden, self.conv_kernel), "conv_out": (self.hidden,) * 2}

    def new_cache(self, sequences: int, length: int, like: Tensor) -> ConvCache:
        return ConvCache(like.new_zeros(sequences, self.conv_kernel - 1, self.hidden))

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        return (self.conv_kernel - 1) * self.hidden * dtype.itemsize

    def inner(
        self, params: Params, x: Tensor, shared: Shared, cache: ConvCache | None = None
    ) -> Tensor:
        cache = cache or self.new_cache(len(x), x.shape[1], x)
        b, c, values = params.project("conv_in", x).chunk(3, dim=-1)
        output, cache.inputs = causal_conv(cache.inputs, b * values, params["conv"])
        return c * output.to(c)


def causal_conv(earlier: Tensor, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve each channel of x, which follows the `earlier` inputs. Return those for the next."""
    inputs, length = torch.cat([earlier, x], dim=1), x.shape[1]
    terms = [inputs[:, i : i + length] * w for i, w in enumerate(kernel.T.float())]
    return sum(terms[1:], terms[0]), inputs[:, length:]

"""Gated DeltaNet (Yang et al., arXiv 2412.06464) is a recurrent layer in place of attention.

Its queries, keys and values first pass a short causal convolution. Each head keeps a matrix S from
keys to values. For each token S decays, learns its error on that token's value, and is queried:

    S ← αS,  u = β(v − kS),  S ← S + kᵀu,  output = qS
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import silu, softplus

from quantizers.kernels.matmul import chunks
from quantizers.model.layers.base import Layer
from quantizers.model.layers.short_conv import causal_conv
from quantizers.model.names import Shapes
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import Shared

CHUNK_TOKENS = 64
L2_EPSILON = 1e-6


@dataclass
class RecurrentCache:
    conv_inputs: Tensor  # [sequences, conv_kernel − 1, channels], the latest ones
    state: Tensor  # S, [sequences, heads, head_size, head_size]


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Layer):
    """Value head j reads key head j mod `key_heads`."""

    norm = "attn_norm"
    input_projections = ("qkv", "z", "alpha", "beta")
    output_projection = "out"
    float_matrices = ("conv", "alpha", "beta")

    key_heads: int
    value_heads: int
    head_size: int
    conv_kernel: int

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.head_size
        return keys, keys, self.value_heads * self.head_size

    def own_shapes(self) -> Shapes:
        channels, values = sum(self.qkv_widths), self.qkv_widths[2]
        return {
            "qkv": (channels, self.hidden),
            "z": (values, self.hidden),
            "alpha": (self.value_heads, self.hidden),
            "beta": (self.value_heads, self.hidden),
            "alpha_bias": (self.value_heads,),
            "decay": (self.value_heads,),
            "conv": (channels, self.conv_kernel),
            "state_norm": (self.head_size,),
            "out": (self.hidden, values),
        }

    def value_order(self, role: str) -> tuple[int, Tensor] | None:
        """Return an axis, and the indices along it that put a checkpoint's tensor in our order.

        In a checkpoint, the value heads of one key head are adjacent.
        """
        if self.value_heads == self.key_heads or role in (self.norm, "state_norm"):
            return None
        axis, start = int(role == "out"), sum(self.qkv_widths[:2]) * (role in ("qkv", "conv"))
        heads = torch.arange(start, self.own_shapes()[role][axis]).view(self.value_heads, -1)
        values = heads.unflatten(0, (self.key_heads, -1)).transpose(0, 1).flatten()
        return axis, torch.cat([torch.arange(start), values])

    def flops(self, context: int) -> int:
        return super().flops(context) + 6 * self.value_heads * self.head_size**2

    def new_cache(self, sequences: int, length: int, like: Tensor) -> RecurrentCache:
        conv_inputs = like.new_zeros(sequences, self.conv_kernel - 1, sum(self.qkv_widths))
        shape = (sequences, self.value_heads, self.head_size, self.head_size)
        return RecurrentCache(conv_inputs, like.new_zeros(shape, dtype=torch.float32))

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        return torch.float32.itemsize * self.value_heads * self.head_size**2

    def inner(
        self, params: Params, x: Tensor, shared: Shared, cache: RecurrentCache | None = None
    ) -> Tensor:
        length = x.shape[1]
        cache = cache or self.new_cache(len(x), length, x)
        mixed, cache.conv_inputs = causal_conv(
            cache.conv_inputs, params.project("qkv", x), params["conv"]
        )
        q, k, v = (
            each.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for each in silu(mixed).split(self.qkv_widths, dim=-1)
        )
        q, k = (_l2_norm(t).repeat(1, self.value_heads // self.key_heads, 1, 1) for t in (q, k))
        beta = params.project("beta", x).float().sigmoid().mT
        log_alpha = (softplus(params.project("alpha", x).float()) * params["decay"]).mT

        outputs = []
        for tokens in chunks(length, 1, CHUNK_TOKENS):
            chunk = (each[:, :, tokens] for each in (q, k, v, log_alpha, beta))
            output, cache.state = _delta_rule(cache.state, *chunk)
            outputs.append(output * self.head_size**-0.5)
        normed = rms_norm(torch.cat(outputs, dim=2), params["state_norm"], self.epsilon)
        return normed.transpose(1, 2).flatten(2) * silu(params.project("z", x))


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPSILON)


def _delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs, and the state after it.

    Each u depends on the earlier ones, so they are the solution of a triangular system.
    """
    log_decay, beta = log_alpha.cumsum(-1)[..., None], beta[..., None]
    decay = log_decay.exp()  # of the incoming state, up to each token
    between = (log_decay - log_decay.mT).tril().exp().tril()  # from a column's token to a row's
    system, errors = beta * between * (k @ k.mT), beta * (v - decay * (k @ state))
    u = solve_triangular(system, errors, upper=False, unitriangular=True)
    outputs = decay * (q @ state) + (between * (q @ k.mT)) @ u
    return outputs, decay[..., -1:, :] * state + (between[..., -1:, :] * k.mT) @ u

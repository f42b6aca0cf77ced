"""The gated delta rule (Yang et al., arXiv 2412.06464), behind a short causal convolution.

Each head keeps a matrix S from keys to values. For each token it fades, learns what it still gets
wrong of that token's value, and answers the query:

    S ← αS,  u = β(v − kS),  S ← S + kᵀu,  output = qS
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import silu, softplus

from quantizers.kernels.matmul import chunks
from quantizers.model.description import BlockSpec, Recurrence
from quantizers.model.layers import Block, product, rms_norm

CHUNK = 64
LENGTH_EPSILON = 1e-6


@dataclass
class Memory:
    """All that later tokens need of the earlier ones."""

    recent: Tensor  # [batch, reach − 1, channels]: the convolution's last inputs
    state: Tensor  # [batch, heads, size, size]


def blank_memory(rule: Recurrence, batch: int, like: Tensor) -> Memory:
    state = (batch, rule.value_heads, rule.head_size, rule.head_size)
    recent = like.new_zeros(batch, rule.reach - 1, sum(rule.widths))
    return Memory(recent, like.new_zeros(state, dtype=torch.float32))


def recur(spec: BlockSpec, block: Block, x: Tensor, memory: Memory | None = None) -> Tensor:
    """Goes on from `memory`, and moves it on."""
    rule, length = spec.recurrence, x.shape[1]
    assert rule
    memory = memory or blank_memory(rule, len(x), x)
    inputs = torch.cat([memory.recent, product(block, "qkv", x)], dim=1)
    memory.recent = inputs[:, length:]
    taps = [inputs[:, at : at + length] * tap for at, tap in enumerate(block["conv"].T.float())]
    q, k, v = (
        each.unflatten(-1, (-1, rule.head_size)).transpose(1, 2)
        for each in silu(sum(taps[1:], taps[0])).split(rule.widths, dim=-1)
    )
    q, k = (_unit(each).repeat(1, rule.value_heads // rule.key_heads, 1, 1) for each in (q, k))
    beta = product(block, "beta", x).float().sigmoid().mT
    log_alpha = (softplus(product(block, "alpha", x).float()) * block["decay"]).mT

    outputs = []
    for run in chunks(length, 1, CHUNK):
        chunk = (each[:, :, run] for each in (q, k, v, log_alpha, beta))
        output, memory.state = _delta_rule(memory.state, *chunk)
        outputs.append(output * rule.head_size**-0.5)
    normed = rms_norm(torch.cat(outputs, dim=2), block["state_norm"], spec.epsilon)
    return normed.transpose(1, 2).flatten(2) * silu(product(block, "z", x))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + LENGTH_EPSILON)


def _delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """A run of tokens at once. Each u depends on the earlier ones: a triangular system."""
    faded, beta = log_alpha.cumsum(-1)[..., None], beta[..., None]
    kept = faded.exp()  # of the state, by each token
    between = (faded - faded.mT).tril().exp().tril()  # of a column's token, by a row's
    system, wrong = beta * between * (k @ k.mT), beta * (v - kept * (k @ state))
    u = solve_triangular(system, wrong, upper=False, unitriangular=True)
    outputs = kept * (q @ state) + (between * (q @ k.mT)) @ u
    return outputs, kept[..., -1:, :] * state + (between[..., -1:, :] * k.mT) @ u

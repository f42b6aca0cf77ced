"""What happens between a sublayer's norm and the stream: attention, the gate, and experts."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, scaled_dot_product_attention, silu

from quantizers.kernels.matmul import chunks, layer_product, linear
from quantizers.model.description import BlockSpec, Rope, Rotation, unsliced

Block = dict[str, Tensor]  # by the names of its pieces
T = TypeVar("T")

QUERY_RUN = 128
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": partial(silu, inplace=True),
    "relu": partial(relu, inplace=True),
    "gelu_pytorch_tanh": partial(gelu, approximate="tanh"),
}


def product(block: Block, part: str, x: Tensor) -> Tensor:
    bias, gain = block.get(f"{part}_bias"), block.get(f"{part}_gain")
    if gain is None:
        return layer_product(x, block[part], bias)
    output = layer_product(x, block[part]) * gain  # of its rows, while they are tuned
    return output if bias is None else output + bias


def output_taps(block: Block, parts: Iterable[str], tokens: int) -> Block:
    """With a bias of its own for each token, a matrix shows the gradient at its output."""
    return {
        f"{part}_bias": block[part]
        .new_zeros(tokens, len(block[part]))
        .add_(block.get(f"{part}_bias", 0))
        .requires_grad_()
        for part in parts
    }


def rms_norm(stream: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    stream = stream.float()
    mean_square = torch.linalg.vector_norm(stream, dim=-1, keepdim=True) ** 2 / stream.shape[-1]
    return (stream * torch.rsqrt(mean_square + epsilon)).to(gain.dtype) * gain


def capped(values: Tensor, cap: float | None) -> Tensor:
    return cap * (values / cap).tanh() if cap else values


def rotate(rope: Rope, x: Tensor, rotation: Rotation) -> Tensor:
    if not rope.size:
        return x
    cos, sin = (table.to(x) for table in rotation)
    turning, rest = x[..., : rope.size], x[..., rope.size :]
    if rope.interleaved:
        a, b = turning[..., 0::2], turning[..., 1::2]
        turned = [torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)]
    else:
        a, b = turning.chunk(2, dim=-1)
        turned = [a * cos - b * sin, b * cos + a * sin]
    return torch.cat([*turned, rest], dim=-1)


def attend_by(
    mix: Callable[[Tensor, Tensor, Tensor], Tensor],
    rotation: Rotation,
    spec: BlockSpec,
    block: Block,
    x: Tensor,
) -> Tensor:
    """`mix` takes the rotated queries and keys and the values: [batch, heads, tokens, size]."""
    q, k, v = (
        product(block, part, x).unflatten(-1, (heads, -1)).transpose(1, 2)
        for part, heads in (("q", spec.heads), ("k", spec.kv_heads), ("v", spec.kv_heads))
    )
    if spec.output_gate:
        q, gates = q.chunk(2, dim=-1)
    if spec.qk_norm:
        q, k = (
            rms_norm(q, block["q_norm"], spec.epsilon),
            rms_norm(k, block["k_norm"], spec.epsilon),
        )
    mixed = mix(rotate(spec.rope, q, rotation), rotate(spec.rope, k, rotation), v)
    return (mixed * gates.sigmoid() if spec.output_gate else mixed).transpose(1, 2).flatten(2)


def attend(spec: BlockSpec, block: Block, x: Tensor) -> Tensor:
    return attend_by(partial(_causally, spec), spec.rope.rotation(x.shape[1]), spec, block, x)


def _causally(spec: BlockSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    length = q.shape[2]
    reach = min(length, spec.window or length)
    visible = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - reach)
    # torch's fused attention has no cap, and on a CPU gains nothing from bfloat16.
    if not (spec.score_cap or (q.is_cpu and q.dtype == torch.bfloat16)):
        mask = visible if reach < length else None
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=spec.attention_scale, enable_gqa=True
        )
    queries, parts = (q * spec.scale).unflatten(1, (k.shape[1], -1)), []
    for run in chunks(length, 1, QUERY_RUN):
        some, seen = queries[..., run, :], slice(run.stop)
        scores = (some.flatten(2, 3) @ k[:, :, seen].mT).unflatten(2, some.shape[2:4])
        scores = capped(scores, spec.score_cap).add_(visible[run, seen].to(q.dtype).log_())
        parts.append((scores.softmax(-1).flatten(2, 3) @ v[:, :, seen]).view(some.shape))
    return torch.cat(parts, dim=3).flatten(1, 2)


def gate(spec: BlockSpec, block: Block, x: Tensor) -> Tensor:
    return product(block, "up", x).mul_(ACTIVATIONS[spec.activation](product(block, "gate", x)))


def as_dense(names: Mapping[str, str], values: Mapping[str, T]) -> dict[str, T]:
    """One of `feed_forwards` under a dense layer's names. A piece has the grid of its stack."""
    keys = {part: name if name in values else unsliced(name) for part, name in names.items()}
    return {part: values[key] for part, key in keys.items() if key in values}


def route(spec: BlockSpec, block: Block, x: Tensor) -> tuple[Tensor, Tensor]:
    """For each token and expert: the router's chance, and the share in the output or else 0."""
    assert spec.experts
    chances = linear(x.float(), block["router"].float()).softmax(-1)
    shares, chosen = chances.topk(spec.experts.used)
    if not spec.experts.raw_shares:
        shares = shares / shares.sum(-1, keepdim=True)
    shares = torch.zeros_like(chances).scatter(-1, chosen, shares)
    if not spec.experts.shared:
        return chances, shares
    always = linear(x.float(), block["shared_router"].float()).sigmoid()
    return torch.cat([chances, torch.ones_like(always)], -1), torch.cat([shares, always], -1)


def mix_by(shares: Tensor, spec: BlockSpec, block: Block, x: Tensor) -> Tensor:
    inputs, shares = x.flatten(0, -2), shares.flatten(0, -2)
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for expert in shares.any(0).nonzero()[:, 0].tolist():
        own = as_dense(spec.feed_forwards[expert], block)
        tokens = shares[:, expert].nonzero()[:, 0]
        outputs = product(own, "down", gate(spec, own, inputs[tokens]))
        total.index_add_(0, tokens, outputs * shares[tokens, expert, None])
    return total.view(x.shape)


def mix_experts(spec: BlockSpec, block: Block, x: Tensor) -> Tensor:
    return mix_by(route(spec, block, x)[1], spec, block, x)

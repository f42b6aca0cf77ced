"""The forward pass, one block at a time.

The residual stream is float32; products run in the type of the block. All work runs on the device
where `Weights` puts its tensors. What grows with the text stays on the host, and visits that device
a batch at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import relu, scaled_dot_product_attention, silu

from quantizers.kernels.products import linear, slabs
from quantizers.model.description import BlockSpec, Decoder, Rope, Rotation

Weights = Callable[[str], Tensor]
Block = dict[str, Tensor]
Tick = Callable[[], None]
# Makes an empty tensor for values that grow with the text, and so may not fit in memory.
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]

BATCH_TOKENS = 2048
QUERY_RUN = 128
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "relu": relu}


def load_block(decoder: Decoder, weights: Weights, index: int, dtype: torch.dtype) -> Block:
    return {part: weights(f"{index}.{part}").to(dtype) for part in decoder.blocks[index].shapes()}


def block_weights(weights: Weights, index: int) -> Weights:
    """By the names of its parts."""
    return lambda part: weights(f"{index}.{part}")


def batches(windows: Tensor) -> list[slice]:
    """Runs of windows small enough for their activations to stay near the cache."""
    return list(slabs(len(windows), windows.shape[1], BATCH_TOKENS))


def embed(weights: Weights, ids: Tensor) -> Tensor:
    return weights("embedding")[ids].float()


def in_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def first_stream(decoder: Decoder, weights: Weights, windows: Tensor, allocate: Allocate) -> Tensor:
    stream, table = allocate((*windows.shape, decoder.hidden), torch.float32), weights("embedding")
    for batch in batches(windows):
        stream[batch].copy_(table[windows[batch]])
    return stream


def rms_norm(stream: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    mean_square = torch.linalg.vector_norm(stream, dim=-1, keepdim=True) ** 2 / stream.shape[-1]
    return (stream * torch.rsqrt(mean_square + epsilon)).to(gain.dtype) * gain


def rotate(rope: Rope, x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (table.to(x) for table in rotation)
    turning, rest = x[..., : rope.size], x[..., rope.size :]
    if rope.interleaved:
        a, b = turning[..., 0::2], turning[..., 1::2]
        turned = [torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)]
    else:
        a, b = turning.chunk(2, dim=-1)
        turned = [a * cos - b * sin, b * cos + a * sin]
    return torch.cat([*turned, rest], dim=-1)


def project(
    spec: BlockSpec, block: Block, x: Tensor, rotation: Rotation
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotated queries, rotated keys and values, each [batch, heads, tokens, head size]."""
    q, k, v = (
        linear(x, block[part], block.get(f"{part}_bias"))
        .unflatten(-1, (-1, spec.head_size))
        .transpose(1, 2)
        for part in "qkv"
    )
    return rotate(spec.rope, q, rotation), rotate(spec.rope, k, rotation), v


def attend(spec: BlockSpec, block: Block, x: Tensor) -> Tensor:
    length = x.shape[1]
    q, k, v = project(spec, block, x, spec.rope.rotation(length))
    reach = min(length, spec.window or length)
    visible = x.new_ones(length, length, dtype=torch.bool).tril().triu(1 - reach)
    if x.is_cpu and x.dtype == torch.bfloat16:
        mixed = _attention_by_products(q, k, v, visible)
    else:
        mask = visible if reach < length else None
        mixed = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def _attention_by_products(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """On a CPU, torch's fused attention gains nothing from bfloat16."""
    queries, parts = (q * q.shape[-1] ** -0.5).unflatten(1, (k.shape[1], -1)), []
    for run in slabs(len(visible), 1, QUERY_RUN):
        some, seen = queries[..., run, :], slice(run.stop)
        scores = (some.flatten(2, 3) @ k[:, :, seen].mT).unflatten(2, some.shape[2:4])
        shares = scores.add_(visible[run, seen].to(q.dtype).log_()).softmax(-1)
        parts.append((shares.flatten(2, 3) @ v[:, :, seen]).view(some.shape))
    return torch.cat(parts, dim=3).flatten(1, 2)


def gate(spec: BlockSpec, block: Block, x: Tensor) -> Tensor:
    gates, ups = (linear(x, block[part], block.get(f"{part}_bias")) for part in ("gate", "up"))
    return ACTIVATIONS[spec.activation](gates) * ups


@dataclass(frozen=True)
class Sublayer:
    """Half a block: stream += writer · inner(readers · norm(stream))."""

    norm: str
    readers: tuple[str, ...]
    inner: Callable[[BlockSpec, Block, Tensor], Tensor]
    writer: str
    maker: str | None = None  # the reader whose rows are the writer's inputs, one for one

    @property
    def parts(self) -> tuple[str, ...]:
        return self.norm, *self.readers, self.writer

    def inputs(self, spec: BlockSpec, block: Block, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Of the readers, and of the writer."""
        normed = rms_norm(stream, block[self.norm], spec.epsilon)
        return normed, self.inner(spec, block, normed)

    def update(self, block: Block, inner: Tensor) -> Tensor:
        """What the writer adds to the stream."""
        return linear(inner, block[self.writer])

    def step(self, spec: BlockSpec, block: Block, stream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The residual step: the stream after it, and both `inputs`."""
        normed, inner = self.inputs(spec, block, stream)
        return stream + self.update(block, inner), normed, inner

    def run(self, spec: BlockSpec, block: Block, stream: Tensor) -> Tensor:
        return self.step(spec, block, stream)[0]


ATTENTION = Sublayer("attn_norm", ("q", "k", "v"), attend, "o")
FEED_FORWARD = Sublayer("ffn_norm", ("gate", "up"), gate, "down", maker="up")
SUBLAYERS = (ATTENTION, FEED_FORWARD)


def run_block(spec: BlockSpec, block: Block, stream: Tensor) -> Tensor:
    for sublayer in SUBLAYERS:
        stream = sublayer.run(spec, block, stream)
    return stream


@torch.no_grad()
def final_states(decoder: Decoder, weights: Weights, windows: Tensor, tick: Tick) -> Tensor:
    """The head's float32 inputs for `windows` of ids. Ticks for each window in each block."""
    stream = embed(weights, windows)
    for index, spec in enumerate(decoder.blocks):
        block = load_block(decoder, weights, index, torch.float32)
        for batch in batches(windows):
            stream[batch] = run_block(spec, block, stream[batch])
            for _ in windows[batch]:
                tick()
    return rms_norm(stream, weights("final_norm").float(), decoder.epsilon)


@torch.no_grad()
def logits(decoder: Decoder, weights: Weights, states: Tensor) -> Tensor:
    head = weights(decoder.head)
    scores = states.new_empty(*states.shape[:-1], decoder.vocab, dtype=torch.float32)
    for rows in slabs(*head.shape):
        scores[..., rows] = linear(states, head[rows])
    return scores

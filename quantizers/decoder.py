"""The pre-norm decoder that every family maps onto, run one block at a time.

Tensors are named `embedding`, `final_norm`, `head` and `<block>.<part>`. Matrices are
[outputs, inputs]. The residual stream is float32; products run in the type of the block.
All work runs on the device where `Weights` puts its tensors. What grows with the text stays on the
host, and visits that device a batch at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import relu, scaled_dot_product_attention, silu

from quantizers.products import linear, slabs

Weights = Callable[[str], Tensor]
Block = dict[str, Tensor]
Rotation = tuple[Tensor, Tensor]
Tick = Callable[[], None]
# Makes an empty tensor for values that grow with the text, and so may not fit in memory.
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]

BATCH_TOKENS = 2048
QUERY_RUN = 128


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
class Decoder:
    vocab: int
    hidden: int
    ffn: int
    blocks: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    rope: Rope
    tied: bool = False
    qkv_bias: bool = False
    relu: bool = False  # gates by ReLU, not SiLU
    window: int | None = None  # a token sees this many positions, its own included

    @property
    def head(self) -> str:
        """The name of the tensor that makes the logits."""
        return "embedding" if self.tied else "head"

    @property
    def parameters(self) -> int:
        return sum(prod(shape) for shape in self.shapes().values())

    def block_shapes(self) -> dict[str, tuple[int, ...]]:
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

    def shapes(self) -> dict[str, tuple[int, ...]]:
        table = (self.vocab, self.hidden)
        parts = self.block_shapes().items()
        return {
            "embedding": table,
            **{f"{index}.{part}": shape for index in range(self.blocks) for part, shape in parts},
            "final_norm": (self.hidden,),
            self.head: table,
        }

    def matrices(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in self.shapes().items() if len(shape) == 2}


def in_block(name: str) -> bool:
    return "." in name


def load_block(decoder: Decoder, weights: Weights, index: int, dtype: torch.dtype) -> Block:
    return {part: weights(f"{index}.{part}").to(dtype) for part in decoder.block_shapes()}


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


def rms_norm(decoder: Decoder, stream: Tensor, gain: Tensor) -> Tensor:
    mean_square = torch.linalg.vector_norm(stream, dim=-1, keepdim=True) ** 2 / decoder.hidden
    return (stream * torch.rsqrt(mean_square + decoder.epsilon)).to(gain.dtype) * gain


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
    decoder: Decoder, block: Block, x: Tensor, rotation: Rotation
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotated queries, rotated keys and values, each [batch, heads, tokens, head size]."""
    q, k, v = (
        linear(x, block[part], block.get(f"{part}_bias"))
        .unflatten(-1, (-1, decoder.head_size))
        .transpose(1, 2)
        for part in "qkv"
    )
    return rotate(decoder.rope, q, rotation), rotate(decoder.rope, k, rotation), v


def attend(decoder: Decoder, block: Block, x: Tensor) -> Tensor:
    length = x.shape[1]
    q, k, v = project(decoder, block, x, decoder.rope.rotation(length))
    reach = min(length, decoder.window or length)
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


def gate(decoder: Decoder, block: Block, x: Tensor) -> Tensor:
    gates, ups = (linear(x, block[part], block.get(f"{part}_bias")) for part in ("gate", "up"))
    return (relu if decoder.relu else silu)(gates) * ups


@dataclass(frozen=True)
class Sublayer:
    """Half a block: stream += writer · inner(readers · norm(stream))."""

    norm: str
    readers: tuple[str, ...]
    inner: Callable[[Decoder, Block, Tensor], Tensor]
    writer: str
    maker: str | None = None  # the reader whose rows are the writer's inputs, one for one

    @property
    def parts(self) -> tuple[str, ...]:
        return self.norm, *self.readers, self.writer


ATTENTION = Sublayer("attn_norm", ("q", "k", "v"), attend, "o")
FEED_FORWARD = Sublayer("ffn_norm", ("gate", "up"), gate, "down", maker="up")
SUBLAYERS = (ATTENTION, FEED_FORWARD)


def run_sublayer(decoder: Decoder, block: Block, sublayer: Sublayer, stream: Tensor) -> Tensor:
    x = rms_norm(decoder, stream, block[sublayer.norm])
    return stream + linear(sublayer.inner(decoder, block, x), block[sublayer.writer])


def run_block(decoder: Decoder, block: Block, stream: Tensor) -> Tensor:
    for sublayer in SUBLAYERS:
        stream = run_sublayer(decoder, block, sublayer, stream)
    return stream


@torch.no_grad()
def final_states(decoder: Decoder, weights: Weights, windows: Tensor, tick: Tick) -> Tensor:
    """The head's float32 inputs for `windows` of ids. Ticks for each window in each block."""
    stream = embed(weights, windows)
    for index in range(decoder.blocks):
        block = load_block(decoder, weights, index, torch.float32)
        for batch in batches(windows):
            stream[batch] = run_block(decoder, block, stream[batch])
            for _ in windows[batch]:
                tick()
    return rms_norm(decoder, stream, weights("final_norm").float())


@torch.no_grad()
def logits(decoder: Decoder, weights: Weights, states: Tensor) -> Tensor:
    head = weights(decoder.head)
    scores = states.new_empty(*states.shape[:-1], decoder.vocab, dtype=torch.float32)
    for rows in slabs(*head.shape):
        scores[..., rows] = linear(states, head[rows])
    return scores

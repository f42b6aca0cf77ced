"""The forward pass, one block at a time.

The residual stream is float32; products run in the type of the block. All work runs on the device
where `Weights` puts its tensors. What grows with the text lies wherever `Allocate` has room, and
visits that device a batch at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks, layer_product
from quantizers.model.description import BlockSpec, Decoder, unsliced
from quantizers.model.layers import Block, attend, capped, gate, mix_experts, product, rms_norm
from quantizers.model.recurrence import recur

Weights = Callable[[str], Tensor]
Tick = Callable[[], None]
# Makes an empty tensor for values that grow with the text, and so may not fit in memory.
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]

BATCH_TOKENS = 2048


def load_block(spec: BlockSpec, weights: Weights, dtype: torch.dtype) -> Block:
    """Experts stay as they are stored, which for a mapped file takes no memory."""
    stored = {name: weights(name) for name in spec.pieces()}
    return {name: t.to(dtype) if name == unsliced(name) else t for name, t in stored.items()}


def block_weights(weights: Weights, index: int) -> Weights:
    """By the names of its parts."""
    return lambda part: weights(f"{index}.{part}")


def batches(sequences: Tensor) -> list[slice]:
    """Runs of windows small enough for their activations to stay near the cache."""
    return list(chunks(len(sequences), sequences.shape[1], BATCH_TOKENS))


def embed(decoder: Decoder, weights: Weights, ids: Tensor) -> Tensor:
    return weights("embedding")[ids].float().mul_(decoder.embedding_scale)


def in_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def first_stream(
    decoder: Decoder, weights: Weights, sequences: Tensor, allocate: Allocate
) -> Tensor:
    stream, table = (
        allocate((*sequences.shape, decoder.hidden), torch.float32),
        weights("embedding"),
    )
    for batch in batches(sequences):
        stream[batch].copy_(embed(decoder, lambda _: table, sequences[batch]))
    return stream


@dataclass(frozen=True)
class Sublayer:
    """Half a block: stream += writer · inner(readers · norm(stream))."""

    norm: str
    readers: tuple[str, ...]
    inner: Callable[[BlockSpec, Block, Tensor], Tensor]
    writer: str
    post_norm: str
    maker: str | None = None  # the reader whose rows are the writer's inputs, one for one

    def inputs(self, spec: BlockSpec, block: Block, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Of the readers, and of the writer."""
        normed = rms_norm(stream, block[self.norm], spec.epsilon)
        return normed, self.inner(spec, block, normed)

    def output(self, block: Block, inner: Tensor) -> Tensor:
        """Experts have each their own writer, and have applied it."""
        return product(block, self.writer, inner) if self.writer in block else inner

    def update(self, spec: BlockSpec, block: Block, output: Tensor) -> Tensor:
        """What the writer's output adds to the stream."""
        if spec.post_norms:
            output = rms_norm(output, block[self.post_norm], spec.epsilon)
        return output if spec.residual_scale == 1 else output.float() * spec.residual_scale

    def step(self, spec: BlockSpec, block: Block, stream: Tensor) -> tuple[Tensor, ...]:
        """The residual step: the stream after it, both `inputs`, and the `output`."""
        normed, inner = self.inputs(spec, block, stream)
        output = self.output(block, inner)
        return stream + self.update(spec, block, output), normed, inner, output

    def run(self, spec: BlockSpec, block: Block, stream: Tensor) -> Tensor:
        return self.step(spec, block, stream)[0]


ATTENTION = Sublayer("attn_norm", ("q", "k", "v"), attend, "o", "attn_post_norm")
RECURRENCE = replace(ATTENTION, readers=("qkv", "z", "alpha", "beta"), inner=recur, writer="out")
FEED_FORWARD = Sublayer("ffn_norm", ("gate", "up"), gate, "down", "ffn_post_norm", maker="up")
EXPERTS = replace(FEED_FORWARD, inner=mix_experts)


def sublayers(spec: BlockSpec) -> tuple[Sublayer, Sublayer]:
    return RECURRENCE if spec.recurrence else ATTENTION, EXPERTS if spec.experts else FEED_FORWARD


def run_block(spec: BlockSpec, block: Block, stream: Tensor) -> Tensor:
    for sublayer in sublayers(spec):
        stream = sublayer.run(spec, block, stream)
    return stream


@torch.no_grad()
def final_states(
    decoder: Decoder,
    weights: Weights,
    sequences: Tensor,
    tick: Tick,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The head's float32 inputs for `sequences` of ids. Ticks for each window in each block."""
    stream = embed(decoder, weights, sequences)
    for index, spec in enumerate(decoder.blocks):
        block = load_block(spec, block_weights(weights, index), dtype)
        for batch in batches(sequences):
            stream[batch] = run_block(spec, block, stream[batch])
            for _ in sequences[batch]:
                tick()
    return rms_norm(stream, weights("final_norm").float(), decoder.epsilon)


@torch.no_grad()
def logits(decoder: Decoder, weights: Weights, states: Tensor) -> Tensor:
    head = weights(decoder.head)
    scores = states.new_empty(*states.shape[:-1], decoder.vocab, dtype=torch.float32)
    for rows in chunks(*head.shape):
        scores[..., rows] = layer_product(states, head[rows])
    return finished(decoder, scores)


def finished(decoder: Decoder, scores: Tensor) -> Tensor:
    """The logits, from the head's output."""
    scaled = scores if decoder.logit_divisor == 1 else scores / decoder.logit_divisor
    return capped(scaled, decoder.logit_cap)


def logit_slopes(decoder: Decoder, scores: Tensor) -> Tensor | float:
    """The derivative of `finished`, where it gave these. It overwrites them."""
    cap = decoder.logit_cap
    return (1 - scores.div_(cap).square_() if cap else 1) / decoder.logit_divisor


def before_head(head: Tensor, gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient at its inputs, from that at its outputs."""
    pull = gradient.new_zeros(len(gradient), head.shape[1])
    for rows in chunks(*head.shape):
        pull += layer_product(gradient[:, rows].to(dtype), head[rows].T)
    return pull.to(dtype)

"""Sampling text from the float model, many sequences at a time, one block in hand at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from quantizers.kernels.products import slabs
from quantizers.model.description import BlockSpec, Decoder, in_block
from quantizers.model.forward import (
    ATTENTION,
    FEED_FORWARD,
    Block,
    Tick,
    Weights,
    embed,
    logits,
    project,
    rms_norm,
)

CACHE_BYTES = 2 << 30
SAMPLE_TOKENS = 256

# The first ids of a sample, and the temperature at which it goes on.
Opener = tuple[Sequence[int], float]


def sampling_batches(decoder: Decoder, count: int, length: int, dtype: torch.dtype) -> list[slice]:
    """Runs of sequences whose keys and values fit in CACHE_BYTES."""
    return list(slabs(count, length * cache_bytes_a_token(decoder, dtype), CACHE_BYTES))


def cache_bytes_a_token(decoder: Decoder, dtype: torch.dtype) -> int:
    return sum(2 * spec.kv_heads * spec.head_size * dtype.itemsize for spec in decoder.blocks)


@torch.no_grad()
def sample(
    decoder: Decoder,
    weights: Weights,
    openers: Sequence[Opener],
    length: int,
    vocabulary: int,
    random: torch.Generator,
    dtype: torch.dtype,
    tick: Tick,
) -> Tensor:
    """Continue each opener to `length` ids, all below `vocabulary`. Ticks `length` − 1 times."""
    ids = torch.full((len(openers), length), -1)
    for row, (opener, _) in zip(ids, openers, strict=True):
        row[: len(opener)] = torch.tensor(opener[:length])
    # Only the blocks come and go.
    kept = {name: weights(name) for name in decoder.shapes() if not in_block(name)}
    gain = kept["final_norm"].to(dtype)
    heat = torch.tensor([temperature for _, temperature in openers], device=gain.device)[:, None]
    caches = [gain.new_empty(2, len(ids), s.kv_heads, length, s.head_size) for s in decoder.blocks]
    ropes = {spec.rope for spec in decoder.blocks}
    rotations = {rope: torch.stack(rope.rotation(length), 1).to(gain) for rope in ropes}
    for now in range(length - 1):
        stream = embed(kept.__getitem__, ids[:, now, None])
        for index, spec in enumerate(decoder.blocks):
            # Matrices stay as stored: converting one whole takes longer than these thin products.
            stored = {part: weights(f"{index}.{part}") for part in spec.shapes()}
            block = {part: t if t.ndim == 2 else t.to(dtype) for part, t in stored.items()}
            attend = partial(_attend_at, now, caches[index], rotations[spec.rope][now])
            for sublayer in (replace(ATTENTION, inner=attend), FEED_FORWARD):
                stream = sublayer.run(spec, block, stream)
        states = rms_norm(stream[:, 0], gain, decoder.epsilon)
        scores = logits(decoder, kept.__getitem__, states)[:, :vocabulary].div_(heat)
        given = ids[:, now + 1]
        ids[:, now + 1] = torch.where(given < 0, draw(scores.softmax(-1), random).cpu(), given)
        tick()
    return ids


def _attend_at(
    now: int, cache: Tensor, rotation: Tensor, spec: BlockSpec, block: Block, x: Tensor
) -> Tensor:
    keys, values = cache
    q, k, v = project(spec, block, x, (rotation[0], rotation[1]))
    keys[:, :, now], values[:, :, now] = k[:, :, 0], v[:, :, 0]
    # The query heads of one key head stand in for tokens, so no key is copied.
    q = q.reshape(len(x), spec.kv_heads, -1, spec.head_size)
    seen = slice(max(0, now + 1 - (spec.window or now + 1)), now + 1)
    mixed = scaled_dot_product_attention(q, keys[:, :, seen], values[:, :, seen])
    return mixed.reshape(len(x), 1, -1)


def draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """One index for each row. torch.multinomial draws a number for each entry, which is slow."""
    cumulative = probabilities.cumsum(-1)
    marks = torch.rand(len(cumulative), 1, generator=random).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, marks)[:, 0].clamp_(max=cumulative.shape[1] - 1)

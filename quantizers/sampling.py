"""Sampling text from the float model, many sequences at a time, one block in hand at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from quantizers.decoder import (
    FEED_FORWARD,
    Decoder,
    Tick,
    Weights,
    embed,
    in_block,
    logits,
    project,
    rms_norm,
    run_sublayer,
)
from quantizers.products import linear, slabs
from quantizers.statistics import draw

CACHE_BYTES = 2 << 30

# The first ids of a sample, and the temperature at which it goes on.
Opener = tuple[Sequence[int], float]


def sampling_batches(decoder: Decoder, count: int, length: int, dtype: torch.dtype) -> list[slice]:
    """Runs of sequences whose keys and values fit in CACHE_BYTES."""
    each = 2 * decoder.blocks * decoder.kv_heads * decoder.head_size * length * dtype.itemsize
    return list(slabs(count, each, CACHE_BYTES))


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
    shape = (decoder.blocks, len(openers), decoder.kv_heads, length, decoder.head_size)
    # Only the blocks come and go.
    kept = {name: weights(name) for name in decoder.shapes() if not in_block(name)}
    gain = kept["final_norm"].to(dtype)
    heat = torch.tensor([temperature for _, temperature in openers], device=gain.device)[:, None]
    keys, values = gain.new_empty(2, *shape)
    cos, sin = (table.to(gain) for table in decoder.rope.rotation(length))

    for now in range(length - 1):
        stream = embed(kept.__getitem__, ids[:, now, None])
        seen = slice(max(0, now + 1 - (decoder.window or length)), now + 1)
        for index in range(decoder.blocks):
            # Matrices stay as stored: converting one whole takes longer than these thin products.
            stored = {part: weights(f"{index}.{part}") for part in decoder.block_shapes()}
            block = {part: t if t.ndim == 2 else t.to(dtype) for part, t in stored.items()}
            x = rms_norm(decoder, stream, block["attn_norm"])
            q, k, v = project(decoder, block, x, (cos[now], sin[now]))
            keys[index, :, :, now], values[index, :, :, now] = k[:, :, 0], v[:, :, 0]
            # The query heads of one key head stand in for tokens, so no key is copied.
            q = q.reshape(len(openers), decoder.kv_heads, -1, decoder.head_size)
            mixed = scaled_dot_product_attention(
                q, keys[index, :, :, seen], values[index, :, :, seen]
            )
            stream += linear(mixed.reshape(len(openers), 1, -1), block["o"])
            stream = run_sublayer(decoder, block, FEED_FORWARD, stream)
        states = rms_norm(decoder, stream[:, 0], gain)
        scores = logits(decoder, kept.__getitem__, states)[:, :vocabulary].div_(heat)
        given = ids[:, now + 1]
        ids[:, now + 1] = torch.where(given < 0, draw(scores.softmax(-1), random).cpu(), given)
        tick()
    return ids

"""Sampling text from the float model, many sequences at a time, one block in hand at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from quantizers.kernels.matmul import chunks
from quantizers.model.description import BlockSpec, Decoder, in_block
from quantizers.model.forward import Sublayer, Tick, Weights, embed, logits, sublayers
from quantizers.model.layers import attend_by, capped, rms_norm
from quantizers.model.recurrence import blank_memory, recur

CACHE_BYTES = 2 << 30
SAMPLE_TOKENS = 256

# The first ids of a sample, and the temperature at which it goes on.
Opener = tuple[Sequence[int], float]


def sampling_batches(decoder: Decoder, count: int, length: int, dtype: torch.dtype) -> list[slice]:
    """Runs of sequences whose keys and values fit in CACHE_BYTES."""
    return list(chunks(count, cache_bytes(decoder, length, dtype), CACHE_BYTES))


def cache_bytes(decoder: Decoder, length: int, dtype: torch.dtype) -> int:
    """For one sequence."""
    return sum(
        4 * rule.value_heads * rule.head_size**2
        if (rule := spec.recurrence)
        else 2 * length * spec.kv_heads * spec.head_size * dtype.itemsize
        for spec in decoder.blocks
    )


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
    mixers = [_remembering(spec, len(ids), length, gain) for spec in decoder.blocks]
    for now in range(length - 1):
        stream = embed(decoder, kept.__getitem__, ids[:, now, None])
        for index, (spec, mixer) in enumerate(zip(decoder.blocks, mixers, strict=True)):
            # Matrices stay as stored: converting one whole takes longer than these thin products.
            stored = {part: weights(f"{index}.{part}") for part in spec.pieces()}
            block = {part: t if t.ndim == 2 else t.to(dtype) for part, t in stored.items()}
            for sublayer in (mixer(now), sublayers(spec)[1]):
                stream = sublayer.run(spec, block, stream)
        states = rms_norm(stream[:, 0], gain, decoder.epsilon)
        scores = logits(decoder, kept.__getitem__, states)[:, :vocabulary].div_(heat)
        given = ids[:, now + 1]
        ids[:, now + 1] = torch.where(given < 0, draw(scores.softmax(-1), random).cpu(), given)
        tick()
    return ids


def _remembering(
    spec: BlockSpec, batch: int, length: int, like: Tensor
) -> Callable[[int], Sublayer]:
    """A block's first sublayer, for the token at each position in turn."""
    plain = sublayers(spec)[0]
    if spec.recurrence:
        inner = partial(recur, memory=blank_memory(spec.recurrence, batch, like))
        return lambda _: replace(plain, inner=inner)
    cache = like.new_empty(2, batch, spec.kv_heads, length, spec.head_size)
    cos, sin = (table.to(like) for table in spec.rope.rotation(length))
    return lambda now: replace(
        plain, inner=partial(attend_by, partial(_mix_at, now, cache, spec), (cos[now], sin[now]))
    )


def _mix_at(now: int, cache: Tensor, spec: BlockSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    cache[0, :, :, now], cache[1, :, :, now] = k[:, :, 0], v[:, :, 0]
    keys, values = cache[:, :, :, max(0, now + 1 - (spec.window or now + 1)) : now + 1]
    # The query heads of one key head stand in for tokens, so no key is copied.
    queries = q.reshape(len(q), spec.kv_heads, -1, spec.head_size)
    if spec.score_cap:
        mixed = capped(queries @ keys.mT * spec.scale, spec.score_cap).softmax(-1) @ values
    else:
        mixed = scaled_dot_product_attention(queries, keys, values, scale=spec.attention_scale)
    return mixed.reshape(q.shape)


def draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """One index for each row. torch.multinomial draws a number for each entry, which is slow."""
    cumulative = probabilities.cumsum(-1)
    marks = torch.rand(len(cumulative), 1, generator=random).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, marks)[:, 0].clamp_(max=cumulative.shape[1] - 1)

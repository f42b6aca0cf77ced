"""This samples text from the float model, many sequences at once, holding one block at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks
from quantizers.model.decoder import Decoder
from quantizers.model.forward import Tick, Weights, embed, logits
from quantizers.model.names import in_block
from quantizers.model.params import Params, rms_norm

CACHE_BYTES = 2 << 30
SAMPLE_TOKENS = 256

# These are the first ids of a sample, and the temperature at which it is continued.
SeedPrompt = tuple[Sequence[int], float]


def sampling_batches(decoder: Decoder, count: int, length: int, dtype: torch.dtype) -> list[slice]:
    """Split `count` sequences into batches whose decoding caches fit in CACHE_BYTES."""
    return list(chunks(count, max(1, decoder.cache_bytes(length, dtype)), CACHE_BYTES))


@torch.no_grad()
def sample(
    decoder: Decoder,
    weights: Weights,
    prompts: Sequence[SeedPrompt],
    length: int,
    vocabulary: int,
    random: torch.Generator,
    dtype: torch.dtype,
    tick: Tick,
    final: Tensor | None = None,
) -> Tensor:
    """Continue each prompt to `length` ids, all below `vocabulary`. It ticks `length` − 1 times.

    It fills `final` [prompts, `length` − 1, hidden] with the head's inputs, if that is given.
    """
    ids = torch.full((len(prompts), length), -1)
    for row, (prompt, _) in zip(ids, prompts, strict=True):
        row[: len(prompt)] = torch.tensor(prompt[:length])
    # The tensors outside the blocks stay loaded.
    resident = {name: weights(name) for name in decoder.shapes() if not in_block(name)}
    final_norm = resident["final_norm"].to(dtype)
    temperatures = torch.tensor([t for _, t in prompts], device=final_norm.device)[:, None]
    layers = [
        (index, layer, layer.new_cache(len(ids), length, final_norm))
        for index, block in enumerate(decoder.blocks)
        for layer in block
    ]
    for position in range(length - 1):
        state = embed(decoder, resident.__getitem__, ids[:, position, None])
        for index, layer, cache in layers:
            # Matrices stay as stored, since converting one takes longer than so thin a matmul.
            stored = {name: weights(f"{index}.{name}") for name in layer.sliced_shapes()}
            params = Params({n: t if t.ndim == 2 else t.to(dtype) for n, t in stored.items()})
            state = layer.forward(params, state, cache).state
        states = rms_norm(state.residual[:, 0], final_norm, decoder.epsilon)
        if final is not None:
            final[:, position].copy_(states)
        scores = logits(decoder, resident.__getitem__, states)[:, :vocabulary].div_(temperatures)
        given = ids[:, position + 1]
        ids[:, position + 1] = torch.where(given < 0, draw(scores.softmax(-1), random).cpu(), given)
        tick()
    return ids


def draw(probs: Tensor, random: torch.Generator) -> Tensor:
    """Sample an index from each row. torch.multinomial is slower: it draws for every entry."""
    cumulative = probs.cumsum(-1)
    points = torch.rand(len(cumulative), 1, generator=random).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].clamp_(max=cumulative.shape[1] - 1)

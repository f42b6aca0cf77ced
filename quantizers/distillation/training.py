"""Tuning the gains end to end, by Adam on the KLD from the float model (as in mlx-lm's DWQ).

A step goes forward and then back, and holds one block at a time. It needs no gradient of a matrix.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantizers.distillation.scales import Gains
from quantizers.kernels.matmul import chunks
from quantizers.model.description import Decoder
from quantizers.model.forward import (
    Allocate,
    Tick,
    Weights,
    before_head,
    block_weights,
    embed,
    final_states,
    load_block,
    logit_slopes,
    logits,
    run_block,
)
from quantizers.model.layers import Block, rms_norm

STEP_TOKENS, ROUND_STEPS = 1024, 16
# Times the root of the KLD. Adam's own noise costs the square of its rate, and so a fixed share.
RATE = 0.007
WARMING_STEPS = 2
LOGIT_TOKENS = 512


def steps_of(count: int, context: int) -> list[slice]:
    """Runs of so many windows."""
    return list(chunks(count, context, STEP_TOKENS))


def rounds_of(count: int, context: int) -> list[slice]:
    return list(chunks(count, 1, ROUND_STEPS * steps_of(count, context)[0].stop))


def rate_for(kld: float, earlier_rounds: int) -> float:
    return float(RATE * (min(kld, 1) / (1 + earlier_rounds)) ** 0.5)


@torch.no_grad()
def tuned_gains(
    decoder: Decoder,
    floats: Weights,
    rounded: Weights,
    start: Gains,
    sequences: Tensor,
    rate: float,
    dtype: torch.dtype,
    allocate: Allocate,
    tick: Tick,
) -> Gains:
    """After one round over the windows, in which the rate falls to nothing. Ticks for each step."""
    wanted, head = (
        final_states(decoder, floats, sequences, lambda: None, dtype),
        floats(decoder.head),
    )
    gains, steps = {name: gain.clone() for name, gain in start.items()}, steps_of(*sequences.shape)
    optimizer = torch.optim.Adam(gains.values(), betas=(0.8, 0.99), eps=1e-12)
    entering = allocate((len(decoder.blocks), *wanted[steps[0]].shape), torch.float32)
    for done, batch in enumerate(steps):
        pull = partial(_pull, decoder, head, wanted[batch].to(dtype), rounded(decoder.head))
        found = gradients(decoder, rounded, gains, sequences[batch], pull, dtype, entering)
        for name, gradient in found.items():
            gains[name].grad = gradient.cpu().nan_to_num_(0, 0, 0)
        warmth = min(1, (done + 1) / WARMING_STEPS)
        optimizer.param_groups[0]["lr"] = rate * warmth * (1 - done / len(steps))
        optimizer.step()
        tick()
    return gains


@torch.no_grad()
def gradients(
    decoder: Decoder,
    rounded: Weights,
    gains: Gains,
    ids: Tensor,
    pull: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
    entering: Tensor,
) -> dict[str, Tensor]:
    """At the gains, of a loss whose gradient at the head's inputs is their `pull`."""
    stream, entering = embed(decoder, rounded, ids), entering[:, : len(ids)]
    leaves = {
        name: gain.to(stream.device).detach().requires_grad_() for name, gain in gains.items()
    }
    found: dict[str, Tensor] = {}

    def block(index: int) -> Block:
        loaded = load_block(decoder.blocks[index], block_weights(rounded, index), dtype)
        for part in (part for part in list(loaded) if f"{index}.{part}" in leaves):
            gain = leaves[f"{index}.{part}"]
            if loaded[part].ndim == 1:
                loaded[part] = (rounded(f"{index}.{part}") * gain).to(dtype)
            else:
                loaded[f"{part}_gain"] = gain.to(dtype)
        return loaded

    def back(prefix: str, stream: Tensor, output: Tensor, gradient: Tensor) -> Tensor:
        own = {name: leaf for name, leaf in leaves.items() if name.startswith(prefix)}
        at_stream, *at_gains = torch.autograd.grad(output, [stream, *own.values()], gradient)
        found.update(zip(own, at_gains, strict=True))
        return at_stream

    for index, spec in enumerate(decoder.blocks):
        entering[index].copy_(stream)
        stream = run_block(spec, block(index), stream)
    with torch.enable_grad():
        norm = (rounded("final_norm") * leaves["final_norm"]).to(dtype)
        states = rms_norm(stream.requires_grad_(), norm, decoder.epsilon)
    gradient = back("final_norm", stream, states, pull(states.detach()))
    for index, spec in reversed(list(enumerate(decoder.blocks))):
        stream = entering[index].to(gradient.device, copy=True).requires_grad_()
        with torch.enable_grad():
            gradient = back(f"{index}.", stream, run_block(spec, block(index), stream), gradient)
    return found


def _pull(
    decoder: Decoder, float_head: Tensor, wanted: Tensor, head: Tensor, states: Tensor
) -> Tensor:
    """The KLD's gradient at the logits is the difference of the two models' chances."""
    exact, rounded, parts = wanted.flatten(0, 1), states.flatten(0, 1), []
    for run in chunks(len(exact), 1, LOGIT_TOKENS):
        excess = logits(decoder, lambda _: float_head, exact[run]).softmax(-1).neg_()
        scores = logits(decoder, lambda _: head, rounded[run])
        excess.add_(scores.softmax(-1)).mul_(logit_slopes(decoder, scores))
        parts.append(before_head(head, excess, states.dtype))
    return torch.cat(parts).view_as(states)

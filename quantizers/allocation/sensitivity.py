"""How much the model's predictions suffer from noise in each matrix.

An error Δ in a matrix costs a KLD of about ½ Σₜ (gₜ·Δxₜ)², where x is its input and g the gradient
at its output for labels sampled from the model. That is factored as Σᵣⱼ rowsᵣ · columnsⱼ · Δᵣⱼ².
The engine's rounding of x to 8 bits, with variance noiseⱼ, costs Σᵣⱼ rowsᵣ · noiseⱼ · Wᵣⱼ² more.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantizers.kernels.cholesky import damped_cholesky
from quantizers.kernels.hessian import HEAVY_TOKEN, add_gram, mirrored
from quantizers.kernels.matmul import layer_product
from quantizers.methods.balancing import balancing_scales, column_sizes
from quantizers.model.description import BlockSpec, Decoder
from quantizers.model.forward import (
    EXPERTS,
    FEED_FORWARD,
    Allocate,
    Sublayer,
    Tick,
    Weights,
    before_head,
    block_weights,
    embed,
    in_memory,
    load_block,
    logit_slopes,
    logits,
    sublayers,
)
from quantizers.model.layers import Block, as_dense, mix_by, output_taps, rms_norm, route
from quantizers.model.sampling import draw

# Less than gptq's own damping, part of which only guards against overfitting.
DAMPING = 0.2
SENSITIVITY_TOKENS = 4096
NEAREST, FEEDBACK = 0, 1
# The widths of the blocks in which engines round inputs.
INPUT_BLOCKS = (32, 64, 128, 256)
SAMPLED_EXPERTS = 4


@dataclass(frozen=True)
class Sensitivity:
    """Each has a row for NEAREST rounding and one for rounding with FEEDBACK.

    Feedback leaves of a column's error only what later columns cannot make up for, and fits the
    few tokens that stand far out from the rest almost exactly.
    """

    rows: Tensor  # [2, N]
    columns: Tensor  # [2, K]
    scales: Tensor  # [2, K]: what the columns are multiplied by before rounding
    noise: Tensor  # [2, INPUT_BLOCKS, K]

    def unsmoothed(self) -> "Sensitivity":
        """Without smoothing, the inputs are those that NEAREST sees."""
        plain = [NEAREST, NEAREST]
        return replace(self, scales=self.scales[plain], noise=self.noise[plain])


class _Sums:
    """Over the tokens, for the matrices that share one input."""

    def __init__(self, matrices: Sequence[Tensor], balanced: bool) -> None:
        columns, device = matrices[0].shape[1], matrices[0].device
        self.sizes = column_sizes(matrices) if balanced else None
        self.hessian = torch.zeros(columns, columns, device=device)
        self.noise = torch.zeros(2, len(INPUT_BLOCKS), columns, device=device)
        self.energy, self.tokens = torch.zeros(2, 1, device=device), 0
        self.rows: dict[str, Tensor] = {}

    def add(self, inputs: Tensor, squared_gradients: dict[str, Tensor]) -> None:
        add_gram(self.hessian, inputs)
        energy = inputs.float().square().sum(1)
        ordinary = energy <= HEAVY_TOKEN**2 * energy.median()
        ordinary[0] = False
        shares = torch.stack([energy, energy * ordinary])
        self.energy += shares.sum(1, keepdim=True)
        self.tokens += len(inputs)
        for name, squares in squared_gradients.items():
            self.rows[name] = shares @ squares + self.rows.get(name, 0)
        for noise, scales in zip(self.noise, self._scales(), strict=True):
            noise += _input_noise(inputs[ordinary] / scales) * scales**2

    def _scales(self) -> Tensor:
        energies = self.hessian.diagonal()
        scales = energies.new_ones(2, len(energies))
        if self.sizes is not None:
            scales[FEEDBACK] = balancing_scales(energies, self.sizes)
        return scales

    def sensitivities(self) -> dict[str, Sensitivity]:
        diagonal = self.hessian.diagonal()
        order, pivots = diagonal.argsort(stable=True), torch.empty_like(diagonal)
        pivots[order] = damped_cholesky(mirrored(self.hessian), DAMPING, order).diagonal()
        columns = torch.stack([diagonal, pivots**2]) / (2 * self.tokens)
        energy = self.energy.clamp(min=1e-30)
        scales, noise = self._scales(), self.noise / (2 * self.tokens)
        return {n: Sensitivity(r / energy, columns, scales, noise) for n, r in self.rows.items()}


def _input_noise(inputs: Tensor) -> Tensor:
    """[INPUT_BLOCKS, K], summed over the tokens: a uniform error has a variance of step² / 12."""
    columns, narrowest = inputs.shape[1], INPUT_BLOCKS[0]
    peaks = pad(inputs.abs(), (0, -columns % INPUT_BLOCKS[-1]))
    peaks, noise = peaks.unflatten(1, (-1, narrowest)).amax(2), []
    for width in INPUT_BLOCKS:
        steps = peaks.unflatten(1, (-1, width // narrowest)).amax(2) / 127
        noise.append((steps.square().sum(0) / 12).repeat_interleave(width)[:columns])
    return torch.stack(noise)


@torch.no_grad()
def sensitivities(
    decoder: Decoder,
    weights: Weights,
    sequences: Tensor,
    dtype: torch.dtype,
    tick: Tick,
    allocate: Allocate = in_memory,
) -> dict[str, Sensitivity]:
    """By a backward pass that holds one block. Ticks twice a block.

    `embedding` is for looking up and `head` for the logits, also where they are one matrix. A few
    experts stand for all of their block's.
    """
    shape = (len(decoder.blocks), 2, *sequences.shape, decoder.hidden)
    entering, streams = allocate(shape, torch.float32), embed(decoder, weights, sequences)
    for index, spec in enumerate(decoder.blocks):
        block = load_block(spec, block_weights(weights, index), dtype)
        for sublayer, kept in zip(sublayers(spec), entering[index], strict=True):
            kept.copy_(streams)
            for stream in streams.split(1):
                stream.copy_(sublayer.run(spec, block, stream))
        tick()

    gradients, found = _through_head(decoder, weights, streams, dtype)
    for index, spec in reversed(list(enumerate(decoder.blocks))):
        block = load_block(spec, block_weights(weights, index), dtype)
        for sublayer, kept in list(zip(sublayers(spec), entering[index], strict=True))[::-1]:
            through = _through_experts if sublayer is EXPERTS else _through_sublayer
            parts = through(spec, block, sublayer, kept.to(gradients), gradients)
            found |= {f"{index}.{part}": sensitivity for part, sensitivity in parts}
        tick()

    squares = gradients.flatten(0, 1).square() * decoder.embedding_scale**2
    rows = torch.zeros(decoder.vocab).index_add_(0, sequences.flatten(), squares.sum(1).cpu())
    columns = squares.sum(0) / (2 * len(squares) * squares.sum().clamp(min=1e-30))
    rows, columns = rows.expand(2, -1), columns.expand(2, -1)
    no_noise = torch.zeros_like(found["head"].noise)
    return found | {"embedding": Sensitivity(rows, columns, torch.ones_like(columns), no_noise)}


def _through_head(
    decoder: Decoder, weights: Weights, streams: Tensor, dtype: torch.dtype
) -> tuple[Tensor, dict[str, Sensitivity]]:
    """The loss's gradients at the last stream, and the head's sensitivity."""
    head = weights(decoder.head)
    sums = _Sums([head], balanced=not decoder.tied)
    random, gradients = torch.Generator().manual_seed(0), []
    for stream in streams:
        with torch.enable_grad():
            stream = stream.detach().requires_grad_()
            states = rms_norm(stream, weights("final_norm").to(dtype), decoder.epsilon)
        scores = logits(decoder, lambda _: head, states)
        chances, slopes = scores.softmax(-1), logit_slopes(decoder, scores)
        del scores
        sums.add(states, {"head": (1 - chances).mul_(chances).mul_(slopes**2)})
        chances[torch.arange(len(chances)), draw(chances, random)] -= 1
        pull = before_head(head, chances.mul_(slopes), dtype)
        gradients += torch.autograd.grad(states, stream, pull)
    return torch.stack(gradients), sums.sensitivities()


def _through_sublayer(
    spec: BlockSpec, block: Block, sublayer: Sublayer, streams: Tensor, gradients: Tensor
) -> Iterator[tuple[str, Sensitivity]]:
    """Move `gradients` from the sublayer's output to its input."""
    writer = block[sublayer.writer]
    reading = _Sums([block[part] for part in sublayer.readers], balanced=True)
    writing = _Sums([writer], balanced=sublayer.maker is not None)
    for stream, gradient in zip(streams, gradients, strict=True):
        taps = output_taps(block, sublayer.readers, len(stream))
        with torch.enable_grad():
            stream = stream.detach().requires_grad_()
            normed, inner = (x[0] for x in sublayer.inputs(spec, block | taps, stream[None]))
        at_output = _at_output(spec, block, sublayer, inner, gradient)
        pull = layer_product(at_output.to(writer.dtype), writer.T)
        at_stream, *at_taps = torch.autograd.grad(inner, [stream, *taps.values()], pull)
        squares = (at_tap.float().square() for at_tap in at_taps)
        reading.add(normed, dict(zip(sublayer.readers, squares, strict=True)))
        writing.add(inner, {sublayer.writer: at_output.square()})
        gradient += at_stream
    yield from (reading.sensitivities() | writing.sensitivities()).items()


def _at_output(
    spec: BlockSpec, block: Block, sublayer: Sublayer, inner: Tensor, gradient: Tensor
) -> Tensor:
    """The gradient at the writer's output, from that at the stream."""
    if not spec.post_norms:
        return gradient * spec.residual_scale
    output = sublayer.output(block, inner).float().requires_grad_()
    with torch.enable_grad():
        update = sublayer.update(spec, block, output)
    return torch.autograd.grad(update, output, gradient.to(update))[0]


def _through_experts(
    spec: BlockSpec, block: Block, sublayer: Sublayer, streams: Tensor, gradients: Tensor
) -> Iterator[tuple[str, Sensitivity]]:
    """Experts are drawn in proportion to how much their outputs matter, and measured as dense
    layers of whose output each token takes its share."""
    gain, after = block[sublayer.norm], gradients.clone()
    all_shares, stakes = [], torch.zeros(len(spec.feed_forwards), device=gain.device)
    for stream, gradient in zip(streams, gradients, strict=True):
        with torch.enable_grad():
            stream = stream.detach().requires_grad_()
            normed = rms_norm(stream, gain, spec.epsilon)
            _, shares = route(spec, block, normed)
            output = mix_by(shares, spec, block, normed)
        at_stream, at_shares = torch.autograd.grad(output, [stream, shares], gradient)
        stakes += (shares * at_shares).square_().sum(0)
        all_shares.append(shares.detach())
        gradient += at_stream

    assert spec.experts
    routed = stakes[: spec.experts.count].cpu().double() + 1e-30
    marks = (torch.arange(SAMPLED_EXPERTS).double() + 0.5) / SAMPLED_EXPERTS * routed.sum()
    draws = Counter(torch.searchsorted(routed.cumsum(0), marks).tolist())
    stands_for = {
        e: float(n / SAMPLED_EXPERTS * routed.sum() / routed[e]) for e, n in draws.items()
    }
    for expert, times in (stands_for | dict.fromkeys(range(len(routed), len(stakes)), 1.0)).items():
        names = spec.feed_forwards[expert]
        own = {part: matrix.to(gain.dtype) for part, matrix in as_dense(names, block).items()}
        pull = after * torch.stack(all_shares)[..., expert, None]
        for part, found in _through_sublayer(spec, block | own, FEED_FORWARD, streams, pull):
            yield names[part], replace(found, rows=found.rows * times)

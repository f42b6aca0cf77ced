"""The learned scales are trained end to end, by Adam on the KLD from the float model.

This follows mlx-lm's DWQ. The float model is the teacher, and the quantized one the student. The
teacher's final states are given. A step holds one block at a time, forward and then backward.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from math import inf, log2, prod
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantizers.distillation.adam import Adam
from quantizers.distillation.scales import (
    LearnedScales,
    as_weights,
    differentiable,
    split_rows,
)
from quantizers.kernels.matmul import Matmul, chunks, linear
from quantizers.model.decoder import Decoder, block_shapes
from quantizers.model.forward import (
    embed,
    head_backward,
    logits,
    run_block,
    scale_and_cap_derivative,
)
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import BlockState, backward
from quantizers.qtypes.qtype import QuantType, Stored, Tensors, as_values

STEP_TOKENS = 1024
# This is the rate for codes of three bits. It halves with each further bit, as a type's step does.
LEARNING_RATE = 0.002
WARMUP_STEPS = 2
LOGIT_TOKENS = 512
# From this mean width of the blocks' codes on, distillation gains nothing.
MAX_BITS = 4.5

LossGrad = Callable[[Tensor], Tensor]  # gives a loss's gradient at the head's inputs


def can_gain(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> bool:
    return _mean_bits(decoder, qtypes) < MAX_BITS


def _mean_bits(decoder: Decoder, qtypes: Mapping[str, QuantType]) -> float:
    """Return the mean width of the blocks' codes. Float matrices lose nothing, and do not count."""
    counts = {n: prod(s) for n, s in decoder.projections().items() if n in qtypes}
    return fmean([qtypes[name].bits for name in counts], list(counts.values())) if counts else inf


def step_batches(count: int, length: int) -> list[slice]:
    """Split `count` sequences into the batches of single steps."""
    return list(chunks(count, length, STEP_TOKENS))


def learning_rates(
    decoder: Decoder, qtypes: Mapping[str, QuantType], step: int, steps: int
) -> dict[str, float]:
    """Return each tensor's rate, which falls linearly to zero. Norms go by the mean width."""
    rate = LEARNING_RATE * min(1, (step + 1) / WARMUP_STEPS) * (1 - step / steps)
    bits = dict.fromkeys(decoder.shapes(), _mean_bits(decoder, qtypes))
    bits |= {name: _information(qtype) for name, qtype in qtypes.items()}
    return {name: rate * 2 ** (3 - each) for name, each in bits.items()}


def _information(qtype: QuantType) -> float:
    """Return the bits that a code carries. With a codebook, they are fewer than its levels need."""
    book = qtype.codebook
    return log2(len(book.entries)) / book.size + bool(book.signs) if book else qtype.bits


@torch.no_grad()
def train_step(
    decoder: Decoder,
    student: Tensors,
    optimizer: Adam,
    rates: Mapping[str, float],
    ids: Tensor,
    targets: Tensor,
    teacher_head: Tensor,
    checkpoints: BlockState,
    matmul: Matmul,
) -> None:
    """Move the learned scales towards the teacher's final states, `targets`, in their dtype."""
    student_head = as_weights(decoder, student, targets.dtype)(decoder.head)
    loss_grad = partial(kld_grad, decoder, teacher_head, student_head, matmul, targets)
    arguments = ids, loss_grad, targets.dtype, checkpoints, matmul
    # CUDA's fused attention sums its gradients in no fixed order, so a rerun would differ.
    with sdpa_kernel(SDPBackend.MATH) if targets.device.type == "cuda" else nullcontext():
        for name, grad in gradients(decoder, student, optimizer.values, *arguments):
            optimizer.step(name, grad, rates[name])


@torch.no_grad()
def gradients(
    decoder: Decoder,
    student: Tensors,
    scales: LearnedScales,
    ids: Tensor,
    loss_grad: LossGrad,
    dtype: torch.dtype,
    checkpoints: BlockState,
    matmul: Matmul = linear,
) -> Iterator[tuple[str, Tensor]]:
    """Yield a loss's gradient at each learned scale, once that scale is no longer needed.

    Each block's input is stored in `checkpoints`, and the backward pass recomputes from there.
    """
    state = embed(decoder, as_weights(decoder, student, dtype), ids)
    checkpoints, device = checkpoints[:, : len(ids)], state.residual.device

    def leaf(name: str) -> Tensor:
        return scales[name].to(device).detach().requires_grad_()

    def load(index: int) -> tuple[Params, dict[str, Tensor]]:
        """Return a block's values, and the learned scales that they depend on."""
        params, leaves = _LazyParams({}, matmul), {}
        for name in (f"{index}.{role}" for role in block_shapes(decoder.blocks[index])):
            slices = [each.partition(".")[2] for each in decoder.slices_of(name)]
            if name in scales:
                leaves[name] = leaf(name)
                params.add_lazily(slices, student(name), leaves[name], dtype)
            else:
                values = as_values(student(name), dtype).chunk(len(slices))
                params.update(zip(slices, values, strict=True))
        return params, leaves

    for index, block in enumerate(decoder.blocks):
        checkpoints[index] = state
        state = run_block(block, load(index)[0], state)
    with torch.enable_grad():
        state, scale = state.requiring_grad(), leaf("final_norm")
        final_norm = differentiable(student("final_norm"), scale, dtype)
        normed = rms_norm(state.residual, final_norm, decoder.epsilon)
    grad_normed = BlockState(loss_grad(normed.detach()))
    grad, (grad_scale,) = backward(BlockState(normed), grad_normed, state, [scale])
    yield "final_norm", grad_scale
    for index, block in reversed(list(enumerate(decoder.blocks))):
        state = checkpoints[index].to(device).requiring_grad()
        with torch.enable_grad():
            params, leaves = load(index)
            after = run_block(block, params, state)
        del params  # so that the backward pass frees each matrix as it is done with it
        grad, grad_scales = backward(after, grad, state, list(leaves.values()))
        yield from zip(leaves, grad_scales, strict=True)


class _LazyParams(Params):
    """These compute a tensor from its learned scale when it is first used.

    Autograd runs the newest operations first. So it reduces a matrix's gradient to the scale's as
    soon as it has it, where it would otherwise hold those of a whole block.
    """

    def __init__(self, tensors: Mapping[str, Tensor], matmul: Matmul) -> None:
        super().__init__(tensors, matmul)
        self._pending: dict[str, tuple[list[str], Callable[[], Tensor]]] = {}

    def add_lazily(
        self, slices: list[str], stored: Stored, scale: Tensor, dtype: torch.dtype
    ) -> None:
        """Add a tensor, or a stack of experts. A GPU computes a stack at once, to save launches."""
        groups = [[name] for name in slices] if scale.is_cpu else [slices]
        parts = split_rows(stored, len(groups)), scale.chunk(len(groups))
        for names, part, own in zip(groups, *parts, strict=True):
            self._pending |= dict.fromkeys(
                names, (names, partial(differentiable, part, own, dtype))
            )

    def __contains__(self, name: object) -> bool:
        return name in self._pending or super().__contains__(name)

    def __missing__(self, name: str) -> Tensor:
        names, compute = self._pending[name]
        values = compute()
        self.update(zip(names, values.chunk(len(names)) if names[1:] else [values], strict=True))
        return self[name]


def kld_grad(
    decoder: Decoder,
    teacher_head: Tensor,
    student_head: Tensor,
    matmul: Matmul,
    targets: Tensor,
    states: Tensor,
) -> Tensor:
    """Return the KLD's gradient at the student's final `states`, given the teacher's.

    At the logits, that gradient is the student's probabilities minus the teacher's.
    """
    teacher, student, grads = targets.flatten(0, 1), states.flatten(0, 1), []
    for tokens in chunks(len(teacher), 1, LOGIT_TOKENS):
        grad = logits(decoder, lambda _: teacher_head, teacher[tokens], matmul).softmax(-1).neg_()
        scores = logits(decoder, lambda _: student_head, student[tokens], matmul)
        grad.add_(scores.softmax(-1)).mul_(scale_and_cap_derivative(decoder, scores))
        grads.append(head_backward(student_head, grad, states.dtype, matmul))
    return torch.cat(grads).view_as(states)

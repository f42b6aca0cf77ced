"""The learned scales are trained end to end, by Adam on the KLD from the float model.

This follows mlx-lm's DWQ. The float model is the teacher, and the quantized one the student. A step
holds one block at a time, forward and then backward, and needs no gradient of any matrix.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantizers.distillation.scales import LearnedScales
from quantizers.kernels.matmul import Matmul, chunks, linear
from quantizers.model.decoder import Decoder
from quantizers.model.forward import (
    Allocate,
    Tick,
    Weights,
    block_weights,
    embed,
    final_states,
    head_backward,
    load_block,
    logits,
    run_block,
    scale_and_cap_derivative,
)
from quantizers.model.params import Params, rms_norm
from quantizers.model.state import BlockState, backward

STEP_TOKENS = 1024
ROUND_STEPS = 16
# This is multiplied by the root of the KLD. Adam's own noise costs the square of the learning rate,
# and so a fixed share of the KLD.
LEARNING_RATE = 0.007
WARMUP_STEPS = 2
LOGIT_TOKENS = 512


def count_steps(count: int, context: int) -> list[slice]:
    """Split `count` sequences into the batches of single steps."""
    return list(chunks(count, context, STEP_TOKENS))


def count_rounds(count: int, context: int) -> list[slice]:
    """Split `count` sequences into rounds of training. The held-out KLD is measured after each."""
    return list(chunks(count, 1, ROUND_STEPS * count_steps(count, context)[0].stop))


def learning_rate(kld: float, earlier_rounds: int) -> float:
    return float(LEARNING_RATE * (min(kld, 1) / (1 + earlier_rounds)) ** 0.5)


@torch.no_grad()
def train_scales(
    decoder: Decoder,
    teacher: Weights,
    student: Weights,
    start: LearnedScales,
    sequences: Tensor,
    rate: float,
    dtype: torch.dtype,
    allocate: Allocate,
    tick: Tick,
    matmul: Matmul = linear,
) -> LearnedScales:
    """Train for one round, in which the learning rate falls to zero. It ticks for each step."""
    targets = final_states(decoder, teacher, sequences, lambda: None, dtype, matmul)
    teacher_head, steps = teacher(decoder.head), count_steps(*sequences.shape)
    scales = {name: scale.clone() for name, scale in start.items()}
    optimizer = torch.optim.Adam(scales.values(), betas=(0.8, 0.99), eps=1e-12)
    checkpoints = embed(decoder, teacher, sequences[steps[0]]).map(
        lambda tensor: allocate((len(decoder.blocks), *tensor.shape), torch.float32)
    )
    for step, batch in enumerate(steps):
        heads = (teacher_head, student(decoder.head))
        loss_grad = partial(_kld_grad, decoder, *heads, matmul, targets[batch].to(dtype))
        ids = sequences[batch]
        grads = gradients(decoder, student, scales, ids, loss_grad, dtype, checkpoints, matmul)
        for name, grad in grads.items():
            scales[name].grad = grad.cpu().nan_to_num_(0, 0, 0)
        warmup = min(1, (step + 1) / WARMUP_STEPS)
        optimizer.param_groups[0]["lr"] = rate * warmup * (1 - step / len(steps))
        optimizer.step()
        tick()
    return scales


@torch.no_grad()
def gradients(
    decoder: Decoder,
    student: Weights,
    scales: LearnedScales,
    ids: Tensor,
    loss_grad: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
    checkpoints: BlockState,
    matmul: Matmul = linear,
) -> dict[str, Tensor]:
    """Return a loss's gradients at the scales. `loss_grad` gives its gradient at the head's inputs.

    Each block's input is stored in `checkpoints`, and the backward pass recomputes from there.
    """
    state, checkpoints = embed(decoder, student, ids), checkpoints[:, : len(ids)]
    device = state.residual.device
    leaves = {name: scale.to(device).detach().requires_grad_() for name, scale in scales.items()}

    def scaled_block(index: int) -> Params:
        params = load_block(decoder.blocks[index], block_weights(student, index), dtype, matmul)
        for role in (role for role in list(params) if f"{index}.{role}" in leaves):
            scale = leaves[f"{index}.{role}"]
            if params[role].ndim == 1:
                params[role] = (student(f"{index}.{role}") * scale).to(dtype)
            else:
                params[f"{role}_scale"] = scale.to(dtype)
        return params

    for index, block in enumerate(decoder.blocks):
        checkpoints[index] = state
        state = run_block(block, scaled_block(index), state)
    with torch.enable_grad():
        state = state.requiring_grad()
        final_norm = (student("final_norm") * leaves["final_norm"]).to(dtype)
        normed = rms_norm(state.residual, final_norm, decoder.epsilon)
    grad_normed = BlockState(loss_grad(normed.detach()))
    grad, (grad_norm,) = backward(BlockState(normed), grad_normed, state, [leaves["final_norm"]])
    grads = {"final_norm": grad_norm}
    for index, block in reversed(list(enumerate(decoder.blocks))):
        state = checkpoints[index].to(device).requiring_grad()
        names = [name for name in leaves if name.startswith(f"{index}.")]
        with torch.enable_grad():
            after = run_block(block, scaled_block(index), state)
        grad, grad_scales = backward(after, grad, state, [leaves[name] for name in names])
        grads.update(zip(names, grad_scales, strict=True))
    return grads


def _kld_grad(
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

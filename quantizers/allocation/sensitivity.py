"""A matrix's sensitivity says how much the model's predictions suffer from noise in it.

To second order, an error Δ in a matrix costs a KLD of ½ Σₜ (gₜ·Δxₜ)². Here xₜ is its input for
token t, and gₜ the gradient at its output for labels that are sampled from the model (the Fisher
information). We approximate that by one factor for each row and one for each column:

    KLD ≈ Σᵣⱼ rowsᵣ · columnsⱼ · Δᵣⱼ²

Engines also quantize x to int8, with a variance of noiseⱼ. That adds Σᵣⱼ rowsᵣ · noiseⱼ · Wᵣⱼ².
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantizers.kernels.cholesky import damped_pivots
from quantizers.kernels.hessian import OUTLIER_TOKEN
from quantizers.kernels.matmul import Matmul, linear
from quantizers.methods.smoothing_scales import channel_scales, column_rms
from quantizers.model.decoder import Decoder
from quantizers.model.forward import (
    Allocate,
    Tick,
    Weights,
    block_weights,
    embed,
    head_backward,
    in_memory,
    load_block,
    logits,
    scale_and_cap_derivative,
)
from quantizers.model.layers import Layer, MoE
from quantizers.model.params import Params, gradient_probes, rms_norm
from quantizers.model.sampling import draw
from quantizers.model.state import IDS, BlockState, backward

# This is less than gptq's own damping, part of which only guards against overfitting.
DAMPING = 0.2
SENSITIVITY_TOKENS = 4096
# These index a Sensitivity's tensors: for rounding to nearest, and for GPTQ's error feedback.
NEAREST, FEEDBACK = 0, 1
# Engines quantize a matmul's inputs in groups of one of these widths.
INPUT_GROUPS = (32, 64, 128, 256)
SAMPLED_EXPERTS = 4


@dataclass(frozen=True)
class Sensitivity:
    """Each tensor has an entry for NEAREST and one for FEEDBACK.

    With error feedback, a column's factor is its squared Cholesky pivot, not its diag(H): only what
    later columns cannot compensate for is left. Tokens with massive activations are then fitted
    almost exactly, so they are left out of the rows' factors.
    """

    rows: Tensor  # [2, rows]
    columns: Tensor  # [2, columns]
    scales: Tensor  # [2, columns]: the smoothing scales that the columns get before quantization
    noise: Tensor  # [2, INPUT_GROUPS, columns]

    def unsmoothed(self) -> "Sensitivity":
        """Without smoothing, the inputs are those that NEAREST sees."""
        plain = [NEAREST, NEAREST]
        return replace(self, scales=self.scales[plain], noise=self.noise[plain])


@torch.no_grad()
def sensitivities(
    decoder: Decoder,
    weights: Weights,
    sequences: Tensor,
    dtype: torch.dtype,
    tick: Tick,
    allocate: Allocate = in_memory,
    matmul: Matmul = linear,
) -> dict[str, Sensitivity]:
    """Measure every matrix, by a forward and a backward pass that each hold one block at a time.

    It ticks twice for each block. `embedding` stands for the lookup and `head` for the logits, even
    where they are one matrix. A few expert slices stand for all the experts of their layer.
    """
    state, depth = embed(decoder, weights, sequences), len(decoder.all_layers)
    # The backward pass recomputes each layer from its stored input (gradient checkpointing).
    checkpoints = state.map(lambda tensor: allocate((depth, *tensor.shape), torch.float32))
    position = 0
    for index, block in enumerate(decoder.blocks):
        params = load_block(block, block_weights(weights, index), dtype, matmul)
        for layer in block:
            checkpoints[position] = state
            position += 1
            for row in range(len(sequences)):
                state[row, None] = layer.forward(params, state[row, None]).state
        tick()

    grad, head = _measure_head(decoder, weights, state.residual, dtype, matmul)
    grads = replace(state.map(torch.zeros_like), residual=grad)
    measured = {"head": head}
    for index, block in reversed(list(enumerate(decoder.blocks))):
        params = load_block(block, block_weights(weights, index), dtype, matmul)
        for layer in reversed(block):
            position -= 1
            inputs = checkpoints[position].to(grad.device)
            if isinstance(layer, MoE):
                by_role = _measure_experts(layer, params, inputs, grads)
            else:
                by_role = _measure_layer(layer, params, inputs, grads)
            measured |= {f"{index}.{role}": each for role, each in by_role.items()}
        tick()

    lookup = _lookup_sensitivity(decoder.vocab, sequences, grad * decoder.embedding_scale)
    return measured | {"embedding": lookup}


def _lookup_sensitivity(vocab: int, ids: Tensor, grads: Tensor) -> Sensitivity:
    """An error in a table's row is added to the lookup's output wherever its token occurs.

    So the squared gradients there give the factors, summed by token and by channel.
    """
    squares = grads.flatten(0, 1).square()
    rows = torch.zeros(vocab).index_add_(0, ids.flatten().long().cpu(), squares.sum(1).cpu())
    columns = squares.sum(0) / (2 * len(squares) * squares.sum().clamp(min=1e-30))
    rows, columns = rows.expand(2, -1), columns.expand(2, -1)
    noise = columns.new_zeros(2, len(INPUT_GROUPS), columns.shape[1])
    return Sensitivity(rows, columns, torch.ones_like(columns), noise)


def _measure_head(
    decoder: Decoder, weights: Weights, residuals: Tensor, dtype: torch.dtype, matmul: Matmul
) -> tuple[Tensor, Sensitivity]:
    """Return the loss's gradient at the final residual stream, and the head's sensitivity."""
    head = weights(decoder.head)
    sums = _TokenSums([head], smoothed=not decoder.tied)
    random, grads = torch.Generator().manual_seed(0), []
    for residual in residuals:
        with torch.enable_grad():
            residual = residual.detach().requires_grad_()
            normed = rms_norm(residual, weights("final_norm").to(dtype), decoder.epsilon)
        scores = logits(decoder, lambda _: head, normed, matmul)
        probs, derivative = scores.softmax(-1), scale_and_cap_derivative(decoder, scores)
        del scores
        # The expected square of a logit's gradient is known exactly: p(1 − p).
        sums.add(normed, {"head": (1 - probs).mul_(probs).mul_(derivative**2)})
        # The cross-entropy's gradient at the logits is p − one_hot(label).
        probs[torch.arange(len(probs)), draw(probs, random)] -= 1
        grad_normed = head_backward(head, probs.mul_(derivative), dtype, matmul)
        grads += torch.autograd.grad(normed, residual, grad_normed)
    return torch.stack(grads), sums.sensitivities()["head"]


def _measure_layer(
    layer: Layer, params: Params, inputs: BlockState, grads: BlockState
) -> dict[str, Sensitivity]:
    """Measure a layer's matrices, and move `grads` from its output to its input, in place."""
    out, roles = layer.output_projection, layer.input_projections
    input_sums = _TokenSums([params[role] for role in roles], smoothed=layer.pre_norm)
    output_sums = _TokenSums([params[out]], smoothed=bool(layer.inner_scale_producers()))
    sequences, tokens, _ = inputs.residual.shape
    table_grads: dict[str, list[Tensor]] = {role: [] for role in layer.tables}
    for row in range(sequences):
        state = inputs[row, None].requiring_grad()
        probes = gradient_probes(params, roles, tokens)
        for role in layer.tables:
            zeros = state.residual.new_zeros(tokens, params[role].shape[1])
            probes[f"{role}_bias"] = zeros.requires_grad_()
        with torch.enable_grad():
            normed, inner, shared = layer.inputs(params.replace(probes), state)
        before = BlockState(state.residual, shared)
        grad, grad_output = _grads_before_update(layer, params, before, inner, grads[row, None])
        grad_inner = params.matmul(grad_output[0].to(params[out].dtype), params[out].T)
        grad_state, grad_probes = backward(
            BlockState(inner, shared),
            BlockState(grad_inner[None], grad.shared),
            state,
            list(probes.values()),
        )
        squares = (each.float().square() for each in grad_probes)
        input_sums.add(normed[0], dict(zip(roles, squares, strict=False)))
        output_sums.add(inner[0], {out: grad_output[0].square()})
        for role, each in zip(layer.tables, grad_probes[len(roles) :], strict=True):
            table_grads[role].append(each)
        grads[row, None] = replace(grad_state, residual=grad.residual + grad_state.residual)
    tables = {
        role: _lookup_sensitivity(len(params[role]), inputs.shared[IDS], torch.stack(each))
        for role, each in table_grads.items()
    }
    return input_sums.sensitivities() | output_sums.sensitivities() | tables


def _grads_before_update(
    layer: Layer, params: Params, state: BlockState, inner: Tensor, grad: BlockState
) -> tuple[BlockState, Tensor]:
    """Go back through `Layer.advance`, to its state and to the output projection's output."""
    if not (layer.post_norm or layer.output_scale):
        return grad, grad.residual * layer.residual_scale
    output, state = layer.output(params, inner).detach().float(), state.requiring_grad()
    with torch.enable_grad():
        after = layer.advance(params, state, output.requires_grad_())
    grad_state, (grad_output,) = backward(after, grad, state, [output])
    return grad_state, grad_output


def _measure_experts(
    layer: MoE, params: Params, inputs: BlockState, grads: BlockState
) -> dict[str, Sensitivity]:
    """Measure some experts, and move `grads` from the layer's output to its input, in place.

    Experts are sampled by how much their outputs matter. Each is then measured as a dense MLP whose
    output is multiplied by its routing weights.
    """
    norm, grad_outputs = params[layer.norm], torch.empty_like(grads.residual)
    routing_weights, importance = [], torch.zeros(len(layer.expert_names), device=norm.device)
    for row in range(len(grad_outputs)):
        state = inputs[row, None].requiring_grad()
        with torch.enable_grad():
            normed = layer.normalize(params, state.residual)
            _, weights = layer.route(params, normed)
            output = layer.sum_experts(params, normed, weights)
            after = layer.advance(params, state, output)
        grad, (grad_weights, grad_output) = backward(
            after, grads[row, None], state, [weights, output]
        )
        grads[row, None], grad_outputs[row] = grad, grad_output[0]
        importance += (weights * grad_weights)[0].square_().sum(0)
        routing_weights.append(weights[0].detach())

    if not layer.matrices():
        return {}
    routed = importance[: layer.num_experts].cpu().double() + 1e-30
    quantiles = (torch.arange(SAMPLED_EXPERTS).double() + 0.5) / SAMPLED_EXPERTS * routed.sum()
    draws = Counter(torch.searchsorted(routed.cumsum(0), quantiles).tolist())
    # These importance-sampling weights let the sampled experts stand for all.
    factors = {e: float(n / SAMPLED_EXPERTS * routed.sum() / routed[e]) for e, n in draws.items()}
    if layer.shared_expert:
        factors[layer.num_experts] = 1.0
    measured = {}
    for index, factor in factors.items():
        matrices = {role: w.to(norm.dtype) for role, w in layer.for_expert(index, params).items()}
        grad_expert = BlockState(grad_outputs * torch.stack(routing_weights)[..., index, None])
        expert = params.replace(matrices)
        by_role = _measure_layer(layer.expert, expert, BlockState(inputs.residual), grad_expert)
        for role, each in by_role.items():
            measured[layer.expert_names[index][role]] = replace(each, rows=each.rows * factor)
    return measured


class _TokenSums:
    """This accumulates statistics over the tokens, for matrices that share one input."""

    def __init__(self, matrices: Sequence[Tensor], smoothed: bool) -> None:
        columns, device = matrices[0].shape[1], matrices[0].device
        self.column_rms = column_rms(matrices) if smoothed else None
        self.inputs: list[Tensor] = []
        self.diagonal = torch.zeros(columns, device=device)  # of the Hessian
        self.noise = torch.zeros(2, len(INPUT_GROUPS), columns, device=device)
        self.total_weight = torch.zeros(2, 1, device=device)
        self.tokens = 0
        self.rows: dict[str, Tensor] = {}

    def add(self, inputs: Tensor, squared_grads: dict[str, Tensor]) -> None:
        """Add one sequence. A token's gradient is weighted by the squared norm of its input."""
        self.inputs.append(inputs.detach())
        input_squares = inputs.float().square()
        self.diagonal += input_squares.sum(0)
        squared_norms = input_squares.sum(1)
        ordinary = squared_norms <= OUTLIER_TOKEN**2 * squared_norms.median()
        ordinary[0] = False  # the first token is the attention sink
        token_weights = torch.stack([squared_norms, squared_norms * ordinary])
        self.total_weight += token_weights.sum(1, keepdim=True)
        self.tokens += len(inputs)
        for role, squares in squared_grads.items():
            self.rows[role] = token_weights @ squares + self.rows.get(role, 0)
        for noise, scales in zip(self.noise, self._scales(), strict=True):
            noise += _int8_variance(inputs[ordinary] / scales) * scales**2

    def _scales(self) -> Tensor:
        scales = self.diagonal.new_ones(2, len(self.diagonal))
        if self.column_rms is not None:
            scales[FEEDBACK] = channel_scales(self.diagonal, self.column_rms)
        return scales

    def sensitivities(self) -> dict[str, Sensitivity]:
        """Return each matrix's sensitivity. This frees the inputs, so call it only once."""
        diagonal = self.diagonal
        # Ascending order here is GPTQ's descending order, which `factorize` also reverses.
        order, pivots = diagonal.argsort(stable=True), torch.empty_like(diagonal)
        pivots[order] = damped_pivots(self.inputs, DAMPING, order)
        columns = torch.stack([diagonal, pivots**2]) / (2 * self.tokens)
        total = self.total_weight.clamp(min=1e-30)
        scales, noise = self._scales(), self.noise / (2 * self.tokens)
        return {
            n: Sensitivity(rows / total, columns, scales, noise) for n, rows in self.rows.items()
        }


def _int8_variance(inputs: Tensor) -> Tensor:
    """Sum the rounding variance, step² / 12, over the tokens. It is [INPUT_GROUPS, columns]."""
    columns, narrowest = inputs.shape[1], INPUT_GROUPS[0]
    absmax = pad(inputs.abs(), (0, -columns % INPUT_GROUPS[-1]))
    absmax, variances = absmax.unflatten(1, (-1, narrowest)).amax(2), []
    for width in INPUT_GROUPS:
        steps = absmax.unflatten(1, (-1, width // narrowest)).amax(2) / 127
        variances.append((steps.square().sum(0) / 12).repeat_interleave(width)[:columns])
    return torch.stack(variances)

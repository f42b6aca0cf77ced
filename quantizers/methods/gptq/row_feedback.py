"""The query and key projections get error feedback between their rows too.

An error in Q matters only through QKᵀ, and so does an error in K. So an error Δ in one head's rows
costs tr(ΔHΔᵀG), where the output-side Hessian G is far from diagonal. Later rows can then
compensate for earlier ones, as later columns do (BoA, arXiv 2406.13474; YAQA, arXiv 2505.22988).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks
from quantizers.model.layers import Layer
from quantizers.model.params import Params, gradient_probes
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import Quantized, stack_rows

SAMPLED_TOKENS = 2048
# A head's rows are quantized in so many stages. Those of one stage cannot compensate each other.
STAGES = 8
# This share of diag(G) is added to G. Between distant tokens, RoPE leaves only that diagonal.
DAMPING = 0.25
# So is this share of the diagonal's mean, which bounds the change to a row that hardly matters.
FLOOR = 0.03


def estimate_row_hessians(layer: Layer, params: Params, state: BlockState) -> dict[str, Tensor]:
    """Estimate G [heads, rows, rows] for q and k, from random gradients at the layer's output."""
    heads, device = layer.score_heads(), layer.like(params).device
    sequences, tokens, hidden = state.residual.shape
    random = torch.Generator().manual_seed(0)
    hessians: dict[str, Tensor] = {}
    shuffled = torch.randperm(sequences, generator=random).tolist()
    for index in shuffled[: max(1, SAMPLED_TOKENS // tokens)]:
        probes = gradient_probes(params, heads, tokens)
        with torch.enable_grad():
            normed, inner, _ = layer.inputs(params.replace(probes), state[index, None].to(device))
        grad_output = torch.randn(tokens, hidden, generator=random).to(normed)
        grad_inner = grad_output @ params[layer.output_projection]
        grads = torch.autograd.grad(inner, list(probes.values()), grad_inner[None])
        for (role, count), grad in zip(heads.items(), grads, strict=True):
            by_head = grad.float().unflatten(1, (count, -1)).transpose(0, 1)
            hessians[role] = by_head.mT @ by_head + hessians.get(role, 0)
    return hessians


def quantize_by_heads(
    weight: Tensor, hessians: Tensor, quantize_rows: Callable[[Tensor], Quantized]
) -> Quantized:
    """Quantize in stages, each with some rows of every head. The rows that matter most go first."""
    heads, head_size, _ = hessians.shape
    if hessians.device.type == "mps":  # Apple's GPU has no float64.
        hessians = hessians.cpu()
    order, coupling = (each.to(weight.device) for each in _stage_coupling(hessians))
    rows = order + head_size * torch.arange(heads, device=order.device)[:, None]
    # Each row of this buffer is overwritten by its quantization error.
    errors, done, visited = weight[rows], [], []
    for stage in _stages(head_size):
        earlier = slice(stage.start)
        targets = errors[:, stage].baddbmm(coupling[:, stage, earlier], errors[:, earlier])
        done.append(quantize_rows(targets.flatten(0, 1)))
        errors[:, stage] -= done[-1].dequantize().view_as(targets)
        visited.append(rows[:, stage].flatten())
    return stack_rows(done).rows(torch.cat(visited).argsort())


def _stages(head_size: int) -> list[slice]:
    return list(chunks(head_size, 1, -(-head_size // STAGES)))


def _stage_coupling(hessians: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order of each head's rows, and how much of each earlier row's error a row takes.

    This is block LDLQ, with the stages as blocks.
    """
    hessians = hessians.nan_to_num(0, 0, 0).double()
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    floor = FLOOR * diagonal.mean(1, keepdim=True) + 1e-30
    damped = hessians + torch.diag_embed(DAMPING * diagonal + floor)
    damped = damped.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    coupling = torch.zeros_like(damped)
    for stage in _stages(len(order[0])):
        earlier, rest = slice(stage.start), slice(stage.start, None)
        solved, _ = torch.linalg.solve_ex(damped[:, rest, rest], damped[:, rest, earlier])
        coupling[:, stage, earlier] = solved[:, : stage.stop - stage.start]
    return order, coupling.float()

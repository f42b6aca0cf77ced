"""Error feedback along the rows of q and k.

A head's queries matter only where its keys lie, and its keys where its queries do. So an error Δ
in a head's rows costs tr(ΔHΔᵀG), with a G far from diagonal, and later rows can make up for
earlier ones as later columns do (BoA, arXiv 2406.13474; YAQA, arXiv 2505.22988).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks
from quantizers.model.description import BlockSpec
from quantizers.model.layers import Block, attend, output_taps, rms_norm
from quantizers.qtypes.qtype import Quantized, stack_rows

SAMPLED_TOKENS = 2048
# The rows of a stage are rounded together, and cannot make up for each other.
STAGES = 8
# Times G's own diagonal, which is all that RoPE leaves of G between tokens that lie far apart.
DAMPING = 0.25
# Times its mean, so that a row that hardly matters is not bent without bound.
FAINTEST = 0.03


def head_metrics(spec: BlockSpec, block: Block, stream: Tensor) -> dict[str, Tensor]:
    """G for q and for k, [heads, rows, rows], from random gradients at the output of o."""
    heads, gain = {"q": spec.heads, "k": spec.kv_heads}, block["attn_norm"]
    random, metrics = torch.Generator().manual_seed(0), dict[str, Tensor]()
    drawn = torch.randperm(len(stream), generator=random)
    for index in drawn[: max(1, SAMPLED_TOKENS // stream.shape[1])].tolist():
        normed = rms_norm(stream[index].to(gain.device), gain, spec.epsilon)
        taps = output_taps(block, heads, len(normed))
        with torch.enable_grad():
            mixed = attend(spec, block | taps, normed[None])[0]
        pull = torch.randn(normed.shape, generator=random).to(normed) @ block["o"]
        at_taps = torch.autograd.grad(mixed, list(taps.values()), pull)
        for (part, count), at_tap in zip(heads.items(), at_taps, strict=True):
            by_head = at_tap.float().unflatten(1, (count, -1)).transpose(0, 1)
            metrics[part] = by_head.mT @ by_head + metrics.get(part, 0)
    return metrics


def round_by_heads(
    weight: Tensor, metrics: Tensor, round_rows: Callable[[Tensor], Quantized]
) -> Quantized:
    """In stages, each with some rows of every head. Those that matter most go first."""
    heads, size, _ = metrics.shape
    order, coupling = (each.to(weight.device) for each in _stage_coupling(metrics.cpu()))
    rows = order + size * torch.arange(heads, device=order.device)[:, None]
    # Each row gives way to its error.
    errors, done, visited = weight[rows], [], []
    for stage in _stages(size):
        earlier = slice(stage.start)
        aims = errors[:, stage].baddbmm(coupling[:, stage, earlier], errors[:, earlier])
        done.append(round_rows(aims.flatten(0, 1)))
        errors[:, stage] -= done[-1].dequantize().view_as(aims)
        visited.append(rows[:, stage].flatten())
    return stack_rows(done).rows(torch.cat(visited).argsort())


def _stages(size: int) -> list[slice]:
    return list(chunks(size, 1, -(-size // STAGES)))


def _stage_coupling(metrics: Tensor) -> tuple[Tensor, Tensor]:
    """The order of each head's rows, and how much of each earlier row's error a row takes on.

    That is `feedback`'s block LDLQ, with the stages as blocks. Apple's GPU has no float64 for it.
    """
    metrics = metrics.nan_to_num(0, 0, 0).double()
    diagonal = metrics.diagonal(dim1=1, dim2=2)
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    floor = FAINTEST * diagonal.mean(1, keepdim=True) + 1e-30
    damped = metrics + torch.diag_embed(DAMPING * diagonal + floor)
    damped = damped.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    coupling = torch.zeros_like(damped)
    for stage in _stages(len(order[0])):
        earlier, rest = slice(stage.start), slice(stage.start, None)
        shares = torch.linalg.solve(damped[:, rest, rest], damped[:, rest, earlier])
        coupling[:, stage, earlier] = shares[:, : stage.stop - stage.start]
    return order, coupling.float()

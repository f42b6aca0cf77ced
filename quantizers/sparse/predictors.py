"""A block's predictor, fc2 · relu(fc1 · r) ≥ 0, is fitted to the neurons that fire.

A neuron fires where its gate, a linear function of the residual stream r, is positive. So this is
a reduced-rank regression of the gates, and needs no gradient descent. Neither side has a bias, so
r's length does not matter, and inputs are normalized to length one.

1. fc1 holds the directions of r that explain most of the gates' variance. Each is shifted by a
   function of r that is nearly constant, so that the ReLU lets it through.
2. fc2 is the least-squares fit of each gate, in units of that fit's error.
3. All scores are raised alike, until tokens that the fit has not seen reach the recall.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import normalize

from quantizers.kernels.cholesky import damped_cholesky, solve_in_place
from quantizers.kernels.hessian import add_cross, add_gram, mirrored
from quantizers.kernels.matmul import chunks, linear
from quantizers.model.forward import BATCH_TOKENS
from quantizers.model.params import Params
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.qtype import QuantType, Stored, as_values

RANK_FRACTIONS = (1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)  # of the hidden size
RANK_STEP = 32
# So many neurons may be picked for each that fires. On other text that stays below two.
MAX_PICKED = 1.75
SHIFT = 4.0  # standard deviations
DAMPING, RIDGE = 0.01, 1e-4
MAX_HELD_OUT = 4096
MIN_TOKENS_PER_CHANNEL = 4

Predictor = dict[str, Stored]


@dataclass(frozen=True)
class TrainingData:
    tokens: Tensor  # [count, hidden] as the stream has them, on the host
    gate: Tensor  # with the norm's weight folded in
    hessian: Tensor  # the mean of xxᵀ, for the normalized tokens x
    held_out: Tensor  # normalized
    fired: Tensor  # [held out, neurons]


def default_ranks(hidden: int) -> list[int]:
    return sorted(
        {max(1, int(share * hidden) // RANK_STEP) * RANK_STEP for share in RANK_FRACTIONS}
    )


@torch.no_grad()
def train(
    params: Params, stream: Tensor, recall: float, ranks: Sequence[int], qtype: QuantType | None
) -> Predictor:
    """Raise the rank until few enough neurons are picked, and then while that saves work."""
    data = _training_data(params, stream)
    neurons, hidden = data.gate.shape
    directions, firing = _directions(data), float(data.fired.float().mean())
    best, least_work = {}, torch.inf
    for rank in ranks:
        predictor, picked = _fit(data, directions[:rank], recall, qtype)
        work = rank * (hidden + neurons) + 3 * hidden * neurons * picked
        if work >= least_work:
            break
        best, least_work = predictor, work if picked <= MAX_PICKED * firing else torch.inf
    return best


@torch.no_grad()
def quantize_predictor(params: Params, stream: Tensor, qtype: QuantType) -> Predictor:
    """Quantize the predictor in `params`, which was trained elsewhere."""
    data = _training_data(params, stream)
    fc1 = _quantizer(qtype, data.hessian)(params["fc1"])
    gram, _, _ = _hidden_moments(data, as_values(fc1))
    return {"fc1": fc1, "fc2": _quantizer(qtype, gram)(params["fc2"])}


def _training_data(params: Params, stream: Tensor) -> TrainingData:
    gate, tokens = params["gate"].float() * params["ffn_norm"], stream.flatten(0, 1)
    cut = len(tokens) - min(MAX_HELD_OUT, len(tokens) // 8)
    hessian = gate.new_zeros(gate.shape[1], gate.shape[1])
    for x in _normalized(tokens[:cut], gate.device):
        add_gram(hessian, x)
    held_out = torch.cat(list(_normalized(tokens[cut:], gate.device)))
    return TrainingData(
        tokens[:cut], gate, mirrored(hessian) / cut, held_out, linear(held_out, gate) > 0
    )


def _normalized(tokens: Tensor, device: torch.device) -> Iterator[Tensor]:
    for batch in chunks(len(tokens), 1, BATCH_TOKENS):
        yield normalize(tokens[batch].to(device), dim=1)


def _directions(data: TrainingData) -> Tensor:
    """Return rows for fc1: the constant, then the shifted directions, the most useful first."""
    mean = torch.stack([x.sum(0) for x in _normalized(data.tokens, data.gate.device)]).sum(0)
    mean /= len(data.tokens)
    constant = solve_in_place(mean[None].clone(), damped_cholesky(data.hessian, DAMPING))
    whitening = damped_cholesky(data.hessian - mean.outer(mean), DAMPING)
    whitened = normalize(linear(data.gate, whitening.T), dim=1)
    gram = torch.zeros_like(whitening)
    add_gram(gram, whitened)
    gram = gram.cpu() if gram.device.type == "mps" else gram  # which has no eigh
    axes = torch.linalg.eigh(gram).eigenvectors.flip(1).T.to(whitening.device)
    directions = solve_triangular(whitening, axes, upper=False, left=False)
    shifted = directions + (SHIFT - directions @ mean)[:, None] * constant
    return torch.cat([SHIFT * constant, shifted])


def _fit(
    data: TrainingData, rows: Tensor, recall: float, qtype: QuantType | None
) -> tuple[Predictor, float]:
    """Return the predictor with these rows as fc1, and the share of the neurons that it picks."""
    fc1 = _quantizer(qtype, data.hessian)(rows)
    gram, cross, mean = _hidden_moments(data, as_values(fc1))
    fits = solve_in_place(torch.cat([cross, mean[None]]), damped_cholesky(gram, RIDGE))
    to_input, to_one = fits[:-1], fits[-1]
    unexplained = data.hessian - linear(to_input, cross)
    # The floor is for a fit that is exact on so few tokens, and for a dead neuron.
    unexplained.diagonal().add_(1e-3 * data.hessian.diagonal().median())
    errors = torch.linalg.vecdot(linear(data.gate, unexplained), data.gate).clamp_(min=1e-12)
    scores = linear(data.gate, to_input.T).div_(errors.sqrt_()[:, None])

    hidden = linear(data.held_out, as_values(fc1)).relu_()
    ones = (hidden @ to_one).clamp_(min=1e-3)[:, None]
    quantize = _quantizer(qtype, gram)
    fc2: Stored = scores
    # Quantization blurs the scores, so they are raised again after it.
    for _ in range(1 if qtype is None else 3):
        scores -= _threshold(linear(hidden, as_values(fc2)).div_(ones)[data.fired], recall) * to_one
        fc2 = quantize(scores)
    picked = linear(hidden, as_values(fc2)) >= 0
    return {"fc1": fc1, "fc2": fc2}, int(picked.count_nonzero()) / picked.numel()


def _hidden_moments(data: TrainingData, fc1: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the means of hhᵀ, xhᵀ and h, for h = relu(fc1 · x)."""
    rank, columns = fc1.shape
    gram, cross, total = (fc1.new_zeros(*rows, rank) for rows in ((rank,), (columns,), ()))
    for x in _normalized(data.tokens, fc1.device):
        hidden = linear(x, fc1).relu_()
        add_gram(gram, hidden)
        add_cross(cross, x, hidden)
        total += hidden.sum(0)
    count = len(data.tokens)
    return mirrored(gram) / count, cross / count, total / count


def _threshold(scores: Tensor, recall: float) -> float:
    """Return the highest value that this share of the scores reach."""
    missed = int((1 - recall) * len(scores))
    return float(scores.kthvalue(missed + 1).values) if len(scores) else 0.0


def _quantizer(qtype: QuantType | None, hessian: Tensor) -> Callable[[Tensor], Stored]:
    if qtype is None:
        return Tensor.half
    factor = factorize(hessian, qtype, RIDGE)
    return lambda matrix: quantize_gptq(matrix, qtype, factor)

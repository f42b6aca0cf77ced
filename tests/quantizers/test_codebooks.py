"""These tests compare the codebook search with trying every vector that a type can store."""

from itertools import product

import pytest
import torch

from converters.gguf.codebooks import CODEBOOK_QTYPES
from quantizers.kernels.gpu import codebook_search
from quantizers.kernels.search import search_codebook
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from quantizers.qtypes.qtype import d_dmin_by_group
from tests.quantizers.test_methods import layer, loss, with_feedback


def least_losses(book, x, weights):
    """Return the least loss for each row of eight, over all entries, signs and shifts."""
    signs = torch.tensor(list(product((1.0, -1.0), repeat=8))) if book.signs else torch.ones(1, 8)
    signs = signs[signs.prod(1) > 0] if book.signs == "even" else signs
    shifts = torch.tensor([1.0, -1.0] if book.shift else [0.0])
    targets = (x[:, None, None] * signs - shifts[:, None, None]).flatten(1, 2)
    deltas = targets.unflatten(2, (-1, 1, book.size)) - torch.tensor(book.entries)
    return (deltas**2 * weights.view(-1, 1, book.size)).sum(4).amin(3).sum(2).amin(1)


@pytest.mark.parametrize(
    "search", [search_codebook, codebook_search.search_codebook], ids=["cpu", "gpu"]
)
@pytest.mark.parametrize("name", CODEBOOK_QTYPES)
def test_the_search_finds_the_nearest_vector(name, search):
    torch.manual_seed(0)
    book, weights = CODEBOOK_QTYPES[name].codebook, torch.randn(8).exp()
    x = torch.randn(20, 8) * book.rms
    inputs = x[:, None], torch.zeros(8, 8), weights.diag()[None], torch.ones(20, 1, 1)
    codes, errors, _ = search(book, *inputs)
    torch.testing.assert_close(
        x - errors[:, 0], torch.tensor(book.levels)[codes[:, 0].long()] * 1.0
    )
    losses = errors[:, 0] ** 2 @ weights
    torch.testing.assert_close(losses, least_losses(book, x, weights), rtol=0.02, atol=0)


def test_each_vector_is_the_nearest_to_its_optimal_target():
    """The target is optimal given the earlier vectors, with all later columns still free."""
    qtype, (weight, hessian) = CODEBOOK_QTYPES["IQ2_S"], layer(rows=3, columns=256)
    factor = factorize(hessian, qtype, 0.05)
    matrix, order = quantize_gptq(weight, qtype, factor), factor.order
    damped = (hessian + 0.05 * hessian.diagonal().median() * torch.eye(256))[order][:, order]
    steps = (matrix.scales * d_dmin_by_group(qtype, matrix.d_dmin)[..., 0]).repeat_interleave(16, 1)
    weight, values, steps = weight[:, order], matrix.dequantize()[:, order], steps[:, order]
    for start in range(0, 256, 8):
        inverse, vector = damped[start:, start:].double().inverse(), slice(start, start + 8)
        shift = (weight - values)[:, :start] @ damped[:start, start:] @ inverse[:, :8].float()
        targets, weights = weight[:, vector] + shift, inverse[:8, :8].inverse().diagonal().float()
        losses = ((targets - values[:, vector]) / steps[:, vector]) ** 2 @ weights
        least = least_losses(qtype.codebook, targets / steps[:, vector], weights)
        torch.testing.assert_close(losses, least, rtol=0.05, atol=0)


@pytest.mark.parametrize("name", CODEBOOK_QTYPES)
def test_a_large_weight_of_an_outlier_channel_is_not_clipped(name):
    qtype, (weight, hessian) = CODEBOOK_QTYPES[name], layer()
    weight[:, 100], hessian[100, 100] = 0.8, 1000 * hessian.diagonal().median()
    for matrix in (
        quantize_with_search(weight, qtype, hessian.diagonal()),
        with_feedback(weight, qtype, hessian),
    ):
        assert loss(weight, matrix, hessian) < 0.1 * (weight @ hessian * weight).sum()
        assert (matrix.dequantize()[:, 100] - 0.8).abs().mean() < 0.1

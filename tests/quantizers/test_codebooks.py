"""Rounding to a codebook, against trying every vector that it can store."""

from itertools import product

import pytest
import torch

from converters.gguf.codebooks import CODEBOOK_QTYPES
from quantizers.kernels import loops
from quantizers.kernels.gpu import vectors
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from quantizers.qtypes.qtype import d_dmin_by_group
from tests.quantizers.test_methods import layer, loss, with_feedback


def least_losses(book, x, weights):
    """For rows of eight, over all entries under all signs or shifts."""
    signs = torch.tensor(list(product((1.0, -1.0), repeat=8))) if book.signs else torch.ones(1, 8)
    signs = signs[signs.prod(1) > 0] if book.signs == "even" else signs
    shifts = torch.tensor([1.0, -1.0] if book.shift else [0.0])
    aims = (x[:, None, None] * signs - shifts[:, None, None]).flatten(1, 2)
    misses = aims.unflatten(2, (-1, 1, book.size)) - torch.tensor(book.entries)
    return (misses**2 * weights.view(-1, 1, book.size)).sum(4).amin(3).sum(2).amin(1)


@pytest.mark.parametrize("search", [loops.on_codebook, vectors.quantize_vectors])
@pytest.mark.parametrize("name", CODEBOOK_QTYPES)
def test_the_search_finds_the_nearest_vector(name, search):
    torch.manual_seed(0)
    book, weights = CODEBOOK_QTYPES[name].codebook, torch.randn(8).exp()
    x = torch.randn(20, 8) * book.spread
    inputs = x[:, None], torch.zeros(8, 8), weights.diag()[None], torch.ones(20, 1, 1)
    codes, errors, _ = search(book, *inputs)
    torch.testing.assert_close(
        x - errors[:, 0], torch.tensor(book.levels)[codes[:, 0].long()] * 1.0
    )
    found = errors[:, 0] ** 2 @ weights
    torch.testing.assert_close(found, least_losses(book, x, weights), rtol=0.02, atol=0)


def test_each_vector_is_aimed_where_the_hessian_wants_it():
    """Given the vectors before it, with all later columns still free."""
    qtype, (weight, hessian) = CODEBOOK_QTYPES["IQ2_S"], layer(rows=3, columns=256)
    factor = factorize(hessian, qtype, 0.05)
    matrix, order = quantize_gptq(weight, qtype, factor), factor.order
    damped = (hessian + 0.05 * hessian.diagonal().median() * torch.eye(256))[order][:, order]
    steps = (matrix.scales * d_dmin_by_group(qtype, matrix.d_dmin)[..., 0]).repeat_interleave(16, 1)
    weight, values, steps = weight[:, order], matrix.dequantize()[:, order], steps[:, order]
    for at in range(0, 256, 8):
        inverse, own = damped[at:, at:].double().inverse(), slice(at, at + 8)
        pull = (weight - values)[:, :at] @ damped[:at, at:] @ inverse[:, :8].float()
        aims, weights = weight[:, own] + pull, inverse[:8, :8].inverse().diagonal().float()
        found = ((aims - values[:, own]) / steps[:, own]) ** 2 @ weights
        least = least_losses(qtype.codebook, aims / steps[:, own], weights)
        torch.testing.assert_close(found, least, rtol=0.05, atol=0)


@pytest.mark.parametrize("name", CODEBOOK_QTYPES)
def test_a_large_weight_of_a_loud_channel_is_not_clipped(name):
    qtype, (weight, hessian) = CODEBOOK_QTYPES[name], layer()
    weight[:, 100], hessian[100, 100] = 0.8, 1000 * hessian.diagonal().median()
    for matrix in (
        quantize_with_search(weight, qtype, hessian.diagonal()),
        with_feedback(weight, qtype, hessian),
    ):
        assert loss(weight, matrix, hessian) < 0.1 * (weight @ hessian * weight).sum()
        assert (matrix.dequantize()[:, 100] - 0.8).abs().mean() < 0.1

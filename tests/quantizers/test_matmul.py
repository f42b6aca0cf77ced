"""These tests compare int8 matmuls with float64, on inputs with a real model's outliers."""

import pytest
import torch

from fixtures.quantizing import quantize_blocks
from fixtures.sources import open_source
from quantizers.allocation.sensitivity import sensitivities
from quantizers.kernels import matmul
from quantizers.kernels.cpu.int8_matmul import Int8Matrix, int8_gemm, quantize_channels
from quantizers.kernels.hessian import add_cross, gram
from quantizers.kernels.matmul import layer_matmul
from quantizers.methods.gptq import GPTQ
from quantizers.model.names import in_block
from quantizers.qtypes.qtype import as_values, integer_qtype
from tests.quantizers.test_experts import own_logits
from tests.support.engines import kld, random_ids
from tests.support.families import make_family

FEATURES = torch.cpu.get_capabilities()
pytestmark = pytest.mark.skipif(not FEATURES.get("avx2"), reason="int8 matmuls need AVX2")


@pytest.fixture(params=["native", "avx2"], autouse=True)
def cpu_features(request, monkeypatch):
    features = {**FEATURES, "amx_bf16": False} if request.param == "native" else {"avx2": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(matmul, "MIN_INT8_LAYER_SIDE", 0)
    torch.manual_seed(0)


def with_outliers(tokens, channels, dtype):
    """Return heavy-tailed inputs with an outlier and a dead channel, a massive and a zero token."""
    x = torch.randn(tokens, channels) ** 3
    x[:, 3] *= 100
    x[0] *= 1000
    x[:, 4] = x[1] = 0
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [576, 1024])
def test_every_tokens_output_is_near_and_errors_average_out(dtype, columns):
    x, weight = with_outliers(400, columns, dtype), torch.randn(384, columns).to(dtype)
    weight[:, 3] /= 100
    expected = x.double() @ weight.double().T
    int8_matmul = layer_matmul(int8=True)
    found = torch.stack([int8_matmul(x, weight) for _ in range(9)])
    assert found.dtype == dtype and not found[:, 1].any()
    once, mean = (
        ((each - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num()
        for each in (found[0], found.double().mean(0))
    )
    assert 0.005 < once.mean() < 0.025 and once.max() < 0.08
    assert mean.mean() < 0.5 * once.mean()
    assert layer_matmul(int8=False)(x, weight).equal(matmul.linear(x, weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_massive_token_does_not_bury_the_others_in_a_hessian(dtype):
    a, b = with_outliers(1024, 400, dtype), with_outliers(1024, 600, dtype)
    a[0], b[0] = a[0] / 10, b[0] / 10
    add_cross(cross := torch.zeros(400, 600), a, b)
    for found, left in ((cross, a.double()), (gram(b), b.double())):
        sizes = left[1:].norm(dim=0).outer(b[1:].double().norm(dim=0))
        assert ((found - left.T @ b.double()).abs() <= 0.03 * sizes).all()


def test_a_long_matmul_and_its_gradient_are_near():
    x, weight = torch.randn(400, 7000, requires_grad=True), torch.randn(390, 7000)
    grad_output = torch.randn(400, 390)
    found = layer_matmul(int8=True)(x, weight, torch.ones(390))
    (gradient,) = torch.autograd.grad(found, x, grad_output)
    for ours, exact in ((found - 1, x @ weight.T), (gradient, grad_output @ weight)):
        assert 0.005 < (ours - exact).norm() / exact.norm() < 0.025


def test_sums_are_scaled_in_one_order_however_the_kernel_was_compiled():
    codes = quantize_channels(torch.randn(400, 403), torch.ones(400, dtype=torch.bool)).codes
    unit, rows, columns = (
        Int8Matrix(codes, steps) for steps in (torch.ones(403), *torch.rand(2, 403))
    )
    expected = int8_gemm(unit, unit) * rows.steps[:, None] * columns.steps
    assert int8_gemm(rows, columns).equal(expected)


def test_sums_of_steady_channels_do_not_overflow():
    tokens = torch.randn(400).sign().expand(1000, -1).clone()
    tokens[500:, ::2] = 0
    torch.testing.assert_close(gram(tokens), tokens.T @ tokens, rtol=0.02, atol=0)


@pytest.mark.parametrize(("bits", "own_stream"), [(4, True), (5, True), (8, False)])
def test_int8_matmuls_cost_gptq_little_at_any_width(tiny, monkeypatch, bits, own_stream):
    source, sequences = open_source(tiny, "tiny"), random_ids(40 * 64).view(40, 64)
    decoder, klds = source.decoder, []
    qtypes = {name: integer_qtype(bits, 32) for name in decoder.matrices() if in_block(name)}
    floats = {name: source.weight(name) for name in decoder.shapes()}
    for side in (32, 1 << 30):
        monkeypatch.setattr(matmul, "MIN_INT8_SIDE", side)
        inputs = decoder, source.weight, qtypes, sequences[:24]
        found = quantize_blocks(GPTQ.calibrated, *inputs, own_stream=own_stream)
        quantized = floats | {name: as_values(t) for block in found for name, t in block.items()}
        klds.append(
            kld(*(own_logits(decoder, each, sequences[24:]) for each in (floats, quantized)))
        )
    assert klds[0] != klds[1] and klds[0] < 1.15 * klds[1]


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "qwen3.5"])
def test_int8_matmuls_leave_the_sensitivities_as_they_were(tmp_path, monkeypatch, family):
    make_family(tmp_path, family)
    monkeypatch.setattr(matmul, "MIN_INT8_SIDE", 32)
    source, sequences, totals = open_source(tmp_path, "tiny"), random_ids(1024).view(8, 128), []
    for int8 in (True, False):
        arguments = (source.decoder, source.weight, sequences, torch.float32, int)
        found = sensitivities(*arguments, matmul=layer_matmul(int8=int8))
        totals.append(torch.stack([s.rows[1].sum() * s.columns[1].sum() for s in found.values()]))
    assert not totals[0].equal(totals[1])
    torch.testing.assert_close(*totals, rtol=0.3, atol=0)  # Labels and experts are sampled anew.

"""These tests run the quantization methods on tensors, with no file or engine."""

from dataclasses import replace

import gguf
import pytest
import torch

from converters.gguf.blocks import QTYPES
from fixtures.quantizing import quantize_blocks
from fixtures.sources import open_source
from quantizers.kernels import cholesky, matmul
from quantizers.kernels.cholesky import damped_pivots
from quantizers.kernels.hessian import add_gram, mirrored
from quantizers.kernels.search import shortlist_nearest
from quantizers.methods import gptq, method_named
from quantizers.methods.awq import fold
from quantizers.methods.float_layer import run_float_layer
from quantizers.methods.gptq.projections import Hessian, ridge_solve
from quantizers.methods.method import LayerRequest
from quantizers.methods.rtn import rtn
from quantizers.methods.smoothing_scales import channel_scales, column_rms
from quantizers.model.forward import (
    block_weights,
    embed_in_batches,
    final_states,
    in_memory,
    load_block,
    logits,
    run_block,
)
from quantizers.model.names import in_block
from quantizers.model.params import Params
from quantizers.model.sampling import sample
from quantizers.model.state import BlockState
from quantizers.qtypes import error_feedback
from quantizers.qtypes.candidates import candidates, feedback_trials
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_nearest
from quantizers.qtypes.qtype import Quantized, integer_qtype
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import kld, oracle_logits, random_ids
from tests.support.families import make_family

ALL_QTYPES = QTYPES | {
    "int4-asym": integer_qtype(4, 32, symmetric=False),
    "int4-ragged": integer_qtype(4, 96),
    "int4-row": integer_qtype(4, None),
    "int8-row-asym": integer_qtype(8, None, symmetric=False),
}


def layer(rows=40, columns=512):
    """Weights, and the Hessian of correlated inputs of uneven size."""
    torch.manual_seed(0)
    inputs = torch.randn(2000, 48) @ torch.randn(48, columns) + 2 * torch.randn(2000, columns)
    inputs *= torch.randn(columns).mul(0.5).exp()
    return torch.randn(rows, columns) * 0.05, inputs.T @ inputs


def loss(weight, matrix, hessian):
    error = matrix.dequantize() - weight
    return float((error @ hessian * error).sum())


def quantize_all(method, decoder, floats, qtypes, sequences, dtype):
    method = method_named(method).calibrated
    blocks = quantize_blocks(method, decoder, floats.get, qtypes, sequences, dtype)
    return {name: tensor for block in blocks for name, tensor in block.items()}


@torch.no_grad()
def advance(layer, weights, qtypes, exact, quantized):
    """Quantize a layer, and advance the `quantized` stream. Return the new float stream."""
    after, buffer = BlockState(torch.empty_like(exact)), torch.empty(8 * exact.numel())
    observed = run_float_layer(layer, weights, BlockState(exact), after, buffer, hessians=True)
    list(gptq.quantize_layer(observed, [LayerRequest(qtypes, BlockState(quantized))]))
    return after.residual


def with_feedback(weight, qtype, hessian, damping=0.01):
    return quantize_gptq(weight, qtype, factorize(hessian, qtype, damping))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_drift_is_corrected_as_by_a_whole_solve(transposed):
    qtype, (weight, hessian) = replace(integer_qtype(4, 32), transposed=transposed), layer(64, 640)
    drift = 0.02 * torch.randn_like(weight) @ hessian / 20
    target = weight + ridge_solve(drift.clone(), hessian, 0.5)
    factor = factorize(hessian, qtype, 0.5)
    halved = quantize_gptq(weight, qtype, factor, drift)
    whole, none = (quantize_gptq(each, qtype, factor) for each in (target, weight))
    assert loss(target, halved, hessian) == pytest.approx(loss(target, whole, hessian), rel=0.03)
    assert loss(target, halved, hessian) < 0.95 * loss(target, none, hessian)


@pytest.mark.parametrize("name", ALL_QTYPES)
def test_feedback_beats_nearest_rounding(name):
    qtype, (weight, hessian) = ALL_QTYPES[name], layer()
    nearest = rtn(weight, qtype)
    bits = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1] / 32 if qtype.codebook else 0
    most = 1.6 * 2**-bits if bits else 2.5 * 2.0**-qtype.bits
    assert (nearest.dequantize() - weight).norm() < most * weight.norm()
    assert loss(weight, with_feedback(weight, qtype, hessian), hessian) < 0.5 * loss(
        weight, nearest, hessian
    )


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "IQ4_NL"])
def test_the_shortlist_has_the_best_distinct_candidates(name):
    qtype, (group, hessian) = ALL_QTYPES[name], layer(rows=70, columns=32)
    tried = candidates(qtype, group, None, feedback_trials(qtype))
    values = tried.steps[..., None] * torch.tensor(qtype.levels) + tried.bases[..., None]
    errors = (group[:, None, :, None] - values[:, :, None]).abs().amin(-1)
    losses = errors.square() @ hessian.diagonal()
    twice = tried.steps.repeat(1, 2), tried.bases.repeat(1, 2)
    found = shortlist_nearest(qtype.levels, 4, group, hessian.diagonal(), *twice)
    torch.testing.assert_close(losses.gather(1, found), losses.sort().values[:, :4])


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q6_K", "int4-asym", "int4-ragged"])
def test_the_shortlist_loses_little_against_all_candidates(monkeypatch, name):
    qtype, (weight, hessian) = ALL_QTYPES[name], layer(rows=128)
    damped = hessian + 0.5 * hessian.diagonal().median() * torch.eye(len(hessian))
    shortlisted = loss(weight, with_feedback(weight, qtype, hessian, 0.5), damped)
    monkeypatch.setattr(error_feedback, "SHORTLIST", 96)
    assert shortlisted < 1.02 * loss(weight, with_feedback(weight, qtype, hessian, 0.5), damped)


@pytest.mark.usefixtures("no_shortlist")
@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "IQ4_NL", "int4-asym"])
def test_compiled_loop_is_textbook_gptq(name):
    """The paper's form, with the inverse Hessian, one row and one candidate at a time."""
    qtype, (weight, hessian) = ALL_QTYPES[name], layer(rows=5, columns=96)
    order, levels = factorize(hessian, qtype, 0.5).order, torch.tensor(qtype.levels).double()
    damped = hessian.double() + 0.5 * hessian.diagonal().median() * torch.eye(96)
    upper = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)

    def attempt(row, start, step, base):
        row, cost = row.clone(), 0.0
        for j in range(start, start + 32):
            values = step * levels + base
            value = values[(values - row[j]).abs().argmin()]
            error = (row[j] - value) / upper[j, j]
            row[j:] -= error * upper[j, j:]
            cost += float(error**2)
        return cost, row

    expected = torch.empty_like(weight)
    for index, row in enumerate(weight[:, order].double()):
        for start in range(0, 96, 32):
            tried = candidates(qtype, row[start : start + 32].float(), None, feedback_trials(qtype))
            attempts = [attempt(row, start, *c) for c in zip(tried.steps, tried.bases, strict=True)]
            row = min(attempts, key=lambda result: result[0])[1]
        expected[index, order] = row.float()
    torch.testing.assert_close(with_feedback(weight, qtype, hessian, 0.5).dequantize(), expected)


def test_feedback_reaches_past_a_run_of_columns(monkeypatch):
    qtype, (weight, hessian) = QTYPES["Q4_0"], layer(rows=130)
    monkeypatch.setattr(error_feedback, "fast_dtype", lambda _: torch.float32)
    in_runs = with_feedback(weight, qtype, hessian, 0.5)
    monkeypatch.setattr(error_feedback, "BATCH_COLUMNS", 512)
    at_once = with_feedback(weight, qtype, hessian, 0.5)
    assert (in_runs.codes == at_once.codes).all(1).float().mean() > 0.9


def test_factoring_and_solving_by_panels_agree_with_lapack(monkeypatch):
    monkeypatch.setattr(cholesky, "PANEL", 96)
    (rows, hessian), order = layer(), torch.randperm(512)
    damped = hessian[order][:, order].double() + hessian.diagonal().median() * torch.eye(512)
    with torch.no_grad():
        lower = cholesky.damped_cholesky(hessian, 1.0, order)
        solved = cholesky.solve_in_place(rows.clone(), lower)
    torch.testing.assert_close(lower, torch.linalg.cholesky(damped).float(), atol=1e-2, rtol=1e-3)
    torch.testing.assert_close(solved.double() @ damped, rows.double(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("window", [None, 150])
def test_bfloat16_attention_is_the_float32_one(model, window):
    attention, x = replace(model[0].decoder.blocks[0][0], window=window), torch.randn(2, 300, 64)
    weights = block_weights(model[0].weight, 0)
    exact, fast = (
        attention.inner(load_block((attention,), weights, dtype), x.to(dtype), {})
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (fast - exact).norm() < 0.03 * exact.norm()


def test_columns_are_visited_group_by_group():
    factor = factorize(torch.diag(torch.tensor([1.0, 5, 9, 2, 3, 4])), integer_qtype(4, 2), 0.1)
    assert factor.order.tolist() == [2, 3, 1, 0, 5, 4]


def test_groups_of_16_and_32_share_a_factorization_and_keep_their_own_results():
    weight, sums = layer()
    hessian = Hessian(sums, 10_000, torch.ones(len(sums)), shared=True)
    qtypes = [QTYPES[name] for name in ("Q3_K", "Q4_K", "Q6_K")]
    factors = list(map(hessian.factor, qtypes))
    assert all(factor.feedback is factors[0].feedback for factor in factors)
    for qtype, factor in zip(qtypes, factors, strict=True):
        alone = quantize_gptq(weight, qtype, replace(hessian, _factors={}).factor(qtype))
        assert torch.equal(quantize_gptq(weight, qtype, factor).codes, alone.codes)


@pytest.mark.parametrize("tokens", [100, 600])
def test_pivots_are_those_of_the_hessian_however_few_the_tokens(tokens):
    inputs = torch.randn(tokens, 1100, generator=torch.Generator().manual_seed(0))
    inputs[0, [7, 900]] = 300  # massive activations
    hessian = inputs.double().T @ inputs.double()
    order = hessian.diagonal().argsort()
    damped = hessian + 0.2 * hessian.diagonal().median() * torch.eye(1100)
    expected = torch.linalg.cholesky(damped[order][:, order]).diagonal().float()
    pivots = damped_pivots(list(inputs.split(50)), 0.2, order)
    torch.testing.assert_close(pivots, expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("name", ALL_QTYPES)
def test_dead_inputs_and_zero_or_tiny_weights_stay_finite(name):
    qtype, (weight, hessian) = ALL_QTYPES[name], layer(rows=4)
    weight[0], weight[1], weight[2, :300] = 0, 1e-12, 0
    hessian[:100], hessian[:, :100] = 0, 0
    for matrix in (
        rtn(weight, qtype),
        *(with_feedback(weight, qtype, h) for h in (hessian, hessian * 0)),
    ):
        values = matrix.dequantize()
        assert values.isfinite().all()
        assert values[:2].abs().max() < 1e-6


def test_nearest_rounding_picks_the_nearest_level():
    qtype, (weight, _) = QTYPES["IQ4_NL"], layer()
    matrix = quantize_nearest(weight, qtype)
    options = matrix.scales.float().repeat_interleave(32, 1)[..., None] * torch.tensor(qtype.levels)
    least = (options - weight[..., None]).abs().amin(-1)
    torch.testing.assert_close((matrix.dequantize() - weight).abs(), least)


@pytest.mark.parametrize("avoids_mkl", [False, True])
def test_matmuls_are_the_same_by_either_library(monkeypatch, avoids_mkl):
    for module in ("matmul", "hessian"):
        monkeypatch.setattr(f"quantizers.kernels.{module}.avoids_mkl", lambda _: avoids_mkl)
    torch.manual_seed(0)
    tokens, total = torch.randn(100, 600), torch.zeros(600, 600)
    with torch.no_grad():
        add_gram(total, tokens)
    torch.testing.assert_close(mirrored(total), tokens.T @ tokens, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("tokens", [1, 5, 6])
def test_a_few_tokens_take_the_weights_as_they_are_stored(stored, tokens):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(tokens, 1, 77), torch.randn(77, 10).to(stored).T, torch.randn(10)
    weight[9] *= 1e-6  # subnormal in float16
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(matmul.linear(x, weight, bias), exact.float() + bias)
    torch.testing.assert_close(matmul.linear(x, weight)[..., 9] * 1e6, exact[..., 9].float() * 1e6)


def test_bfloat16_hessian_survives_a_huge_token():
    torch.manual_seed(0)
    tokens = torch.randn(1024, 600).bfloat16()
    tokens[0] *= 300
    total = torch.zeros(600, 600)
    add_gram(total, tokens)
    exact = tokens.double().T @ tokens.double()
    assert (mirrored(total) - exact).abs().max() < 0.01 * 1024


@pytest.fixture(scope="module", params=["llama3", "chatglm3"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    oracle = make_checkpoint(folder, request.param, heads=4, kv_heads=2)
    return open_source(folder, "tiny"), oracle


def test_awq_fold_leaves_the_float_block_unchanged(model):
    block, state = model[0].decoder.blocks[0], BlockState(torch.randn(1, 20, 64))
    params = load_block(block, block_weights(model[0].weight, 0), torch.float32)
    expected = run_block(block, params, state).residual
    pairs = [pair for layer in block for pair in layer.scale_pairs() if not pair.consumer_rows]
    assert [pair.producer for pair in pairs] == ["attn_norm", "v", "ffn_norm", "up"]
    for pair in pairs:
        folded = Params(fold(params, pair, torch.randn(len(params[pair.producer])).exp()))
        assert not torch.allclose(folded[pair.consumers[0]], params[pair.consumers[0]])
        found = run_block(block, folded, state).residual
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_calibrated_methods_beat_rtn_on_unseen_ids(model, method, dtype):
    source, decoder, qtype = model[0], model[0].decoder, integer_qtype(4, 32)
    # Trained models have a few outlier channels, which is what both methods exploit.
    outliers = torch.ones(64).index_fill_(0, torch.arange(0, 64, 16), 6.0) / 2
    floats = {
        n: t * outliers if n.endswith("_norm") else t for n, t in source.saved.tensors.items()
    }
    qtypes = {name: qtype for name in decoder.matrices() if in_block(name)}
    calibration, unseen = random_ids(40 * 64).view(40, 64).split([32, 8])

    def predictions(changed):
        values = {n: t.dequantize() if isinstance(t, Quantized) else t for n, t in changed.items()}
        weights = (floats | values).get
        return logits(decoder, weights, final_states(decoder, weights, unseen, lambda: None))

    ours = predictions(quantize_all(method, decoder, floats, qtypes, calibration, dtype))
    nearest = predictions({name: rtn(floats[name], qtype) for name in qtypes})
    assert kld(predictions({}), ours) < 0.8 * kld(predictions({}), nearest)


def test_gptq_shrinks_outlier_channels_and_leaves_the_float_model_unchanged(model):
    source, decoder = model[0], model[0].decoder
    outliers = torch.ones(64).index_fill_(0, torch.tensor(7), 50.0)
    floats = {
        n: t * outliers if n.endswith("_norm") else t for n, t in source.saved.tensors.items()
    }
    sequences = random_ids(4 * 64).view(4, 64)
    smoothed = floats | quantize_all("gptq", decoder, floats, {}, sequences, torch.float32)
    for name in filter(in_block, floats):
        if name.endswith("_norm"):
            factors = smoothed[name] / floats[name]
            assert factors[7] < 0.6 * factors[torch.arange(64) != 7].min()
    before, after = (
        final_states(decoder, w.get, sequences, lambda: None) for w in (floats, smoothed)
    )
    torch.testing.assert_close(after, before, atol=1e-3, rtol=1e-3)


def test_smoothing_grows_small_columns_but_not_without_bound():
    weight = torch.randn(500, 8) * torch.tensor([1, 1, 1, 1, 1, 3, 0.3, 0])
    scales = channel_scales(torch.ones(8), column_rms([weight]))
    assert scales[:5].tolist() == pytest.approx([1] * 5, abs=0.1)
    assert scales[5] < 0.7 < 1.8 < scales[6] < scales[7] < 3
    assert channel_scales(torch.zeros(8), column_rms([0 * weight])).tolist() == [1] * 8


@pytest.mark.parametrize("tied", [False, True])
def test_only_a_head_of_its_own_is_smoothed(model, tied):
    decoder, states = replace(model[0].decoder, tied=tied), torch.randn(300, 64)
    head, norm = torch.randn(100, 64), torch.ones(64).index_fill_(0, torch.tensor(7), 50.0)
    weights, inputs = {decoder.head: head, "final_norm": norm}.get, states * norm
    found = gptq.quantize_head(decoder, weights, QTYPES["Q8_0"], inputs.T @ inputs)
    assert torch.equal(found["final_norm"], norm) == tied
    scores = (states * found["final_norm"]) @ found[decoder.head].dequantize().T
    assert (scores - inputs @ head.T).norm() < 0.01 * scores.norm()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_matmul_widens_a_matrix_of_several_chunks(stored):
    torch.manual_seed(0)
    x = torch.randn(matmul.WIDENING_TOKENS + 1, 1, 2048)
    weight, bias = torch.randn(2100, 2048).to(stored), torch.randn(2100)
    assert weight.numel() > matmul.CHUNK_ELEMENTS
    with torch.no_grad():
        found = matmul.linear(x, weight, bias)
    assert torch.allclose(found.double(), x.double() @ weight.double().T + bias, atol=1e-3)


def test_cold_sampling_is_transformers_greedy_text(model):
    source, oracle = model
    prompts, random = [[5], [7, 8, 9]], torch.Generator().manual_seed(0)
    how = (24, 520, random, torch.float32, lambda: None)
    for prompt, ids in zip(
        prompts,
        sample(source.decoder, source.weight, [(o, 1e-5) for o in prompts], *how),
        strict=True,
    ):
        assert ids[: len(prompt)].tolist() == prompt
        assert torch.equal(
            oracle_logits(oracle, ids).argmax(-1)[len(prompt) - 1 : -1], ids[len(prompt) :]
        )


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_error_of_a_massive_activation_is_not_corrected_at_the_cost_of_the_rest(
    tmp_path, family
):
    make_family(tmp_path, family)
    source = open_source(tmp_path, "tiny")
    decoder, sequences = source.decoder, random_ids(32 * 64).view(32, 64)
    block, weights = decoder.blocks[0], block_weights(source.weight, 0)
    qtypes = {name[2:]: QTYPES["Q8_0"] for name in decoder.matrices() if name.startswith("0.")}
    errors = []
    for length in (30, 3000):
        exact = embed_in_batches(decoder, source.weight, sequences, in_memory).residual
        exact[:, 0] *= length
        quantized = exact.clone()
        quantized[:, 0] *= 0.7
        for layer in block:
            exact = advance(layer, weights, qtypes, exact, quantized)
        errors.append(float((exact - quantized)[:, 1:].norm()))
    assert errors[1] < 3 * errors[0]


def test_a_false_massive_activation_does_not_suppress_the_true_ones(tmp_path):
    make_family(tmp_path, "qwen3")
    source = open_source(tmp_path, "tiny")
    decoder, sequences = source.decoder, random_ids(32 * 64).view(32, 64)
    _, mlp = decoder.blocks[0]
    params = load_block((mlp,), block_weights(source.weight, 0), torch.float32)
    # The first neuron fires on the first channel alone, which only each sequence's first token has.
    for role in mlp.input_projections:
        params[role] = params[role].index_fill(0, torch.tensor(0), 0.0)
        params[role][0, 0] = 5
    exact = embed_in_batches(decoder, source.weight, sequences, in_memory).residual
    exact[..., 0] = 0
    exact[:, 0, 0] = 100
    quantized = exact.clone()
    quantized[0, 9, 0] = 100
    exact = advance(mlp, params.get, {"down": QTYPES["Q8_0"]}, exact, quantized)
    assert exact[:, 0].norm(dim=1).min() > 50 * exact.norm(dim=2).median()
    assert (exact - quantized)[:, 0].norm() < 0.2 * exact[:, 0].norm()

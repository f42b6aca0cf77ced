"""Bit allocation estimates what each matrix costs, and chooses types by that."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from converters.gguf.blocks import QTYPES
from fixtures.sources import open_source
from quantizers.allocation import knapsack
from quantizers.allocation.corrections import correction
from quantizers.allocation.estimates import matrix_klds
from quantizers.allocation.knapsack import cheapest_fraction, cheapest_within, time_penalty
from quantizers.allocation.sensitivity import DAMPING, _TokenSums, sensitivities
from quantizers.methods.awq import AWQ
from quantizers.methods.gptq import GPTQ
from quantizers.methods.rtn import RTN, rtn
from quantizers.model.decoder import with_layers
from quantizers.model.forward import final_states, logits
from quantizers.model.layers import Layer
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.qtype import integer_qtype
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import kld, random_ids


@pytest.mark.parametrize("family", ["llama2", "chatglm3"])
def test_estimates_predict_the_kld_of_quantizing_one_matrix(tmp_path, family):
    make_checkpoint(tmp_path, family, heads=4, kv_heads=2)
    source, sequences = open_source(tmp_path, "tiny"), random_ids(32 * 32).view(32, 32)
    decoder, qtype = source.decoder, integer_qtype(6, 32)
    found = sensitivities(decoder, source.weight, sequences, torch.float32, lambda: None)

    def predictions(changed):
        weights = (source.saved.tensors | changed).get
        return logits(decoder, weights, final_states(decoder, weights, sequences, lambda: None))

    for name in ("embedding", "0.q", "0.v", "0.o", "0.gate", "1.up", "1.down", "head"):
        weight = source.weight(name)
        (estimate,) = matrix_klds(weight, [qtype], found[name], RTN)
        measured = kld(predictions({}), predictions({name: rtn(weight, qtype).dequantize()}))
        assert measured == pytest.approx(estimate, rel=0.35), name


def test_the_estimate_for_gptq_knows_what_feedback_corrects():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 32) @ torch.randn(32, 256) + 2 * torch.randn(2000, 256)
    weight, qtype = torch.randn(64, 256), integer_qtype(5, 32)
    sums = _TokenSums([weight], smoothed=False)
    sums.add(inputs, {"w": torch.ones(2000, 64)})
    sensitivity = sums.sensitivities()["w"]
    quantized = quantize_gptq(weight, qtype, factorize(inputs.T @ inputs, qtype, DAMPING))
    measured = float((inputs @ (quantized.dequantize() - weight).T).square().sum()) / (2 * 2000)
    (with_feedback,), (without,) = (
        matrix_klds(weight, [qtype], sensitivity, method) for method in (GPTQ, AWQ)
    )
    assert measured < with_feedback < 0.5 * without


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K"])
def test_the_estimate_includes_the_engines_int8_inputs(name):
    torch.manual_seed(0)
    inputs, weight, qtype = torch.randn(500, 512), torch.randn(64, 512), QTYPES[name]
    inputs[:, 3] *= 200
    weight[:, 3] = 0
    sums = _TokenSums([weight], smoothed=False)
    sums.add(inputs, {"w": torch.ones(500, 64)})
    (estimate,) = matrix_klds(weight, [qtype], sums.sensitivities()["w"], RTN)
    int8_inputs = rtn(inputs, integer_qtype(8, qtype.super_block or 32)).dequantize()
    errors = int8_inputs @ rtn(weight, qtype).dequantize().T - inputs @ weight.T
    assert estimate == pytest.approx(float(errors.square().sum()) / (2 * 500), rel=0.2)


def test_a_correction_is_for_feedback_alone():
    torch.manual_seed(0)
    weight, qtype = torch.randn(64, 256), integer_qtype(4, 32)
    sums = _TokenSums([weight], smoothed=False)
    sums.add(torch.randn(500, 256), {"w": torch.ones(500, 64)})
    sensitivity = sums.sensitivities()["w"]

    def estimate(method, correction):
        return matrix_klds(weight, [qtype], sensitivity, method, correction)[0]

    assert estimate(GPTQ, 2) == pytest.approx(2 * estimate(GPTQ, 1), rel=0.02)
    assert estimate(RTN, 2) == estimate(RTN, 1)


def test_corrections_go_by_role_and_depth_and_fade_out_for_narrow_models(tiny):
    narrow = open_source(tiny, "tiny").decoder
    wide = with_layers(replace(narrow, blocks=narrow.blocks[:1] * 32), Layer, hidden=4096)
    names = ("0.up", "18.up", "18.shared_up", "18.down#3", "18.q")
    first, middle, shared, down, q = (correction(wide, name) for name in names)
    assert first < q < middle == shared < down
    faded = [correction(narrow, name) for name in ("0.up", "1.down", "head", "1.q")]
    assert faded[0] == faded[1] == faded[2] > faded[3]


def test_the_time_penalty_buys_speed_only_while_it_is_cheap():
    # The slow option is 1% to 5 times better. Either fits.
    costs = [[fast, 1.0] for fast in torch.logspace(0.005, 0.7, 40).tolist()]
    sizes, times = [[4, 5]] * 40, [[1.0, 2.0]] * 40

    def time_within(max_time):
        price = time_penalty(costs, sizes, times, 200, max_time, 1.0)
        priced = torch.tensor(costs) + price * torch.tensor(times)
        return sum(times[0][pick] for pick in cheapest_within(priced.tolist(), sizes, 200))

    assert [time_within(most) for most in (80, 75, 70)] == [80, 75, 70]
    assert 65 <= time_within(40) < 70


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_finds_the_best_mix_and_never_overflows(seed, monkeypatch):
    draw = random.Random(seed)
    sizes = [[draw.randint(10, 99) for _ in range(draw.randint(1, 4))] for _ in range(5)]
    costs = [[draw.random() / size for size in options] for options in sizes]
    budget = draw.randint(sum(map(min, sizes)), sum(map(max, sizes)) + 5)

    def total(values, picks):
        return sum(options[pick] for options, pick in zip(values, picks, strict=True))

    mixes = itertools.product(*(range(len(options)) for options in sizes))
    best = min((m for m in mixes if total(sizes, m) <= budget), key=lambda m: total(costs, m))
    assert cheapest_within(costs, sizes, budget) == list(best)
    monkeypatch.setattr(knapsack, "CELLS", 8)
    assert total(sizes, cheapest_within(costs, sizes, budget)) <= budget


def test_the_cheapest_matrices_fill_the_ratio():
    costs, sizes = {"a": 9.0, "b": 1.0, "c": 8.0, "d": 3.0}, {"a": 10, "b": 40, "c": 40, "d": 10}
    assert cheapest_fraction(costs, sizes, 0.8) == {"b", "c"}
    assert cheapest_fraction(costs, sizes, 0.6) == {"a", "b", "d"}
    assert cheapest_fraction(costs, sizes, 0.9) == {"b", "c", "d"}

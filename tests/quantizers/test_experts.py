"""The methods and the estimates treat each expert by the tokens that are routed to it."""

from dataclasses import replace

import pytest
import torch

from fixtures.quantizing import quantize_blocks
from fixtures.sources import open_source
from quantizers.allocation.estimates import matrix_klds
from quantizers.allocation.sensitivity import sensitivities
from quantizers.methods import method_named
from quantizers.methods.routing import expert_tokens
from quantizers.methods.rtn import rtn
from quantizers.model.decoder import with_layers
from quantizers.model.forward import final_states, logits
from quantizers.model.layers import Layer, MoE
from quantizers.model.names import in_block, unsliced
from quantizers.qtypes import error_feedback
from quantizers.qtypes.qtype import as_values, integer_qtype, stack_rows
from tests.support.checkpoints import resave
from tests.support.engines import as_slices, build, failed_checks, kld, random_ids
from tests.support.families import make_family
from tests.support.mock_gpu import CUDA, MockGpu, plug_in

QTYPE = integer_qtype(4, 32)
SEQUENCES = random_ids(32 * 64).view(32, 64)


def model_of(folder, family, **changes):
    make_family(folder, family, **changes)
    source = open_source(folder, "tiny")
    return source.decoder, {name: source.weight(name) for name in source.decoder.shapes()}


def own_logits(decoder, stacks, sequences):
    weights = as_slices(decoder, stacks)
    return logits(decoder, weights, final_states(decoder, weights, sequences, int))


def test_an_expert_has_its_own_tokens_and_then_the_nearest():
    probs = torch.tensor([[0.6, 0.3, 0.1], [0.5, 0.1, 0.4], [0.9, 0.06, 0.04], [0.2, 0.7, 0.1]])
    weights = (probs == probs.amax(1, keepdim=True)).float()
    busy, rare, idle = expert_tokens(probs, weights, minimum=2)
    assert (busy.indices.tolist(), busy.routed) == ([0, 1, 2], 3)
    assert (rare.indices.tolist(), rare.weights.tolist()) == ([3, 0], [[1.0], [0.5]])
    assert (idle.indices.tolist(), idle.routed) == ([1, 0], 0)


@pytest.mark.parametrize("name", ["gptq", "awq"])
def test_an_expert_that_no_token_chose_is_quantized_soundly(tmp_path, name):
    decoder, floats = model_of(tmp_path, "mixtral", num_hidden_layers=1)
    # One channel is always positive, and the router holds it against the first expert.
    floats["embedding"] = floats["embedding"].index_fill(1, torch.tensor(0), 1.0)
    floats["0.o"] = floats["0.o"].index_fill(0, torch.tensor(0), 0.0)
    shunning = floats | {"0.router": floats["0.router"].clone()}
    shunning["0.router"][0, 0] = -40.0
    method, weights = method_named(name).calibrated, as_slices(decoder, shunning)
    qtypes = {f"0.{role}": QTYPE for role in ("gate", "up", "down")}
    quantized = dict(next(quantize_blocks(method, decoder, weights, qtypes, SEQUENCES)))

    # On another text it is the first choice.
    favouring = floats | {"0.router": shunning["0.router"].clone()}
    quantized["0.router"] = quantized["0.router"].clone()
    for router in (favouring["0.router"], quantized["0.router"]):
        router[0, 0] *= -1
    plain = {role: rtn(floats[role], QTYPE) for role in qtypes}
    expected, found, nearest = (
        own_logits(decoder, favouring | changed, SEQUENCES.flip(1))
        for changed in ({}, quantized, plain)
    )
    assert 0 < kld(expected, found) < 1.1 * kld(expected, nearest)


def test_a_residual_scale_is_repaired_as_if_it_were_part_of_the_weights(tmp_path):
    scaled, floats = model_of(tmp_path, "granite-moe", residual_multiplier=0.25)
    outputs = {name: floats[name] / 4 for name in floats if name.endswith((".o", ".down"))}
    folded = with_layers(scaled, Layer, residual_scale=1.0)
    qtypes = {name: QTYPE for name in scaled.matrices() if in_block(name)}

    def last_down(decoder, stacks):
        method, weights = method_named("gptq").calibrated, as_slices(decoder, stacks)
        *_, last, _ = quantize_blocks(method, decoder, weights, qtypes, SEQUENCES)
        return last["1.down"].codes

    same = last_down(scaled, floats) == last_down(folded, floats | outputs)
    assert same.float().mean() > 0.99


def one_by_one(quantize_rows):
    """Stand in for Triton's kernel, whose interpreter is too slow for a whole layer."""

    def quantize(weight, qtype, factor, drift):
        if weight.ndim == 2:
            return quantize_rows(weight, qtype, factor, drift)
        quantize.batches += 1
        tensors = {name: t for name, t in vars(factor).items() if isinstance(t, torch.Tensor)}
        factors = (replace(factor, **{n: t[i] for n, t in tensors.items()}) for i in range(99))
        return stack_rows([quantize_rows(w, qtype, next(factors), None) for w in weight])

    quantize.batches = 0
    return quantize


@pytest.mark.parametrize("own_stream", [True, False])
@pytest.mark.parametrize("roles", [("gate", "up", "down"), ("gate",)])
@pytest.mark.usefixtures("no_shortlist")
def test_experts_lose_as_little_in_batches_on_a_gpu(tmp_path, monkeypatch, own_stream, roles):
    decoder, floats = model_of(tmp_path, "qwen3.5-moe", num_experts=8)
    for index in range(len(decoder.blocks)):  # so that the experts need padding
        floats[f"{index}.router"] = floats[f"{index}.router"] * torch.linspace(0, 2, 8)[:, None]
    weights, method = as_slices(decoder, floats), method_named("gptq").calibrated
    qtypes = {name: QTYPE for name in decoder.matrices() if name.endswith(roles)}
    expected = own_logits(decoder, floats, SEQUENCES)

    def quantized(weights):
        blocks = quantize_blocks(method, decoder, weights, qtypes, SEQUENCES, own_stream=own_stream)
        return {name: as_values(t).cpu() for block in blocks for name, t in block.items()}

    alone = quantized(weights)
    plug_in(monkeypatch)
    monkeypatch.setattr("quantizers.methods.gptq.experts.uses_triton", lambda _: True)
    monkeypatch.setattr("quantizers.model.layers.moe.MAX_BATCH_TOKENS", 2048)
    monkeypatch.setattr(error_feedback, "_quantize_rows", one_by_one(error_feedback._quantize_rows))
    with MockGpu():
        together = quantized(lambda name: weights(name).to(CUDA))
    assert error_feedback._quantize_rows.batches >= 2 * len(roles) * len(decoder.blocks)
    losses = [kld(expected, own_logits(decoder, floats | q, SEQUENCES)) for q in (alone, together)]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma2", "granite", "granite-moe"])
def test_estimates_are_near_what_quantization_costs(tmp_path, family):
    decoder, floats = model_of(tmp_path, family, tie_word_embeddings=False)
    weights, qtype = as_slices(decoder, floats), integer_qtype(5, 32)
    found = sensitivities(decoder, weights, SEQUENCES, torch.float32, int)
    expected, method = own_logits(decoder, floats, SEQUENCES), method_named("rtn")
    # From the last experts on, errors change no later choice of experts.
    last = f"{len(decoder.blocks) - 1}."
    for name in decoder.matrices():
        routed_later = decoder.layers(MoE) and not name.endswith(("gate", "up", "down", "head"))
        if (name.startswith(last) or not in_block(name)) and not routed_later:
            slices = [each for each in found if unsliced(each) == name]
            estimate = sum(matrix_klds(weights(p), [qtype], found[p], method)[0] for p in slices)
            changed = floats | {name: rtn(floats[name], qtype)}
            assert 0.4 < estimate / kld(expected, own_logits(decoder, changed, SEQUENCES)) < 2, name


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_and_dead_experts_in_bfloat16_stay_what_they_were(
    tmp_path, monkeypatch, cache, dtype
):
    monkeypatch.setattr("pipelines.inputs.model.fast_dtype", lambda _: dtype)
    make_family(tmp_path / "source", "qwen3-moe")
    factors = {"1": 0.1, "2": 1e-8}

    def shrunk(saved):
        numbers = {name: name.partition("experts.")[2][:1] for name in saved}
        return {name: (t * factors.get(numbers[name], 1)).bfloat16() for name, t in saved.items()}

    resave(tmp_path / "source", shrunk)
    targets = {"t": {"format": "gguf", "type": "Q4_0"}}
    record = build(tmp_path / "source", tmp_path, targets, validate=True)["targets"]["t"]
    assert failed_checks(record) == {}

"""Learned scales are folded into a quantized matrix, and have the right gradients."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from quantizers.distillation import training
from quantizers.distillation.adam import Adam
from quantizers.distillation.guard import objection
from quantizers.distillation.scales import (
    as_weights,
    differentiable,
    scale_shapes,
    scaled,
)
from quantizers.kernels.matmul import layer_matmul, linear
from quantizers.methods.rtn import rtn
from quantizers.model.forward import final_states, in_memory, logits
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import as_values, integer_qtype
from tests.quantizers.test_experts import SEQUENCES, model_of
from tests.quantizers.test_methods import ALL_QTYPES, layer
from tests.support.engines import kld

QTYPES = ALL_QTYPES | {"transposed": replace(ALL_QTYPES["Q4_0"], transposed=True)}


def quantized_with_scale(name):
    weight, qtype = layer(64)[0], QTYPES[name]
    decoder = SimpleNamespace(shapes=lambda: {"0.w": weight.shape}, projections=lambda: {"0.w"})
    return rtn(weight, qtype), torch.zeros(scale_shapes(decoder, {"0.w": qtype})["0.w"])


@pytest.mark.parametrize("name", QTYPES)
def test_a_learned_scale_multiplies_its_weights_and_keeps_the_codes(name):
    quantized, scale = quantized_with_scale(name)
    scale[3, -1] = math.log(2)
    result, expected = scaled(quantized, scale), as_values(quantized)
    stored = expected.T if quantized.qtype.transposed else expected
    span = quantized.qtype.super_block or quantized.qtype.stored.width(stored.shape[1])
    stored[3, (scale.shape[1] - 1) * span :] *= 2
    assert result.codes.equal(quantized.codes) and result.scales.dtype == torch.float16
    assert as_values(result).equal(expected)


@pytest.mark.parametrize("name", QTYPES)
def test_a_scales_gradient_is_what_doubling_it_adds_to_a_linear_loss(name):
    quantized, scale = quantized_with_scale(name)
    slopes, doubled = torch.randn(64, 512), torch.rand(scale.shape) < 0.5
    change = as_values(scaled(quantized, doubled * math.log(2))) - as_values(quantized)
    differentiable(quantized, scale.requires_grad_(), torch.float32).backward(slopes)
    assert float(scale.grad[doubled].sum()) == pytest.approx(float((change * slopes).sum()), 1e-3)


def test_an_int8_matmul_has_the_gradient_of_its_weights():
    torch.manual_seed(0)
    x, slopes, weight = torch.randn(500, 768), torch.randn(500, 800), torch.randn(800, 768)
    layer_matmul(int8=True)(x, weight.requires_grad_()).backward(slopes)
    assert (weight.grad - slopes.T @ x).norm() < 0.04 * weight.grad.norm()


def test_adam_moves_a_row_only_in_the_steps_that_give_it_a_gradient():
    torch.manual_seed(0)
    ours, grads = Adam({"w": (2, 3, 1)}, in_memory), torch.randn(6, 2, 3, 1)
    grads[[0, 2, 5], 1] = 0
    for grad in grads:
        ours.step("w", grad, 0.1)
    for row in range(2):
        expected = torch.zeros(3, 1)
        theirs = torch.optim.Adam([expected], 0.1, betas=(0.8, 0.99))
        for expected.grad in (grad for grad in grads[:, row] if grad.any()):
            theirs.step()
        torch.testing.assert_close(ours.values["w"][row], expected)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ((0.8, 0.8, 0.9, 0.9), None),
        ((0.8, 0.8, 1.005, 1.005), None),  # This is within the noise.
        ((0.5, 0.5, 1.1, 1.1), "it is worse on code"),
        ((0.995,) * 4, "it gains under 1%"),
        ((0.5, 0.5, 0.5, math.nan), "it diverged"),
    ],
)
def test_a_result_is_kept_only_if_it_gains_and_no_kind_of_text_loses(factors, expected):
    torch.manual_seed(0)
    before, noise = 1 + torch.rand(4, 255), 0.3 * torch.randn(4, 255)
    after = before * torch.tensor(factors)[:, None] + noise - noise.mean(1, keepdim=True)
    assert objection(before, after, ["prose", "prose", "code", "code"]) == expected


def test_only_few_bits_gain_and_float_matrices_do_not_count(tmp_path):
    decoder, _ = model_of(tmp_path, "qwen2")
    assert training.can_gain(decoder, {"0.down": integer_qtype(4, 32)})
    assert not training.can_gain(decoder, {"0.down": integer_qtype(5, 32)})
    assert not training.can_gain(decoder, {"embedding": integer_qtype(2, 32)})


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma2", "granite", "qwen2"])
def test_the_gradients_are_the_slopes_of_the_kld(tmp_path, family):
    decoder, floats = model_of(tmp_path, family)
    qtypes, ids = dict.fromkeys(decoder.matrices(), integer_qtype(4, 32)), SEQUENCES[:2]
    quantized = floats | {name: rtn(floats[name], qtype) for name, qtype in qtypes.items()}
    values = {name: as_values(each) for name, each in quantized.items()}

    def weights(tensors):
        return as_weights(decoder, tensors.__getitem__, torch.float32)

    def own_logits(tensors):
        return logits(decoder, weights(tensors), final_states(decoder, weights(tensors), ids, int))

    targets, expected = final_states(decoder, weights(floats), ids, int), own_logits(floats)
    heads = (floats[decoder.head], values[decoder.head])
    loss_grad = partial(training.kld_grad, decoder, *heads, linear, targets)
    scales = {name: torch.zeros(shape) for name, shape in scale_shapes(decoder, qtypes).items()}
    checkpoints = BlockState(torch.empty(len(decoder.blocks), *targets.shape))
    arguments = scales, ids, loss_grad, torch.float32, checkpoints
    found = dict(training.gradients(decoder, quantized.__getitem__, *arguments))
    assert found.keys() == scales.keys() >= {"0.down", "final_norm"}
    for name in (name for name in scales if name.startswith(("0.", "final"))):
        # The step is small, or a token would go to another expert.
        signs = found[name].sign()
        move = 1e-4 * (signs if signs.ndim == 1 else signs[..., 0].repeat_interleave(32, 1))
        up, down = (
            kld(expected, own_logits(values | {name: values[name] * (1 + side * move)}))
            for side in (1, -1)
        )
        slope = float(found[name].abs().sum()) / ids.numel()
        assert (up - down) / 2e-4 == pytest.approx(slope, rel=0.05, abs=2e-4), name

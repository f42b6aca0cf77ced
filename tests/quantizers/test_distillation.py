"""Learned scales are folded into a quantized matrix, and have the right gradients."""

from functools import partial

import pytest
import torch

from quantizers.distillation import training
from quantizers.distillation.scales import as_weights, initial_scales, with_scales
from quantizers.kernels.matmul import linear
from quantizers.methods.rtn import rtn
from quantizers.model.forward import final_states, logits
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import as_values, integer_qtype
from tests.quantizers.test_experts import SEQUENCES, model_of
from tests.quantizers.test_methods import ALL_QTYPES, layer
from tests.support.engines import kld


@pytest.mark.parametrize(
    "name", [name for name, qtype in ALL_QTYPES.items() if not qtype.transposed]
)
def test_a_learned_scale_multiplies_its_row_and_keeps_the_codes(name):
    quantized = rtn(layer()[0], ALL_QTYPES[name])
    scale = torch.linspace(0.8, 1.2, len(quantized.codes))
    scaled = with_scales(lambda _: quantized, {"w": scale})("w")
    expected = as_values(quantized) * scale[:, None]
    assert scaled.codes.equal(quantized.codes) and scaled.scales.dtype == torch.float16
    assert (as_values(scaled) - expected).norm() < 0.003 * expected.norm()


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
    loss_grad = partial(training._kld_grad, decoder, *heads, linear, targets)
    scales = initial_scales(decoder, qtypes)
    checkpoints = BlockState(torch.empty(len(decoder.blocks), *targets.shape))
    found = training.gradients(
        decoder, weights(quantized), scales, ids, loss_grad, torch.float32, checkpoints
    )
    assert found.keys() == scales.keys()
    for name in (name for name in scales if name.startswith(("0.", "final"))):
        # The step is small, or a token would go to another expert.
        move = 1e-4 * found[name].sign().view(-1, *[1] * (values[name].ndim - 1))
        up, down = (
            kld(expected, own_logits(values | {name: values[name] * (1 + side * move)}))
            for side in (1, -1)
        )
        slope = float(found[name].abs().sum()) / ids.numel()
        assert (up - down) / 2e-4 == pytest.approx(slope, rel=0.05, abs=2e-4), name

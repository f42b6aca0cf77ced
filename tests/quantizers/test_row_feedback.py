"""The query and key projections get error feedback between their rows."""

from functools import partial

import pytest
import torch

from fixtures.sources import open_source
from quantizers.methods.gptq import row_feedback
from quantizers.methods.gptq.row_feedback import estimate_row_hessians, quantize_by_heads
from quantizers.methods.rtn import rtn
from quantizers.model.forward import block_weights, load_block
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import integer_qtype
from tests.support.checkpoints import make_checkpoint

NEAREST = partial(rtn, qtype=integer_qtype(4, 32))


def cost(weight, quantized, hessians):
    error = (quantized.dequantize() - weight).view(len(hessians), -1, weight.shape[1])
    return float((hessians @ error * error).sum())


@pytest.mark.parametrize("size", [32, 20, 5])
def test_later_rows_compensate_for_earlier_ones(size):
    torch.manual_seed(0)
    directions, weight = torch.randn(3, size, 1 + size // 10), torch.randn(3 * size, 128)
    hessians = directions @ directions.mT + 0.02 * torch.eye(size)
    ours = cost(weight, quantize_by_heads(weight, hessians, NEAREST), hessians)
    assert ours < 0.5 * cost(weight, NEAREST(weight), hessians)


@pytest.mark.parametrize("scale", [1.0, 0.0, float("nan")])
def test_rows_that_cannot_help_each_other_are_quantized_alone_and_keep_their_places(scale):
    torch.manual_seed(0)
    weight, hessians = torch.randn(32, 64), torch.diag_embed(torch.rand(2, 16)) * scale
    assert quantize_by_heads(weight, hessians, NEAREST).codes.equal(NEAREST(weight).codes)


@pytest.mark.parametrize("role", ["q", "k"])
def test_the_hessians_predict_what_an_error_does_to_the_stream(tmp_path, monkeypatch, role):
    make_checkpoint(tmp_path, "llama3", heads=4, kv_heads=2)
    source = open_source(tmp_path, "tiny")
    attention, state = source.decoder.blocks[0][0], BlockState(torch.randn(64, 64, 64))
    params = load_block((attention,), block_weights(source.weight, 0), torch.float32)
    params["v"] = params["v"] * torch.linspace(0.1, 3, len(params["v"]))[:, None]
    params["attn_norm"] = torch.ones(64)
    monkeypatch.setattr(row_feedback, "SAMPLED_TOKENS", 64 * 64)
    hessians = estimate_row_hessians(attention, params, state)[role]
    for head in (0, -1):
        error = torch.zeros_like(params[role]).view(len(hessians), -1, 64)
        error[head].normal_(std=1e-3)
        changed = params.replace({role: params[role] + error.flatten(0, 1)})
        moved = attention.forward(changed, state).output - attention.forward(params, state).output
        predicted = float((hessians @ error * error).sum())  # the inputs are white
        assert float(moved.square().sum()) == pytest.approx(predicted, rel=0.25)

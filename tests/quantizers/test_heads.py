"""Feedback along the rows of q and k."""

from functools import partial

import pytest
import torch

from fixtures.sources import open_source
from quantizers.methods.gptq import heads
from quantizers.methods.gptq.heads import head_metrics, round_by_heads
from quantizers.methods.rtn import rtn
from quantizers.model.forward import ATTENTION, block_weights, load_block
from quantizers.qtypes.qtype import integer_qtype
from tests.support.checkpoints import make_checkpoint

NEAREST = partial(rtn, qtype=integer_qtype(4, 32))


def cost(weight, rounded, metrics):
    error = (rounded.dequantize() - weight).view(len(metrics), -1, weight.shape[1])
    return float((metrics @ error * error).sum())


@pytest.mark.parametrize("size", [32, 20, 5])
def test_later_rows_make_up_for_earlier_ones(size):
    torch.manual_seed(0)
    directions, weight = torch.randn(3, size, 1 + size // 10), torch.randn(3 * size, 128)
    metrics = directions @ directions.mT + 0.02 * torch.eye(size)
    ours = cost(weight, round_by_heads(weight, metrics, NEAREST), metrics)
    assert ours < 0.5 * cost(weight, NEAREST(weight), metrics)


@pytest.mark.parametrize("scale", [1.0, 0.0, float("nan")])
def test_rows_that_cannot_help_each_other_are_rounded_alone_and_keep_their_places(scale):
    torch.manual_seed(0)
    weight, metrics = torch.randn(32, 64), torch.diag_embed(torch.rand(2, 16)) * scale
    assert round_by_heads(weight, metrics, NEAREST).codes.equal(NEAREST(weight).codes)


@pytest.mark.parametrize("part", ["q", "k"])
def test_the_metrics_predict_what_an_error_does_to_the_stream(tmp_path, monkeypatch, part):
    make_checkpoint(tmp_path, "llama3", heads=4, kv_heads=2)
    source = open_source(tmp_path, "tiny")
    spec, stream = source.decoder.typical, torch.randn(64, 64, 64)
    block = load_block(spec, block_weights(source.weight, 0), torch.float32)
    block["v"] = block["v"] * torch.linspace(0.1, 3, len(block["v"]))[:, None]
    block["attn_norm"] = torch.ones(64)
    monkeypatch.setattr(heads, "SAMPLED_TOKENS", stream.shape[:2].numel())
    metrics = head_metrics(spec, block, stream)[part]
    for head in (0, -1):
        error = torch.zeros_like(block[part]).view(len(metrics), -1, 64)
        error[head].normal_(std=1e-3)
        changed = block | {part: block[part] + error.flatten(0, 1)}
        moved = ATTENTION.run(spec, changed, stream) - ATTENTION.run(spec, block, stream)
        predicted = float((metrics @ error * error).sum())  # the inputs are white
        assert float(moved.square().sum()) == pytest.approx(predicted, rel=0.25)

"""`--device cuda`, without a card: its loops against the compiled ones, and where tensors lie."""

import pytest
import torch

import pipelines
from quantizers.grids.candidates import search_trials
from quantizers.grids.nearest import round_nearest
from tests.quantizers.test_rounding import ALL_GRIDS, layer, loss, with_feedback
from tests.support.card import CUDA, Card
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import LITTLE_TEXT, failed_checks
from tests.support.families import CONFIGS, make_family


def test_the_pretended_card_refuses_what_a_real_one_would():
    with Card():
        there, here = torch.ones(2, device=CUDA), torch.ones(2)
        assert (there + here.to(there)).cpu().numpy().tolist() == [2, 2]
        for mistake in (lambda: there + here, lambda: here[there.long()], (2 * there).numpy):
            with pytest.raises((RuntimeError, TypeError), match="card"):
                mistake()


@pytest.mark.parametrize("name", ALL_GRIDS)
def test_the_cards_loops_round_as_the_compiled_ones(name, monkeypatch):
    monkeypatch.setattr("quantizers.grids.feedback.fast_dtype", lambda _: torch.float32)
    grid, (weight, hessian) = ALL_GRIDS[name], layer()
    weight[0] = 0

    def both(weight, hessian):
        nearest = round_nearest(weight, grid, search_trials(grid), hessian.diagonal())
        return nearest, with_feedback(weight, grid, hessian, 0.5)

    with Card():
        batched = both(weight.to(CUDA), hessian.to(CUDA))
    for found, expected in zip(batched, both(weight, hessian), strict=True):
        assert not found.codes.is_cpu
        # A near tie may fall the other way, and then the rest of its row differs too.
        assert (found.dequantize() == expected.dequantize()).all(1).float().mean() >= 0.9
        assert loss(weight, found, hessian) == pytest.approx(loss(weight, expected, hessian), 0.02)


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize("family", ["phi3", "chatglm3", "qwen3.5-moe"])
def test_a_build_on_the_card_is_as_good_as_one_on_the_cpu(tmp_path, monkeypatch, family):
    (make_family if family in CONFIGS else make_checkpoint)(tmp_path / "source", family)
    targets = {
        "mix": {"format": "gguf", "size": "6bpw"},
        "awq": {"format": "onnx", "type": "int4", "method": "awq"},
    }
    if family in CONFIGS:
        targets["awq"] |= {"format": "gguf", "type": "Q4_1"}
    recipe = {"source": str(tmp_path / "source"), "targets": targets}
    recipe |= {"calibration": LITTLE_TEXT, "validation": LITTLE_TEXT}
    expected = pipelines.build(recipe, tmp_path / "cpu")["targets"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    with Card():
        found = pipelines.build(recipe, tmp_path / "cuda", device="cuda")["targets"]
    for name, record in found.items():
        assert failed_checks(record) == {}
        assert record["calibration"]["device"] == "cuda"
        assert record["kld"] == pytest.approx(expected[name]["kld"], rel=0.25)


@pytest.mark.parametrize(("device", "cure"), [("cuda", "--device cpu"), ("tpu", "cpu or cuda")])
def test_an_absent_device_is_refused_before_any_download(tmp_path, monkeypatch, device, cure):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delattr("pipelines.inputs.model.fetch_outline")
    with pytest.raises(pipelines.InputError, match=cure):
        pipelines.build("smollm2-135m", tmp_path, device=device)

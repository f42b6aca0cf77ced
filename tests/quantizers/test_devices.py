"""These tests cover `--device` on a mock GPU: its kernels' results, and where tensors are kept."""

from itertools import cycle

import pytest
import torch

import pipelines
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.recipe.reading import load_recipe
from quantizers.qtypes.candidates import rtn_search
from quantizers.qtypes.nearest import quantize_nearest
from tests.quantizers.test_methods import ALL_QTYPES, layer, loss, with_feedback
from tests.support.apple import MPS, MockAppleGpu, plug_in_apple
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import LITTLE_TEXT, failed_checks
from tests.support.families import CONFIGS, make_family
from tests.support.mock_gpu import CUDA, MockGpu, plug_in


def test_the_mock_gpu_refuses_what_a_real_one_would():
    with MockGpu():
        on_gpu, on_cpu = torch.ones(2, device=CUDA), torch.ones(2)
        assert (on_gpu + on_cpu.to(on_gpu)).cpu().numpy().tolist() == [2, 2]
        for mistake in (lambda: on_gpu + on_cpu, lambda: on_cpu[on_gpu.long()], (2 * on_gpu).numpy):
            with pytest.raises((RuntimeError, TypeError), match="GPU"):
                mistake()


def test_the_mock_apple_gpu_lacks_what_a_real_one_does(monkeypatch):
    plug_in_apple(monkeypatch)
    with MockAppleGpu():
        on_gpu = torch.eye(2, device=MPS)
        assert (on_gpu @ on_gpu).cpu().double().trace() == 2
        for mistake in (on_gpu.double, lambda: torch.ones(2).double().to(MPS), on_gpu.to_mkldnn):
            with pytest.raises((NotImplementedError, TypeError), match="Apple"):
                mistake()


@pytest.mark.parametrize("name", ALL_QTYPES)
@pytest.mark.usefixtures("no_shortlist")
def test_the_gpu_searches_quantize_as_the_cpu_kernels_do(name, monkeypatch):
    plug_in(monkeypatch)
    monkeypatch.setattr("quantizers.qtypes.error_feedback.fast_dtype", lambda _: torch.float32)
    qtype, (weight, hessian) = ALL_QTYPES[name], layer()
    weight[0] = 0

    def quantize_both_ways(weight, hessian):
        nearest = quantize_nearest(weight, qtype, rtn_search(qtype), hessian.diagonal())
        return nearest, with_feedback(weight, qtype, hessian, 0.5)

    with MockGpu():
        on_gpu = quantize_both_ways(weight.to(CUDA), hessian.to(CUDA))
    for found, expected in zip(on_gpu, quantize_both_ways(weight, hessian), strict=True):
        assert not found.codes.is_cpu
        # A near tie may fall the other way, and then the rest of its row differs too.
        equal_rows = (found.dequantize() == expected.dequantize()).all(1).float().mean()
        assert equal_rows >= (
            0.5 if qtype.codebook else 0.9
        )  # The CPU truncates a codebook's costs.
        assert loss(weight, found, hessian) == pytest.approx(loss(weight, expected, hessian), 0.02)


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize(
    ("family", "free"), [("phi3", [80]), ("chatglm3", [0]), ("qwen3.5-moe", [80, 0])]
)
@pytest.mark.slow
def test_a_build_on_the_gpu_is_as_good_as_one_on_the_cpu(tmp_path, monkeypatch, family, free):
    (make_family if family in CONFIGS else make_checkpoint)(tmp_path / "source", family)
    targets = {
        "mix": {"format": "gguf", "size": "6bpw"},
        "awq": {"format": "onnx", "type": "int4", "method": "awq"},
    }
    if family in CONFIGS:
        targets["awq"] |= {"format": "gguf", "type": "Q4_1"}
    recipe = {"source": str(tmp_path / "source"), "targets": targets}
    # One token that goes to another expert would sway a shorter text's score.
    recipe |= {"calibration": LITTLE_TEXT, "validation": {"samples": 16, "context": 64}}
    expected = pipelines.build(recipe, tmp_path / "cpu", device="cpu")["targets"]
    plug_in(monkeypatch, cycle(each << 30 for each in free).__next__)
    with MockGpu():
        found = pipelines.build(recipe, tmp_path / "cuda", device="cuda")["targets"]
    for name, record in found.items():
        assert failed_checks(record) == {}
        assert record["calibration"]["device"] == "cuda"
        assert record["kld"] == pytest.approx(expected[name]["kld"], rel=0.25)


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize("family", ["qwen3", "qwen3.5-moe"])
@pytest.mark.slow
def test_a_build_needs_nothing_that_apples_gpu_lacks(tmp_path, monkeypatch, family):
    make_family(tmp_path / "source", family)
    targets = {"mix": {"format": "gguf", "size": "6bpw"}}
    if family == "qwen3":
        targets["awq"] = {"format": "gguf", "type": "Q4_1", "method": "awq", "effort": "best"}
    recipe = {"source": str(tmp_path / "source"), "targets": targets}
    recipe |= {"calibration": LITTLE_TEXT, "validation": LITTLE_TEXT}
    plug_in_apple(monkeypatch)
    with MockAppleGpu():
        found = pipelines.build(recipe, tmp_path / "out", device="mps")["targets"]
    for record in found.values():
        assert failed_checks(record) == {}
        assert record["calibration"]["device"] == "mps"


def test_codebooks_need_nothing_that_apples_gpu_lacks(monkeypatch):
    plug_in_apple(monkeypatch)
    qtype, (weight, hessian) = ALL_QTYPES["IQ2_XS"], layer()
    with MockAppleGpu():
        found = with_feedback(weight.to(MPS), qtype, hessian.to(MPS), 0.5)
    expected = with_feedback(weight, qtype, hessian, 0.5)
    assert loss(weight, found, hessian) == pytest.approx(loss(weight, expected, hessian), 0.02)


@pytest.mark.usefixtures("no_children", "cache")
@pytest.mark.slow
def test_weights_and_activations_stay_on_a_gpu_with_enough_memory(tmp_path, monkeypatch):
    make_family(tmp_path / "source", "qwen3", hidden_size=256, intermediate_size=1024)
    monkeypatch.setattr("pipelines.building.calibration.built_in_ids", lambda *_: [])
    recipe = {"source": str(tmp_path / "source"), "calibration": {"samples": 32, "context": 32}}
    recipe["targets"] = {"t": {"format": "gguf", "size": "9bpw"}}
    size, moved = (tmp_path / "source" / "model.safetensors").stat().st_size, {}
    for free in (80 << 30, 0):
        plug_in(monkeypatch, lambda free=free: free)
        with MockGpu() as gpu:
            folder = tmp_path / str(free)
            pipelines.build(recipe, folder / "out", device="cuda", cache=folder, validate=False)
        moved[free] = gpu.moved_bytes / size
    assert 1 < moved[80 << 30] < 10 < moved[0]


@pytest.mark.parametrize(
    ("free", "capability", "expected"),
    [(8, (8, 6), "cuda"), (2, (8, 6), "cpu"), (8, (6, 1), "cpu")],
)
def test_a_gpu_is_chosen_if_it_can_do_the_work(
    tiny, tmp_path, monkeypatch, free, capability, expected
):
    plug_in(monkeypatch, lambda: free << 30, capability)
    _, recipe = load_recipe("smollm2-135m", tiny, {"validation.samples": 1})
    plan = preflight(recipe, Request(tmp_path))
    assert plan.device == plan.model.device.type == expected


@pytest.mark.parametrize(
    ("device", "advice"),
    [("cuda", "--device cpu"), ("mps", "--device cpu"), ("tpu", "cuda or mps")],
)
def test_an_absent_device_is_refused_before_any_download(tmp_path, monkeypatch, device, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delattr("pipelines.inputs.model.fetch_metadata")
    with pytest.raises(pipelines.InputError, match=advice):
        pipelines.build("smollm2-135m", tmp_path, device=device)

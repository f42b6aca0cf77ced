"""These tests hold a real NVIDIA GPU against the CPU. `make test-gpu` runs them."""

import pytest
import torch

import pipelines
from quantizers.kernels.search import uses_triton
from quantizers.qtypes.device_check import device_fault
from quantizers.qtypes.error_feedback import can_batch, factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from tests.quantizers.test_methods import ALL_QTYPES, layer, loss
from tests.support.engines import LITTLE_TEXT, failed_checks
from tests.support.families import make_family

CUDA = torch.device("cuda")


def test_the_gpu_passes_the_check_before_a_build():
    assert uses_triton(CUDA)
    assert device_fault(CUDA) is None


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("name", ALL_QTYPES)
def test_a_matrix_loses_what_it_does_on_the_cpu(monkeypatch, name, triton):
    monkeypatch.setattr("quantizers.kernels.search._triton_failed", not triton)
    qtype, (weight, hessian) = ALL_QTYPES[name], layer(250, 1024)
    weight[0] = 0

    def losses(device):
        rows, sums = weight.to(device), hessian.to(device)
        by_gptq = quantize_gptq(rows, qtype, factorize(sums, qtype, 0.5))
        by_nearest = quantize_with_search(rows, qtype, sums.diagonal())
        return loss(rows, by_gptq, sums), loss(rows, by_nearest, sums.diagonal().diag())

    found = losses(CUDA)
    assert found == pytest.approx(losses("cpu"), rel=0.02)
    assert found == losses(CUDA)  # A race between threads would make two runs differ.


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_S"])
def test_a_batch_of_experts_loses_what_each_does_alone(name):
    qtype, (weight, hessian) = ALL_QTYPES[name], (each.to(CUDA) for each in layer(512, 1024))
    weights, hessians = weight.view(2, 256, -1), torch.stack([hessian, hessian.flip(0, 1)])
    assert can_batch(qtype, 1024)
    together = quantize_gptq(weights, qtype, factorize(hessians, qtype, 0.5))
    for index, (rows, sums) in enumerate(zip(weights, hessians, strict=True)):
        alone = quantize_gptq(rows, qtype, factorize(sums, qtype, 0.5))
        own = together.rows(slice(256 * index, 256 * (index + 1)))
        assert loss(rows, own, sums) == pytest.approx(loss(rows, alone, sums), rel=0.01)


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "granite-moe", "qwen3.5-moe"])
def test_a_build_scores_as_the_cpus_does_and_repeats_its_bytes(tmp_path, family):
    make_family(tmp_path / "source", family)
    targets = {
        "mix": {"format": "gguf", "size": "6bpw"},
        "awq": {"format": "gguf", "type": "Q4_1", "method": "awq"},
        "best": {"format": "gguf", "type": "Q4_0", "effort": "best"},
    }
    recipe = {"source": str(tmp_path / "source"), "targets": targets, "calibration": LITTLE_TEXT}
    recipe["validation"] = {"samples": 16, "context": 64}

    def build(name, device):
        folder = tmp_path / name
        return pipelines.build(recipe, folder, device=device, cache=tmp_path / f"{name}-cache")

    found, again, expected = build("first", "cuda"), build("again", "cuda"), build("cpu", "cpu")
    for name, record in found["targets"].items():
        assert failed_checks(record) == {}
        assert record["calibration"]["device"] == "cuda"
        assert record["kld"] == pytest.approx(expected["targets"][name]["kld"], rel=0.25)
        assert record["files"] == again["targets"][name]["files"]

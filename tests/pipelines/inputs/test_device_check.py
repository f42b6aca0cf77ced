"""A GPU is checked before a build uses it, and it also runs validation's reference."""

import pytest
import torch

from converters.errors import InputError
from pipelines.building.scan import float_model
from pipelines.inputs.model import open_model
from pipelines.recipe.sections import SourceSettings, Validation
from pipelines.validation.reference import scoring_text, source_reference
from quantizers.kernels import search
from quantizers.qtypes import device_check
from tests.support.mock_gpu import CUDA, MockGpu, plug_in


@pytest.fixture
def open_on(tiny, tmp_path):
    def opened(device, **options):
        with MockGpu():
            return open_model(SourceSettings(path=str(tiny)), device, tmp_path, **options)

    return opened


def raising(*_, **__):
    raise RuntimeError("no kernel image\nis available")


def test_a_sound_gpu_passes_in_silence(open_on, monkeypatch, capsys):
    plug_in(monkeypatch, checked=True)
    assert open_on("auto").device == CUDA
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("kernel", "broken", "message"),
    [
        ("scalar_search._table_indices", lambda _, x: x.int() * 0, "int4 gave .* the CPU's loss"),
        ("scalar_search.search_nearest", raising, "RuntimeError: no kernel image is available"),
        ("codebook_search._nearest_vector", lambda _, __, x, ___: x.sign(), "a codebook type gave"),
    ],
)
def test_a_faulty_gpu_is_refused_if_it_was_asked_for(open_on, monkeypatch, kernel, broken, message):
    plug_in(monkeypatch, checked=True)
    monkeypatch.setattr(f"quantizers.kernels.gpu.{kernel}", broken)
    with pytest.raises(InputError, match=f"{message}.*Use --device cpu"):
        open_on("cuda")


def test_auto_leaves_a_faulty_gpu_for_the_cpu(open_on, monkeypatch, capsys):
    plug_in(monkeypatch, checked=True)
    monkeypatch.setattr("quantizers.kernels.gpu.scalar_search.search_gptq", raising)
    assert open_on("auto", plan_only=True).device == CUDA  # A plan runs nothing on the GPU.
    assert float_model(open_on("auto")).cache_key == float_model(open_on("cpu")).cache_key
    assert "Going on with the CPU" in capsys.readouterr().err


def test_the_gpu_goes_on_without_a_faulty_triton(open_on, monkeypatch, capsys):
    pytest.importorskip("triton")
    plug_in(monkeypatch, triton=True, checked=True)
    monkeypatch.setattr(device_check, "QTYPES", {"int4": device_check.QTYPES["int4"]})
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", raising)
    with_triton = float_model(open_on("cuda", plan_only=True)).cache_key
    model = open_on("cuda")
    assert "Triton's kernels failed a check" in capsys.readouterr().err
    assert model.device == CUDA and not search.uses_triton(CUDA)
    assert float_model(model).cache_key != with_triton


class Matmuls(MockGpu):
    """This records the dtype and the precision of each layer's matmul on the GPU."""

    seen = frozenset()

    def compute(self, function, args, kwargs):
        if function.__name__ == "linear":
            self.seen |= {(args[0].dtype, torch.backends.cuda.matmul.fp32_precision)}
        return super().compute(function, args, kwargs)


@pytest.fixture
def tf32_allowed():
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    yield
    settings.fp32_precision = before


@pytest.mark.usefixtures("tf32_allowed")
@pytest.mark.parametrize(("free", "seen"), [(80 << 30, {(torch.float32, "ieee")}), (0, set())])
def test_the_reference_runs_in_true_float32_on_a_gpu_if_it_fits(open_on, monkeypatch, free, seen):
    on_cpu = open_on("cpu")
    text = scoring_text(on_cpu.source, Validation(samples=2, context=32))
    expected = source_reference(on_cpu, text)
    plug_in(monkeypatch, lambda: free)
    with Matmuls() as gpu:
        found = source_reference(open_on("cuda"), text)
    assert gpu.seen == seen
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert found.states.is_cpu
    torch.testing.assert_close(found.logits(1), expected.logits(1))
    assert found.perplexity == pytest.approx(expected.perplexity)

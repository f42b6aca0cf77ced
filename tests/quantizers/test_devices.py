"""`--device`, without a card: its loops against the compiled ones, and where tensors lie."""

import os
import subprocess
import sys
from itertools import cycle

import pytest
import torch

import pipelines
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.recipe.reading import load_recipe
from quantizers.kernels import loops
from quantizers.qtypes.candidates import candidates, feedback_trials, search_trials
from quantizers.qtypes.error_feedback import factorize
from quantizers.qtypes.nearest import quantize_nearest
from tests.quantizers.test_methods import ALL_QTYPES, layer, loss, with_feedback
from tests.support.apple import MPS, MockAppleGpu, plug_in_apple
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import LITTLE_TEXT, failed_checks
from tests.support.families import CONFIGS, make_family
from tests.support.mock_gpu import CUDA, MockGpu, plug_in


def test_the_pretended_card_refuses_what_a_real_one_would():
    with MockGpu():
        there, here = torch.ones(2, device=CUDA), torch.ones(2)
        assert (there + here.to(there)).cpu().numpy().tolist() == [2, 2]
        for mistake in (lambda: there + here, lambda: here[there.long()], (2 * there).numpy):
            with pytest.raises((RuntimeError, TypeError), match="card"):
                mistake()


def test_the_pretended_apple_gpu_lacks_what_a_real_one_does(monkeypatch):
    plug_in_apple(monkeypatch)
    with MockAppleGpu():
        there = torch.eye(2, device=MPS)
        assert (there @ there).cpu().double().trace() == 2
        for mistake in (there.double, lambda: torch.ones(2).double().to(MPS), there.to_mkldnn):
            with pytest.raises((NotImplementedError, TypeError), match="Apple"):
                mistake()


@pytest.mark.parametrize("name", ALL_QTYPES)
def test_the_cards_loops_round_as_the_compiled_ones(name, monkeypatch):
    plug_in(monkeypatch)
    monkeypatch.setattr("quantizers.qtypes.error_feedback.fast_dtype", lambda _: torch.float32)
    qtype, (weight, hessian) = ALL_QTYPES[name], layer()
    weight[0] = 0

    def both(weight, hessian):
        nearest = quantize_nearest(weight, qtype, search_trials(qtype), hessian.diagonal())
        return nearest, with_feedback(weight, qtype, hessian, 0.5)

    with MockGpu():
        batched = both(weight.to(CUDA), hessian.to(CUDA))
    for found, expected in zip(batched, both(weight, hessian), strict=True):
        assert not found.codes.is_cpu
        # A near tie may fall the other way, and then the rest of its row differs too.
        alike = (found.dequantize() == expected.dequantize()).all(1).float().mean()
        assert alike >= (0.5 if qtype.codebook else 0.9)  # whose compiled costs are cut short
        assert loss(weight, found, hessian) == pytest.approx(loss(weight, expected, hessian), 0.02)


FUSED = [(name, 32) for name, qtype in ALL_QTYPES.items() if not qtype.codebook]


@pytest.mark.parametrize(("name", "width"), [*FUSED, ("Q4_0", 24)])
def test_the_fused_kernels_round_as_the_compiled_ones(name, width):
    pytest.importorskip("triton")
    from quantizers.kernels.gpu import fused

    qtype, (weight, hessian) = ALL_QTYPES[name], layer()
    groups = weight[:5, : 2 * width].reshape(5, 2, width).clone()
    groups[0] = 0
    d_dmin = (
        torch.full((5, 2, 2), float(groups.std()) / 2**qtype.bits / 4)
        if qtype.super_block
        else None
    )
    tried = candidates(qtype, groups, d_dmin, feedback_trials(qtype))
    factor = factorize(hessian[:width, :width], qtype, 0.5)
    tables = loops._tables_on(torch.device("cpu"), qtype.levels)

    alone = groups, torch.rand(2, width), tried.steps, tried.bases
    together = groups[:, 0], groups[:, 1] / 20, factor.coupling.T, factor.costs
    together += tried.steps[:, 0], tried.bases[:, 0]
    found = *fused.quantize_nearest(*tables, *alone), *fused.quantize_gptq(*tables, *together)
    expected = *loops.nearest(qtype.levels, *alone), *loops.with_feedback(qtype.levels, *together)
    # Not the choices themselves, since several candidates may be alike.
    for index in (0, 2, 3):
        torch.testing.assert_close(found[index], expected[index])
    for index, steps in ((1, tried.steps), (4, tried.steps[:, 0])):
        ours, theirs = (steps.gather(-1, each[index][..., None]) for each in (found, expected))
        assert ours.equal(theirs)


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from quantizers.kernels.gpu import fused

kinds = {"table": "*u8", "codes": "*u8", "choices": "*i64", "low": "fp32", "high": "fp32"}
kinds |= dict.fromkeys(("count", "trials", "width", "row_groups"), "i32")
tile = dict(zip(("tall", "deep", "wide"), fused.tile_shape(96, 32)))
kinds |= dict.fromkeys(tile, "constexpr")
for kernel in (fused.nearest_kernel, fused.feedback_kernel):
    signature = {name: kinds.get(name, "*fp32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, tile)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


def test_the_fused_kernels_compile_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILING], env=environment, check=True)


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize(
    ("family", "free"), [("phi3", [80]), ("chatglm3", [0]), ("qwen3.5-moe", [80, 0])]
)
def test_a_build_on_the_card_is_as_good_as_one_on_the_cpu(tmp_path, monkeypatch, family, free):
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
def test_weights_and_activations_stay_on_a_card_that_has_room(tmp_path, monkeypatch):
    make_family(tmp_path / "source", "qwen3", hidden_size=256, intermediate_size=1024)
    monkeypatch.setattr("pipelines.building.calibration.built_in_ids", lambda *_: [])
    recipe = {"source": str(tmp_path / "source"), "calibration": {"samples": 32, "context": 32}}
    recipe["targets"] = {"t": {"format": "gguf", "size": "9bpw"}}
    size, moved = (tmp_path / "source" / "model.safetensors").stat().st_size, {}
    for free in (80 << 30, 0):
        plug_in(monkeypatch, lambda free=free: free)
        with MockGpu() as card:
            place = tmp_path / str(free)
            pipelines.build(recipe, place / "out", device="cuda", cache=place, validate=False)
        moved[free] = card.moved_bytes / size
    assert 1 < moved[80 << 30] < 10 < moved[0]


@pytest.mark.parametrize(
    ("free", "capability", "expected"),
    [(8, (8, 6), "cuda"), (2, (8, 6), "cpu"), (8, (6, 1), "cpu")],
)
def test_a_card_is_taken_if_it_can_do_the_work(
    tiny, tmp_path, monkeypatch, free, capability, expected
):
    plug_in(monkeypatch, lambda: free << 30, capability)
    _, recipe = load_recipe("smollm2-135m", tiny, {"validation.samples": 1})
    plan = preflight(recipe, Request(tmp_path))
    assert plan.device == plan.model.device.type == expected


@pytest.mark.parametrize(
    ("device", "cure"), [("cuda", "--device cpu"), ("mps", "--device cpu"), ("tpu", "cuda or mps")]
)
def test_an_absent_device_is_refused_before_any_download(tmp_path, monkeypatch, device, cure):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delattr("pipelines.inputs.model.fetch_outline")
    with pytest.raises(pipelines.InputError, match=cure):
        pipelines.build("smollm2-135m", tmp_path, device=device)

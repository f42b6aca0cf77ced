"""These tests cover targets with `effort: best`."""

import pytest
import torch

import pipelines
from pipelines import InputError
from pipelines.building.calibration import calibration_sequences, distillation_data
from pipelines.inputs.texts import text_sequences
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.quantizing import distillation
from pipelines.recipe.sections import Recipe
from pipelines.validation.reference import scoring_text
from tests.support.checkpoints import TEXTS
from tests.support.engines import build, failed_checks
from tests.support.families import make_family
from tests.support.mock_gpu import MockGpu, plug_in

pytestmark = pytest.mark.usefixtures("no_children")

BEST = {"format": "gguf", "type": "Q4_0", "effort": "best"}
TWO_ROUNDS = {"samples": 32, "context": 64}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr("quantizers.distillation.training.STEP_TOKENS", 128)
    monkeypatch.setattr("quantizers.distillation.training.ROUND_STEPS", 8)


def distilled(source, output, **options):
    return build(source, output, {"t": BEST}, calibration=TWO_ROUNDS, **options)["targets"]["t"]


@pytest.fixture
def scale_error(cache, monkeypatch):
    """Give the quantized model an error that learned scales can correct."""

    def distill(model, config, tensors, data):
        scales = {"final_norm": torch.full((model.decoder.hidden,), 1.06)}
        return distillation.distill(model, config, distillation.with_scales(tensors, scales), data)

    monkeypatch.setattr("pipelines.building.builder.distill", distill)


@pytest.mark.usefixtures("scale_error")
@pytest.mark.parametrize(
    "target",
    [
        BEST,
        {"format": "onnx", "type": "int4", "symmetric": False, "method": "awq", "effort": "BEST"},
        {"format": "openvino", "type": "int4", "ratio": 0.8, "effort": "best"},
    ],
)
def test_the_engine_measures_the_kld_of_the_kept_round(tiny, tmp_path, monkeypatch, target):
    # Held out on the validation text, so that the two scores can be compared.
    monkeypatch.setattr(
        "pipelines.planning.preflight.held_out_text",
        lambda source, recipe, _: scoring_text(source, recipe.validation),
    )
    monkeypatch.setattr("quantizers.distillation.training.LEARNING_RATE", 0.015)
    validation = {"samples": 8, "context": 64, "engine_precision": "f32"}
    sections = {"calibration": TWO_ROUNDS, "validation": validation}
    record = build(tiny, tmp_path, {"t": target}, True, **sections)["targets"]["t"]
    before, *rounds = record["tuning"]["klds"]
    assert failed_checks(record) == {}
    assert len(rounds) == 2 and (kept := record["tuning"]["kld"]) in rounds
    assert abs(record["kld"] - kept) < abs(record["kld"] - before)


def test_a_round_that_improves_little_is_not_kept():
    assert distillation._best([1.0, 0.995, 1.2]) == 1.0
    assert distillation._best([1.0, 0.995, 0.9, 0.899]) == 0.9


@pytest.mark.usefixtures("scale_error")
@pytest.mark.parametrize("family", ["gemma3", "qwen3.5-moe"])
def test_other_norms_and_experts_are_still_the_sources(tmp_path, family):
    make_family(tmp_path / "source", family)
    record = distilled(tmp_path / "source", tmp_path / "out", validate=True)
    assert failed_checks(record) == {}


@pytest.mark.usefixtures("cache")
def test_rounds_that_raise_the_kld_leave_the_default_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("quantizers.distillation.training.LEARNING_RATE", 3.0)
    targets = {"t": BEST, "plain": BEST | {"effort": "default"}}
    records = build(tiny, tmp_path, targets, calibration=TWO_ROUNDS)["targets"]
    before, *rounds = records["t"]["tuning"]["klds"]
    assert before < min(rounds) and "tuning" not in records["plain"]
    assert records["t"]["files"]["model-Q4_0.gguf"] == records["plain"]["files"]["model-Q4_0.gguf"]


@pytest.mark.usefixtures("scale_error")
def test_it_resumes_after_a_round_to_the_same_bytes(tiny, tmp_path, monkeypatch):
    expected, real, calls = distilled(tiny, tmp_path / "a"), distillation.train_scales, []

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(distillation, "train_scales", stopping)
    with pytest.raises(KeyboardInterrupt):
        distilled(tiny, tmp_path / "b")
    resumed = distilled(tiny, tmp_path / "b")
    assert len(calls) == 3
    assert (resumed["files"], resumed["tuning"]) == (expected["files"], expected["tuning"])


@pytest.mark.usefixtures("scale_error")
@pytest.mark.parametrize("free", [80 << 30, 0])
def test_it_runs_on_the_gpu(tiny, tmp_path, monkeypatch, free):
    recipe = {"source": str(tiny), "calibration": TWO_ROUNDS, "targets": {"t": BEST}}
    recipe["validation"] = {"samples": 8, "context": 64}
    plug_in(monkeypatch, lambda: free)
    with MockGpu():
        record = pipelines.build(recipe, tmp_path, device="cuda", validate=False)["targets"]["t"]
    before, *rounds = record["tuning"]["klds"]
    assert min(rounds) < before


def plan_for(source, output, target=BEST, **sections):
    recipe = {"source": {"path": str(source)}, "targets": {"t": target}} | sections
    return preflight(Recipe.model_validate(recipe), Request(output))


def rows(sequences):
    return sorted(sequences.tolist())


@pytest.mark.parametrize("samples", [4, 10])
def test_it_trains_on_the_text_after_the_calibration_and_held_out_parts(tiny, tmp_path, samples):
    text = str(TEXTS / "prose.txt")
    validation = {"text": str(TEXTS / "code.txt"), "samples": 2}
    plan = plan_for(
        tiny, tmp_path, calibration={"text": text, "samples": samples}, validation=validation
    )
    every = text_sequences(text, plan.model.source.tokenizer, 1, 512, most=2 * samples + 2)
    unused = torch.cat([every[:samples], every[samples + 2 :]])
    assert (len(unused) < 2 * samples) == (samples == 10)
    assert plan.held_out_set.sequences.equal(every[samples : samples + 2])
    data = distillation_data(plan, plan.jobs[0], plan.text_split.calibration)
    assert rows(data.training) == rows(unused[-samples:])


def test_the_built_in_text_has_other_sequences_to_train_on(tiny, tmp_path):
    plan = plan_for(tiny, tmp_path)
    calibration = calibration_sequences(plan, plan.jobs[0])
    both = torch.cat([calibration, distillation_data(plan, plan.jobs[0], calibration).training])
    assert len(both.unique(dim=0)) == 2 * len(calibration)


@pytest.mark.parametrize(
    "target",
    [BEST | {"method": "rtn"}, BEST | {"format": "openvino", "type": "int4", "method": "nncf"}],
)
def test_a_method_that_reads_no_text_of_ours_is_refused(tiny, tmp_path, target):
    with pytest.raises(InputError, match="effort: best does not go with method"):
        build(tiny, tmp_path, {"t": target})


def test_a_float_type_ignores_it(tiny, tmp_path):
    assert plan_for(tiny, tmp_path, BEST | {"type": "f16", "method": "rtn"}).held_out_set is None

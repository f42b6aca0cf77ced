"""These tests cover targets with `effort: best`."""

import pytest
import torch

import pipelines
from pipelines import InputError
from pipelines.building.calibration import calibration_sequences, distillation_data
from pipelines.building.staleness import inputs_hash
from pipelines.inputs.texts import text_sequences
from pipelines.planning.duration import building_seconds
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.quantizing import distillation
from pipelines.recipe.sections import Recipe
from pipelines.validation.reference import scoring_text
from quantizers.model.forward import final_states
from tests.support.checkpoints import TEXTS
from tests.support.engines import build, failed_checks
from tests.support.families import make_family
from tests.support.mock_gpu import MockGpu, plug_in

pytestmark = pytest.mark.usefixtures("no_children")

BEST = {"format": "gguf", "type": "Q4_0", "effort": "best"}
SIXTEEN_STEPS = {"samples": 8, "context": 64}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr("quantizers.distillation.training.STEP_TOKENS", 128)


def distilled(source, output, **options):
    return build(source, output, {"t": BEST}, calibration=SIXTEEN_STEPS, **options)["targets"]["t"]


@pytest.fixture
def scale_error(cache, monkeypatch):
    """Give the quantized model an error that learned scales can correct."""

    def distill(model, config, tensors, data):
        scales = {"final_norm": torch.full((model.decoder.hidden,), 0.06)}
        return distillation.distill(model, config, distillation.with_scales(tensors, scales), data)

    monkeypatch.setattr("pipelines.building.builder.distill", distill)


@pytest.mark.usefixtures("scale_error")
@pytest.mark.parametrize(
    "target",
    [
        BEST,
        {"format": "onnx", "type": "int4", "symmetric": False, "method": "awq", "effort": "BEST"},
        {"format": "openvino", "type": "int4", "ratio": 0.95, "effort": "best"},
    ],
)
def test_the_engine_measures_the_kld_of_the_kept_scales(tiny, tmp_path, monkeypatch, target):
    # Held out on the validation text, so that the two scores can be compared.
    monkeypatch.setattr(
        "pipelines.planning.preflight.held_out_text",
        lambda source, recipe, _: scoring_text(source, recipe.validation),
    )
    monkeypatch.setattr("quantizers.distillation.training.LEARNING_RATE", 0.008)
    validation = {"samples": 8, "context": 64, "engine_precision": "f32"}
    sections = {"calibration": SIXTEEN_STEPS, "validation": validation}
    record = build(tiny, tmp_path, {"t": target}, True, **sections)["targets"]["t"]
    before, after = record["tuning"]["klds"]
    assert failed_checks(record) == {}
    assert record["tuning"]["kld"] == after and record["tuning"]["tokens"] == 2048
    assert abs(record["kld"] - after) < abs(record["kld"] - before)


@pytest.mark.usefixtures("scale_error")
@pytest.mark.parametrize("family", ["gemma3", "qwen3.5-moe"])
def test_other_norms_and_experts_are_still_the_sources(tmp_path, family):
    make_family(tmp_path / "source", family)
    record = distilled(tmp_path / "source", tmp_path / "out", validate=True)
    assert failed_checks(record) == {}


@pytest.mark.usefixtures("cache")
def test_training_that_raises_the_kld_leaves_the_default_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("quantizers.distillation.training.LEARNING_RATE", 0.3)
    targets = {"t": BEST, "plain": BEST | {"effort": "default"}}
    records = build(tiny, tmp_path, targets, calibration=SIXTEEN_STEPS)["targets"]
    before, after = records["t"]["tuning"]["klds"]
    assert records["t"]["tuning"]["kld"] == before < after and "tuning" not in records["plain"]
    assert records["t"]["files"]["model-Q4_0.gguf"] == records["plain"]["files"]["model-Q4_0.gguf"]


@pytest.mark.usefixtures("scale_error")
def test_it_resumes_after_a_step_to_the_same_bytes(tiny, tmp_path, monkeypatch):
    expected, real, calls = distilled(tiny, tmp_path / "a"), distillation.train_step, []

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(distillation, "STATE_SECONDS", 0)
    monkeypatch.setattr(distillation, "train_step", stopping)
    with pytest.raises(KeyboardInterrupt):
        distilled(tiny, tmp_path / "b")
    resumed = distilled(tiny, tmp_path / "b")
    assert len(calls) == 17
    assert (resumed["files"], resumed["tuning"]) == (expected["files"], expected["tuning"])


@pytest.mark.usefixtures("scale_error")
@pytest.mark.parametrize("free", [80 << 30, 0])
@pytest.mark.slow
def test_it_runs_on_the_gpu(tiny, tmp_path, monkeypatch, free):
    recipe = {"source": str(tiny), "calibration": SIXTEEN_STEPS, "targets": {"t": BEST}}
    recipe["validation"] = {"samples": 8, "context": 64}
    plug_in(monkeypatch, lambda: free)
    with MockGpu():
        record = pipelines.build(recipe, tmp_path, device="cuda", validate=False)["targets"]["t"]
    before, after = record["tuning"]["klds"]
    assert after < before


def plan_for(source, output, target=BEST, **sections):
    recipe = {"source": {"path": str(source)}, "targets": {"t": target}} | sections
    return preflight(Recipe.model_validate(recipe), Request(output))


def data_for(plan):
    (job,), decoder = plan.jobs, plan.model.source.decoder
    config = job.quant_config(decoder, job.file.qtypes)
    return distillation_data(plan, job, config, calibration_sequences(plan, job))


def test_it_trains_on_the_recipes_unused_text_and_then_on_the_models_own(tiny, tmp_path):
    calibration = {"text": str(TEXTS / "prose.txt"), "samples": 4, "context": 64}
    validation = {"text": str(TEXTS / "code.txt"), "samples": 2}
    plan = plan_for(tiny, tmp_path, calibration=calibration, validation=validation)
    every = text_sequences(calibration["text"], plan.model.source.tokenizer, 10, 64)
    assert plan.held_out_set.sequences.equal(every[4:6])
    training = data_for(plan).training.tolist()
    assert len(training) == 16
    assert [row in training for row in every.tolist()] == [False] * 6 + [True] * 4


def test_the_teachers_states_are_those_of_a_pass_over_the_fresh_text(tiny, tmp_path):
    calibration = {"samples": 2, "context": 64, "distillation_tokens": 1000}
    plan = plan_for(tiny, tmp_path, calibration=calibration)
    data, source = data_for(plan), plan.model.source
    assert data.training.unique(dim=0).shape == (16, 64)
    expected = final_states(source.decoder, source.weight, data.training, int)
    assert (torch.stack(data.teacher_states) - expected).norm() < 0.03 * expected.norm()


def test_a_ladder_shares_the_teacher_and_skips_its_wide_files(tiny, tmp_path, cache, capsys):
    targets = {name: BEST | {"type": name.upper()} for name in ("q4_0", "q4_1", "q5_0")}
    records = build(tiny, tmp_path, targets)["targets"]
    log = capsys.readouterr().err
    assert log.count("Writing text for distillation: done") == 1
    assert "q5_0 is not distilled" in log
    assert ["tuning" in record for record in records.values()] == [True, True, False]


def test_more_tokens_take_more_time_and_make_another_file(tiny, tmp_path):
    few, many = (
        plan_for(tiny, tmp_path, calibration={"distillation_tokens": count})
        for count in (1000, 1_000_000)
    )
    assert building_seconds(few, *few.jobs) < building_seconds(many, *many.jobs)
    assert inputs_hash(few, *few.jobs) != inputs_hash(many, *many.jobs)


@pytest.mark.parametrize(
    "target",
    [BEST | {"method": "rtn"}, BEST | {"format": "openvino", "type": "int4", "method": "nncf"}],
)
def test_a_method_that_reads_no_text_of_ours_is_refused(tiny, tmp_path, target):
    with pytest.raises(InputError, match="effort: best does not go with method"):
        build(tiny, tmp_path, {"t": target})


def test_a_float_type_ignores_it(tiny, tmp_path):
    assert plan_for(tiny, tmp_path, BEST | {"type": "f16", "method": "rtn"}).held_out_set is None

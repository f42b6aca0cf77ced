"""These tests cover targets with `max_kld`."""

import pytest

from converters.export.plan import Choices
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.building import search
from pipelines.building.allocation import Mix
from pipelines.inputs.texts import text_sequences
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.text_split import held_out_text
from pipelines.recipe.sections import Recipe
from tests.support.checkpoints import TEXTS, make_checkpoint
from tests.support.engines import build, failed_checks

pytestmark = pytest.mark.usefixtures("no_children")

CHOICES = Choices({("w",): {"narrow": 2000, None: 16000}}, 0)


def solve(budget):
    """Return a mix whose estimate falls to a quarter with each thousand bytes, as with each bit."""
    return Mix({}, min(budget, 16000), 4 ** (2 - budget / 1000) if budget < 16000 else 0.0)


@pytest.mark.parametrize("factor", [0.1, 1, 7])
@pytest.mark.parametrize("floor", [0, 0.01, 0.03])
def test_a_few_trials_find_the_size_though_the_estimates_are_off(factor, floor):
    result = search.find_smallest(0.05, CHOICES, solve, lambda m: floor + factor * m.estimated_kld)
    assert 0.7 * 0.05 < floor + factor * result.estimated_kld < 0.9 * 0.05


def test_limits_beyond_either_end():
    assert search.find_smallest(9, CHOICES, solve, lambda m: m.estimated_kld).max_bytes == 2000
    assert search.find_smallest(0.01, CHOICES, solve, lambda m: 0.02).max_bytes == 16000


@pytest.mark.parametrize("kind", ["gguf", "onnx", "openvino"])
def test_the_file_meets_its_limit_on_the_engine(tiny, tmp_path, kind):
    target = {"format": kind, "max_kld": 0.03, "method": "rtn"}
    record = build(tiny, tmp_path, {"t": target}, validate=True)["targets"]["t"]
    assert failed_checks(record) == {}
    assert 0.01 < record["kld"] <= 0.03
    assert record["weight_bytes"] in [trial["weight_bytes"] for trial in record["search"]["trials"]]
    assert sorted(path.name for path in (tmp_path / "t").iterdir()) == sorted(record["files"])


@pytest.mark.parametrize("floor", [0, 0.03, 0.049, 0.06])
def test_steps_go_up_until_the_limit_is_met(floor):
    measured = []

    def measure(mix):
        measured.append(floor + mix.estimated_kld)
        return measured[-1]

    result = search.step_up(0.05, CHOICES, solve, measure, solve(4000))
    assert measured[0] > 0.05 and len(measured) < 12
    assert (
        result.max_bytes == 16000 if floor > 0.05 else 0.045 < floor + result.estimated_kld <= 0.05
    )


@pytest.mark.usefixtures("cache")
def test_a_mix_that_misses_its_limit_on_the_validation_text_grows(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        search, "find_smallest", lambda _, choices, solve, __: solve(choices.min_bytes)
    )
    targets = {"t": {"format": "gguf", "max_kld": 0.005, "method": "rtn"}}
    record = build(tiny, tmp_path / "a", targets, validate=True)["targets"]["t"]
    first, *_, last = record["search"]["steps"]
    assert failed_checks(record) == {}
    assert first["kld"] > 0.005 >= record["kld"] == last["kld"]
    assert build(tiny, tmp_path / "b", targets)["targets"]["t"]["files"] == record["files"]


@pytest.mark.usefixtures("cache")
def test_a_stopped_search_repeats_no_trial(tiny, tmp_path, monkeypatch):
    scored, real = [], search.measured_scores

    def stop_at_the_second(*arguments):
        scored.append(arguments)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(search, "measured_scores", stop_at_the_second)
    targets = {"t": {"format": "gguf", "max_kld": 0.03, "method": "rtn"}}
    with pytest.raises(KeyboardInterrupt):
        build(tiny, tmp_path, targets)
    result = build(tiny, tmp_path, targets)["targets"]["t"]["search"]
    assert len(scored) == 1 + len(result["trials"]) + len(result["steps"])


@pytest.mark.usefixtures("cache")
def test_pins_that_miss_the_limit_by_themselves_are_named(tiny, tmp_path):
    target = {"format": "gguf", "max_kld": 1e-7, "method": "rtn", "tensors": {"down": "Q4_0"}}
    record = build(tiny, tmp_path, {"t": target})["targets"]["t"]
    assert "`tensors` pins have a KLD of" in failed_checks(record)["build"]


def test_a_search_that_runs_out_of_bytes_ends_on_the_pinned_types():
    pinned = Choices(CHOICES.options | {("a", "b"): {"narrow": 100}}, 0)
    first = Mix({}, 4000, 1.0)
    result = search.step_up(0.05, pinned, lambda _: first, lambda _: 1.0, first)
    assert result.qtypes == {"a": "narrow", "b": "narrow"}


def recipe(source="a/b", **sections):
    targets = {"t": {"format": "gguf", "max_kld": 1}}
    return Recipe.model_validate({"source": {"path": str(source)}, "targets": targets} | sections)


def test_trials_use_what_calibration_leaves_of_its_text(tiny, tmp_path):
    source, text = open_source(tiny, "tiny"), str(TEXTS / "prose.txt")
    sections = {"calibration": {"text": text, "samples": 4}}
    sections["validation"] = {"text": str(TEXTS / "code.txt"), "samples": 8}

    def trial_sequences():
        return preflight(recipe(tiny, **sections), Request(tmp_path)).held_out_set.sequences

    result = trial_sequences()
    assert result.equal(text_sequences(text, source.tokenizer, 12, 512)[4:])
    sections["calibration"]["samples"] = 14
    with pytest.raises(InputError, match="8 of the samples are held out"):
        trial_sequences()


@pytest.mark.parametrize("family", ["llama3", "aquila", "chatglm3"])
def test_the_shipped_search_text_is_long_enough_for_the_largest_vocabularies(tmp_path, family):
    make_checkpoint(tmp_path, family, published=True)
    assert held_out_text(open_source(tmp_path, "tiny"), recipe(), None).sequences.shape == (8, 512)

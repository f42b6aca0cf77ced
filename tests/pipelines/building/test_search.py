"""Targets with `max_kld`."""

import pytest

from converters.export.plan import Choices
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.building import search
from pipelines.building.allocation import Mix
from pipelines.inputs.texts import text_sequences
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.trials import search_text
from pipelines.recipe.sections import Recipe
from tests.support.checkpoints import TEXTS, make_checkpoint
from tests.support.engines import build, failed_checks

pytestmark = pytest.mark.usefixtures("no_children")

CHOICES = Choices({("w",): {"narrow": 2000, None: 16000}}, 0)


def within(budget):
    """A quarter of the harm for each thousand bytes, as for each bit."""
    return Mix({}, min(budget, 16000), 4 ** (2 - budget / 1000) if budget < 16000 else 0.0)


@pytest.mark.parametrize("factor", [0.1, 1, 7])
@pytest.mark.parametrize("floor", [0, 0.01, 0.03])
def test_a_few_trials_find_the_size_though_the_estimates_are_off(factor, floor):
    found = search.smallest_meeting(0.05, CHOICES, within, lambda m: floor + factor * m.harm)
    assert 0.7 * 0.05 < floor + factor * found.harm < 0.9 * 0.05


def test_limits_beyond_either_end():
    assert search.smallest_meeting(9, CHOICES, within, lambda m: m.harm).most_bytes == 2000
    assert search.smallest_meeting(0.01, CHOICES, within, lambda m: 0.02).most_bytes == 16000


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
        measured.append(floor + mix.harm)
        return measured[-1]

    found = search.stepped_up(0.05, CHOICES, within, measure, within(4000))
    assert measured[0] > 0.05 and len(measured) < 12
    assert found.most_bytes == 16000 if floor > 0.05 else 0.045 < floor + found.harm <= 0.05


@pytest.mark.usefixtures("cache")
def test_a_mix_that_misses_its_limit_on_the_validation_text_grows(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        search, "smallest_meeting", lambda _, choices, within, __: within(choices.least_bytes)
    )
    targets = {"t": {"format": "gguf", "max_kld": 0.005, "method": "rtn"}}
    record = build(tiny, tmp_path / "a", targets, validate=True)["targets"]["t"]
    first, *_, last = record["search"]["steps"]
    assert failed_checks(record) == {}
    assert first["kld"] > 0.005 >= record["kld"] == last["kld"]
    assert build(tiny, tmp_path / "b", targets)["targets"]["t"]["files"] == record["files"]


@pytest.mark.usefixtures("cache")
def test_pins_that_miss_the_limit_by_themselves_are_named(tiny, tmp_path):
    target = {"format": "gguf", "max_kld": 1e-7, "method": "rtn", "tensors": {"down": "Q4_0"}}
    record = build(tiny, tmp_path, {"t": target})["targets"]["t"]
    assert "its tensors key pins have a KLD of" in failed_checks(record)["build"]


def test_a_search_that_runs_out_of_bytes_ends_on_the_pinned_types():
    pinned = Choices(CHOICES.options | {("a", "b"): {"narrow": 100}}, 0)
    first = Mix({}, 4000, 1.0)
    found = search.stepped_up(0.05, pinned, lambda _: first, lambda _: 1.0, first)
    assert found.qtypes == {"a": "narrow", "b": "narrow"}


def recipe(source="a/b", **sections):
    targets = {"t": {"format": "gguf", "max_kld": 1}}
    return Recipe.model_validate({"source": {"path": str(source)}, "targets": targets} | sections)


def test_trials_use_what_calibration_leaves_of_its_text(tiny, tmp_path):
    source, text = open_source(tiny, "tiny"), str(TEXTS / "prose.txt")
    sections = {"calibration": {"text": text, "samples": 4}}
    sections["validation"] = {"text": str(TEXTS / "code.txt"), "samples": 8}

    def trial_sequences():
        return preflight(recipe(tiny, **sections), Request(tmp_path)).trial_text.sequences

    found = trial_sequences()
    assert found.equal(text_sequences(text, source.tokenizer, 12, 512)[4:])
    sections["calibration"]["samples"] = 14
    with pytest.raises(InputError, match="8 of the samples are held out"):
        trial_sequences()


@pytest.mark.parametrize("family", ["llama3", "aquila", "chatglm3"])
def test_the_shipped_search_text_is_long_enough_for_the_largest_vocabularies(tmp_path, family):
    make_checkpoint(tmp_path, family, published=True)
    assert search_text(open_source(tmp_path, "tiny"), recipe(), None).sequences.shape == (
        8,
        512,
    )

"""One pass over the blocks serves all targets, and leaves each as it would be alone."""

import shutil

import pytest

import pipelines
from pipelines.planning import plan
from pipelines.quantizing import blocks
from pipelines.store import cache as stored
from quantizers.methods import layerwise
from quantizers.methods.gptq import projections
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import LITTLE_TEXT, build
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")
Q4_0 = {"format": "gguf", "type": "Q4_0"}
TARGETS = {
    "narrow": Q4_0,
    "mix": {"format": "gguf", "size": "7bpw"},
    "unsmoothed": {"format": "gguf", "type": "Q5_1"},
    "fast": Q4_0 | {"effort": "fast"},
    "awq": {"format": "onnx", "type": "int4", "method": "awq"},
}


def hashes(manifest):
    return {name: record["files"] for name, record in manifest["targets"].items()}


@pytest.fixture
def float_layers(monkeypatch):
    """Record the number of sequences in each run of a float layer."""
    calls, run = [], layerwise.run_float_layer

    def record(layer, weights, before, *rest):
        calls.append(len(before.residual))
        return run(layer, weights, before, *rest)

    monkeypatch.setattr(layerwise, "run_float_layer", record)
    return calls


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3-moe"])
def test_a_targets_bytes_do_not_depend_on_the_others(tmp_path, cache, float_layers, family):
    make_family(tmp_path / "model", family)
    together = hashes(build(tmp_path / "model", tmp_path / "all", TARGETS))
    assert len(float_layers) == 4  # two blocks of two layers
    assert together["fast"]["model-Q4_0.gguf"] != together["narrow"]["model-Q4_0.gguf"]
    for name, target in TARGETS.items():
        for kind in ("blocks", "head"):
            shutil.rmtree(cache / kind, ignore_errors=True)
        alone = hashes(build(tmp_path / "model", tmp_path / name, {name: target}))
        assert alone[name] == together[name], name


def test_a_matrix_of_the_same_type_is_quantized_once(tiny, tmp_path, cache, monkeypatch):
    calls, quantize = [], projections.quantize_gptq

    def record(weight, qtype, *rest, **keywords):
        calls.append(qtype.bits)
        return quantize(weight, qtype, *rest, **keywords)

    monkeypatch.setattr(projections, "quantize_gptq", record)
    pinned = TARGETS["fast"] | {"tensors": {"*.k": "Q8_0"}}
    alone = hashes(build(tiny, tmp_path / "alone", {"pinned": pinned}))
    shutil.rmtree(cache / "blocks")
    calls.clear()
    build(tiny, tmp_path / "first", {"fast": TARGETS["fast"]})
    once = calls.count(4)
    shutil.rmtree(cache / "blocks")
    calls.clear()
    both = hashes(build(tiny, tmp_path / "both", {"fast": TARGETS["fast"], "pinned": pinned}))
    assert calls.count(4) == once > 0 and 8 in calls
    assert both["pinned"] == alone["pinned"]


def test_a_stopped_pass_resumes_with_other_targets(tmp_path, cache, monkeypatch, capsys):
    make_checkpoint(model := tmp_path / "model", blocks=4)
    unbroken = hashes(build(model, tmp_path / "unbroken", TARGETS))
    shutil.rmtree(cache / "blocks")

    def stop_after(folder, name, write):
        path = stored.store_part(folder, name, write)
        if name == "part-2-1":
            raise KeyboardInterrupt
        return path

    monkeypatch.setattr(blocks, "STATE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pipelines.store.cached_tensors.store_part", stop_after)
        build(model, tmp_path / "out", TARGETS, calibration=LITTLE_TEXT)
    first = hashes(build(model, tmp_path / "one", {"narrow": Q4_0}))
    assert "Resuming after block 2 of 4" in capsys.readouterr().err
    assert first["narrow"] == unbroken["narrow"]
    assert hashes(build(model, tmp_path / "out", TARGETS)) == unbroken


def test_a_target_that_fails_in_the_pass_fails_alone(tiny, tmp_path, cache, monkeypatch):
    def fail(*_):
        raise MemoryError("no memory for this one")

    monkeypatch.setattr("quantizers.methods.gptq.dense.observe_inputs", fail)
    records = build(tiny, tmp_path, {name: TARGETS[name] for name in ("narrow", "fast")})["targets"]
    assert records["narrow"]["passed"] is False and records["fast"]["files"]


def test_fast_reads_fewer_samples(tiny, tmp_path, cache, monkeypatch, float_layers):
    monkeypatch.setattr(plan, "FAST_TOKENS", 128)
    records = build(tiny, tmp_path, {name: TARGETS[name] for name in ("narrow", "fast")})["targets"]
    assert [record["calibration"]["samples"] for record in records.values()] == [4, 2]
    assert set(float_layers) == {4, 2}


@pytest.mark.parametrize("keys", [{}, {"effort": "best"}])
def test_q8_0_reads_no_text(tiny, tmp_path, cache, float_layers, keys):
    record = build(tiny, tmp_path, {"t": {"format": "gguf", "type": "Q8_0"} | keys})["targets"]["t"]
    assert record["files"] and not record.get("calibration") and not float_layers


def test_the_plans_total_counts_shared_work_once(tiny, tmp_path):
    targets = {name: TARGETS[name] for name in ("narrow", "mix", "unsmoothed")}
    planned = pipelines.plan({"source": str(tiny), "targets": targets}, tmp_path)
    alone = [target["building_seconds"] for target in planned["targets"].values()]
    assert max(alone) < planned["building_seconds"] < sum(alone)
    assert 0 < planned["fast_building_seconds"] < planned["building_seconds"]


def test_q8_0_needs_no_long_text_and_stays_current_when_the_text_changes(tiny, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.", "utf-8")
    recipe = {"source": tiny, "targets": {"t": {"format": "gguf", "type": "Q8_0"}}}
    first, second = (
        pipelines.build(recipe | {"calibration": text}, tmp_path / "out", validate=False)
        for text in (LITTLE_TEXT, {"text": str(tmp_path / "short.txt")})
    )
    assert first["targets"]["t"]["content_sha256"] == second["targets"]["t"]["content_sha256"]

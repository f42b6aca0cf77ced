"""These tests cover the commands `plan`, `init` and `schema`."""

import json
import shutil
from collections import Counter

import jsonschema
import pytest
import yaml

import pipelines
from pipelines import InputError
from pipelines.recipe.reading import shipped_recipes
from tests.support.checkpoints import edit, make_checkpoint
from tests.support.command import quantkiln
from tests.support.engines import LITTLE_TEXT, build

pytestmark = pytest.mark.usefixtures("no_children")

TARGETS = {
    "bf16": {"format": "gguf", "type": "bf16"},
    "q4_k_m": {"format": "gguf", "type": "Q4_K_M"},
    "fit": {"format": "gguf", "size": "5bpw"},
    "fp32": {"format": "onnx", "type": "fp32"},
    "fp16": {"format": "onnx", "type": "fp16", "provider": "cuda"},
    "int4": {"format": "onnx", "type": "int4", "symmetric": False},
    "dml": {"format": "onnx", "type": "int4", "group_size": 128, "provider": "dml"},
    "ov": {"format": "openvino", "type": "int4", "group_size": 256},
    "ov8": {"format": "openvino", "type": "int8"},
}


def plan_of(source, output, targets):
    recipe = {"source": str(source), "targets": targets, "calibration": LITTLE_TEXT}
    return pipelines.plan(recipe, output)


@pytest.mark.parametrize("family", ["llama3", "chatglm3"])
def test_the_plan_has_the_types_and_sizes_of_the_build(tmp_path, family):
    make_checkpoint(tmp_path / "model", family, hidden=256, ffn=1152, heads=4, kv_heads=2)
    targets = {name: target | {"method": "rtn"} for name, target in TARGETS.items()}
    plan = plan_of(tmp_path / "model", tmp_path / "out", targets)["targets"]
    assert not (tmp_path / "out").exists()
    for name, record in build(tmp_path / "model", tmp_path / "out", targets)["targets"].items():
        assert plan[name]["weight_bytes"] == pytest.approx(record["weight_bytes"], rel=0.01), name
        assert plan[name]["tensors"] == (None if name == "fit" else record["tensors"])
    assert "Q4_K does not fit rows of 1152" in plan["q4_k_m"]["warnings"][0]


def test_all_problems_are_listed_together(folder, tmp_path):
    edit(folder / "config.json", intermediate_size=96, num_hidden_layers=3)
    recipe = {"source": folder.name, "validation": {"context": 4096}}
    recipe |= {"targets": {"a": {"format": "gguf", "size": 100}}, "calibration": {"text": "no.txt"}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe), "utf-8")
    plan, built = (quantkiln(command, "r.yaml", cwd=tmp_path) for command in ("plan", "build"))
    assert (plan.returncode, built.returncode, built.stderr) == (2, 2, plan.stderr)
    causes = ("no text file", "lacks the tensor", "has shape", "512 tokens at most", "does not fit")
    assert [cause in plan.stderr for cause in causes] == [True] * 5


def test_too_little_disk_is_refused_and_too_little_memory_warned_of(tiny, tmp_path, monkeypatch):
    targets, usage = {"t": TARGETS["bf16"]}, shutil.disk_usage(tmp_path)
    monkeypatch.setattr("pipelines.planning.estimates.ENGINE_BYTES", 10**15)
    (warning,) = plan_of(tiny, tmp_path, targets)["warnings"]
    assert "--no-validate skips its engine" in warning
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.raises(InputError, match=r"has 100\.0 kB free, and the build needs 2\d\d\.\d kB"):
        build(tiny, tmp_path, targets)


def test_init_writes_a_recipe_that_builds_and_overwrites_none(folder, tmp_path):
    assert quantkiln("init", folder.name, cwd=tmp_path).returncode == 0
    (path,) = tmp_path.glob("*.yaml")
    printed = quantkiln("plan", path, "--json").stdout
    formats = Counter(target["format"] for target in json.loads(printed)["targets"].values())
    assert formats == {"gguf": 1, "onnx": 1, "openvino": 1}
    little = {"calibration": LITTLE_TEXT, "validation": LITTLE_TEXT}
    records = pipelines.build(path, tmp_path / "out", overrides=little)["targets"]
    assert all(record["passed"] for record in records.values())
    again = quantkiln("init", folder, "--output", path)
    assert (again.returncode, "exists" in again.stderr) == (2, True)


def test_the_schema_agrees_with_the_loader():
    schema = json.loads(quantkiln("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    valid = jsonschema.Draft202012Validator(schema).is_valid
    assert all(valid(yaml.safe_load(path.read_bytes())) for path in shipped_recipes().values())
    for target, expected in {
        "{format: GGUF, type: q4_k_m, method: RTN}": True,
        "{format: onnx, type: F16}": True,
        "{format: openvino, size: 4.5 GB}": True,
        "{format: gguf, type: Q9}": False,
        "{format: gguf}": False,
        "{format: gguf, type: Q4_0, size: 1GB}": False,
        "{format: onnx, type: int4, groupsize: 32}": False,
        "{format: onnx, type: int4, method: nncf}": False,
    }.items():
        assert valid(yaml.safe_load(f"source: a/b\ntargets: {{t: {target}}}")) == expected, target


def test_a_slow_build_is_told_the_quicker_ways(tiny, tmp_path, monkeypatch):
    targets = {"slow": TARGETS["q4_k_m"], "quick": TARGETS["q4_k_m"] | {"method": "rtn"}}
    seconds = {("gptq", "default"): 9000, ("gptq", "fast"): 3000, ("rtn", "default"): 240}
    seconds["rtn", "fast"] = 240

    def estimate(_, *jobs):
        return sum(seconds[job.target.method, job.target.effort] for job in jobs)

    monkeypatch.setattr("pipelines.planning.summary.building_seconds", estimate)
    assert plan_of(tiny, tmp_path, targets)["warnings"] == []  # It is too small to be timed.
    monkeypatch.setattr("pipelines.planning.summary.MIN_TIMED_WORK", 0)
    assert plan_of(tiny, tmp_path, targets)["warnings"] == [
        "The build takes about 2.6 h here. At some cost in quality, `effort: fast` takes about "
        "54 min, and `method: rtn` takes about 8 min."
    ]
    seconds["gptq", "default"] = 3000
    assert plan_of(tiny, tmp_path, targets)["warnings"] == []


@pytest.mark.parametrize("named", ["", "config.json"])
def test_a_config_alone_plans_like_its_checkpoint_and_builds_nothing(tiny, tmp_path, named):
    (tmp_path / "alone").mkdir()
    shutil.copy(tiny / "config.json", tmp_path / "alone")
    targets = {name: TARGETS[name] for name in ("q4_k_m", "fp32", "ov8")}
    whole, alone = (plan_of(f, tmp_path, targets) for f in (tiny, tmp_path / "alone" / named))
    assert "config.json alone" in alone["warnings"][0]
    for name, target in alone["targets"].items():
        for key in ("tensors", "building_memory_bytes"):
            assert target[key] == whole["targets"][name][key]
    with pytest.raises(InputError, match="has no weights"):
        build(tmp_path / "alone", tmp_path / "out", targets)

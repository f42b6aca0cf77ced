"""These tests cover a build as a whole: its manifest, and what it does with its folder."""

import hashlib
import sys

import pytest

import pipelines
from converters import child
from pipelines import InputError
from pipelines.building import builder, writing
from quantizers.methods.layerwise import LayerwisePass
from tests.support.checkpoints import TEXTS, read
from tests.support.command import quantkiln
from tests.support.engines import FLOAT_TARGETS, LITTLE_TEXT, build, visible

F16, F32 = FLOAT_TARGETS["gguf"], FLOAT_TARGETS["onnx"]
Q4_0 = {"format": "gguf", "type": "Q4_0"}


def test_the_manifest_describes_the_files(tiny, tmp_path):
    manifest = build(tiny, tmp_path, {"a": Q4_0, "b": F32})
    assert manifest == read(tmp_path / "manifest.json")
    assert visible(tmp_path) == ["a", "b", "manifest.json", "report.html"]
    assert (manifest["schema"], manifest["source"]["family"]) == (1, "llama")
    a, b = manifest["targets"].values()
    assert (a["path"], b["path"], a["passed"], a["kld"]) == ("a/model-Q4_0.gguf", "b", None, None)
    content = (tmp_path / a["path"]).read_bytes()
    assert list(a["files"]) == ["Modelfile", "model-Q4_0.gguf"]
    assert a["files"]["model-Q4_0.gguf"] == hashlib.sha256(content).hexdigest()
    assert a["weight_bytes"] == len(content)
    assert b["weight_bytes"] == sum(p.stat().st_size for p in (tmp_path / "b").glob("*.onnx*"))
    assert (a["tensors"]["0.q"], a["tensors"]["embedding"]) == ("Q4_0", "Q8_0")


def test_targets_of_one_type_share_a_quantization_and_builds_repeat(tiny, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "pipelines.quantizing.blocks.LayerwisePass",
        lambda *a: calls.append(len(a[2])) or LayerwisePass(*a),
    )
    targets = {"a": Q4_0} | {
        kind: {"format": kind, "type": "int4"} for kind in ("onnx", "openvino")
    }
    recipe = {"source": tiny, "calibration": LITTLE_TEXT, "targets": targets}
    first = pipelines.build(recipe, tmp_path / "1", validate=False, cache=tmp_path / "cache1")
    assert calls == [1]
    second = pipelines.build(
        recipe, tmp_path / "2", validate=False, cache=tmp_path / "cache2", only=["a"]
    )
    assert calls == [1, 1]
    assert first["targets"]["a"]["files"] == second["targets"]["a"]["files"]


def test_only_keeps_the_other_targets(tiny, tmp_path):
    recipe = {"source": tiny, "targets": {"a": F16, "b": F32}}
    first = pipelines.build(recipe, tmp_path, validate=False)
    second = pipelines.build(recipe, tmp_path, validate=False, only=["a"])
    assert second["targets"]["b"] == first["targets"]["b"]
    with pytest.raises(InputError, match="Its targets are: a, b"):
        pipelines.build(recipe, tmp_path, only=["c"])


def test_a_rebuild_replaces_our_files_and_keeps_the_users(tiny, tmp_path):
    build(tiny, tmp_path, {"a": F16})
    (tmp_path / "a" / "notes.txt").write_text("mine", "utf-8")
    assert list(build(tiny, tmp_path, {"b": F16})["targets"]) == ["b"]
    build(tiny, tmp_path, {"a": Q4_0})
    assert visible(tmp_path / "a") == ["Modelfile", "model-Q4_0.gguf", "notes.txt"]


def test_a_file_that_is_edited_during_a_rebuild_is_kept(tiny, tmp_path, monkeypatch):
    def edit_and_write(*arguments):
        (tmp_path / "a" / "Modelfile").write_text("mine", "utf-8")
        return writing.write_target(*arguments)

    build(tiny, tmp_path, {"a": F16})
    monkeypatch.setattr(builder, "write_target", edit_and_write)
    build(tiny, tmp_path, {"a": Q4_0})
    assert (tmp_path / "a.old-1" / "Modelfile").read_text("utf-8") == "mine"


def test_a_folder_that_we_did_not_write_is_refused(tiny, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "config.json").write_text("mine", "utf-8")
    with pytest.raises(InputError, match="no build wrote it"):
        build(tiny, tmp_path, {"a": F32})


def test_bad_input_is_refused_before_any_work(tiny, tmp_path):
    for sections, message in [
        ({"validation": {"text": "absent.txt"}}, "There is no text file"),
        ({"validation": {"context": 1024}}, "reads 512 tokens at most"),
        ({"calibration": {"text": str(TEXTS / "README.md")}}, "Use a longer text"),
    ]:
        with pytest.raises(InputError, match=message):
            build(tiny, tmp_path / "out", {"a": F16, "b": Q4_0}, validate=True, **sections)
    assert not (tmp_path / "out").exists()


def test_children_import_nothing_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("def run(): pass", "utf-8")
    with pytest.raises(child.ChildError, match="No module named 'planted'"):
        child.call("planted:run")


def test_usage_reporting_is_off_whatever_the_user_has_set():
    switches = (
        "HF_HUB_DISABLE_TELEMETRY",
        "NNCF_CI",
        "OPENVINO_TELEMETRY_OPTOUT",
        "ORT_DISABLE_TELEMETRY",
    )
    code = f"import os, pipelines; print(*map(os.getenv, {switches}))"
    result = quantkiln("-c", code, program=[sys.executable], **dict.fromkeys(switches, 0))
    assert result.stdout.split() == ["1"] * 4


def test_a_users_file_with_a_new_artifacts_name_is_moved_aside(tiny, tmp_path):
    build(tiny, tmp_path, {"a": F16})
    (tmp_path / "a" / "model-Q4_0.gguf").write_text("mine", "utf-8")
    build(tiny, tmp_path, {"a": Q4_0})
    assert [path.read_text("utf-8") for path in tmp_path.glob("a.old-*/*")] == ["mine"]


def test_an_artifact_that_the_user_has_edited_is_moved_aside(tiny, tmp_path):
    first = build(tiny, tmp_path, {"a": F32})["targets"]["a"]
    (tmp_path / "a" / "genai_config.json").write_text("tuned by hand", "utf-8")
    assert build(tiny, tmp_path, {"a": F32})["targets"]["a"]["files"] == first["files"]
    assert (tmp_path / "a.old-1" / "genai_config.json").read_text("utf-8") == "tuned by hand"


def test_a_manifest_that_we_did_not_write_is_refused(tiny, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}', "utf-8")
    with pytest.raises(InputError, match="is not a manifest of this version"):
        build(tiny, tmp_path, {"a": F16})


def test_any_name_that_a_recipe_takes_is_one_for_the_manifest(tiny, tmp_path):
    for _ in range(2):
        assert build(tiny, tmp_path, {"q4½": F16})["targets"]["q4½"]["files"]

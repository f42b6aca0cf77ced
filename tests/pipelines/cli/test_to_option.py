"""These tests cover `build SOURCE --to ...`, the names of models, and missing extras."""

import os
import re
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pipelines
from converters import extras
from pipelines import InputError
from pipelines.inputs.model import open_model
from pipelines.recipe.naming import infer_model_name
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import SourceSettings
from pipelines.recipe.target_specs import parse_targets
from pipelines.store import hashes
from tests.support.checkpoints import ROOT, read, write
from tests.support.command import LITTLE, quantkiln
from tests.support.engines import LITTLE_TEXT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
QUICK = {"method": "rtn", "validation": LITTLE_TEXT}


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        (["GGUF:q4_k_m, Q8_0"], {"gguf-q4_k_m": {"type": "q4_k_m"}, "gguf-q8_0": {"type": "Q8_0"}}),
        (["openvino:4.5 GB", "openvino:4.5 GB"], {"openvino-4.5-gb": {"size": "4.5 GB"}}),
        (["gguf:4GB,3bpw"], {"gguf-4gb": {"size": "4GB"}, "gguf-3bpw": {"size": "3bpw"}}),
        (["onnx:provider=dml"], {"onnx-int4-provider-dml": {"type": "int4", "provider": "dml"}}),
        (["gguf:max_kld=0.05"], {"gguf-max_kld-0.05": {"max_kld": 0.05}}),
    ],
)
def test_to_expands_into_targets(specs, expected):
    format_key = {"format": specs[0].partition(":")[0].lower()}
    assert parse_targets(specs) == {name: format_key | keys for name, keys in expected.items()}


@pytest.mark.parametrize(
    ("recipe", "to", "message"),
    [
        ("a/b", "Q4_K_M", "start with one of gguf"),
        ("a/b", "gguf:Q4", "not a type of this format"),
        ("a/b", "gguf:4,5GB", "'4,5GB' is not a size"),
        ("a/b", "gguf:12,5GB", "'12,5GB' is not a size"),
        ("a/b", "gguf:Q8_0,methd=rtn", "Did you mean method"),
        ("a/b", "gguf:Q4_0,tensors.head=Q8_0", "--set targets.NAME.tensors.head="),
        ("my.yaml", "gguf", "in place of a recipe"),
        ("a/b", (), "If that is a model, add --to"),
    ],
)
def test_invalid_values_of_to_are_refused(recipe, to, message):
    with pytest.raises(InputError, match=message):
        pipelines.plan(recipe, to=to)


def test_gguf_alone_plans_the_usual_types(tiny, tmp_path):
    targets = pipelines.plan(tiny, tmp_path, to="gguf")["targets"]
    assert [*targets][2::3] == ["gguf-q4_k_m", "gguf-q8_0"]
    assert list(tmp_path.iterdir()) == []


def test_to_works_beside_a_users_packages_and_saves_an_equivalent_recipe(tiny, tmp_path):
    for package in ("pipelines", "converters"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(
            "raise SystemExit('the wrong one')", "utf-8"
        )
    options = {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    arguments = ("build", tiny, "--to", "gguf:Q8_0", "--name", "My Model", "--set", "method=rtn")
    assert quantkiln(*arguments, *LITTLE, **options).returncode == 0
    again = quantkiln("build", "artifacts/my-model/my-model.yaml", **options)
    assert "gguf-q8_0 is up to date" in again.stderr
    assert read(tmp_path / "artifacts/my-model/manifest.json")["source"]["name"] == "My Model"


@pytest.mark.usefixtures("no_children")
def test_a_second_to_adds_to_the_folder_and_keeps_an_edited_recipe(tiny, tmp_path):
    options = {"output": tmp_path, "name": "m", "overrides": QUICK}
    pipelines.build(tiny, to="gguf:Q8_0", **options)
    edited = (tmp_path / "m.yaml").read_bytes() + b"# mine\n"
    (tmp_path / "m.yaml").write_bytes(edited)
    for to in ("gguf:f16", "gguf:Q4_0"):
        targets = pipelines.build(tiny, to=to, **options)["targets"]
    assert [record["passed"] for record in targets.values()] == [True] * 3
    assert list(yaml.safe_load((tmp_path / "m.yaml").read_bytes())["targets"]) == list(targets)
    assert [path.read_bytes() for path in tmp_path.glob("m.yaml.old-*")] == [edited]


def test_a_recipes_method_is_for_the_targets_that_name_none(tiny):
    target = {"format": "gguf", "type": "Q4_0"}
    keys = {
        "source": tiny,
        "method": "RTN",
        "targets": {"a": target, "b": target | {"method": "gptq"}},
    }
    _, recipe = load_recipe(keys, None, {})
    _, again = load_recipe(yaml.safe_load(recipe.as_yaml()), None, {})
    for loaded in (recipe, again):
        assert [target.method for target in loaded.targets.values()] == ["rtn", "gptq"]


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("me/model@v2", "model"),
        ("/data/work/Qwen3-8B", "Qwen3-8B"),
        ("/data/work/pirate-sft/checkpoint-500", "pirate-sft"),
        ("/data/work/pirate-sft/config.json", "pirate-sft"),
        ("/data/a-clients-name/final_merged_model", None),
        ("/data/hub/models--Qwen--Qwen3-8B/snapshots/c0ffee", "Qwen3-8B"),
        ("/home/alice/outputs/checkpoint-500", None),
        ("/content/lora_model", None),
    ],
)
def test_a_model_is_named_after_its_first_informative_folder(address, name):
    assert infer_model_name(address) == name


def test_a_model_in_a_generic_folder_is_named_after_its_base(folder, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: folder.parent)
    folder = folder.rename(folder.with_name("checkpoint-500"))
    assert re.fullmatch(r"llama-0\.\d+M", open_model(SourceSettings(path=str(folder))).source.name)
    write(folder / "config.json", read(folder / "config.json") | {"_name_or_path": "Qwen/Qwen3-8B"})
    assert open_model(SourceSettings(path=str(folder))).source.name == "Qwen3-8B-finetune"


def test_missing_extras_are_refused_with_one_command(tiny, tmp_path, monkeypatch):
    for module in ("llama_cpp", "nncf", "lm_eval"):
        monkeypatch.setitem(sys.modules, module, None)
    to = ["gguf", "onnx", "openvino:method=nncf"]
    with pytest.raises(InputError, match=r'Run: pip install "quantkiln\[gguf,nncf,tasks\]"$'):
        pipelines.build(tiny, tmp_path, to=to, overrides={"validation.tasks": "piqa"})
    (tmp_path / "a.gguf").touch()
    with pytest.raises(InputError, match=r"quantkiln\[gguf\]"):
        pipelines.validate(tmp_path / "a.gguf", tiny)


def test_each_extra_is_declared():
    assert extras.EXTRAS.keys() < PROJECT["optional-dependencies"].keys()


@pytest.mark.parametrize("extra", ["gguf", "onnx", "openvino"])
def test_an_extra_alone_has_all_that_its_build_imports(tiny, tmp_path, extra):
    needed = {"quantkiln"}
    pending = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"][extra]]
    for requirement in map(Requirement, pending):
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name not in needed and (not marker or marker.evaluate({"extra": ""})):
            needed.add(name)
            pending += requires(name) or ()
    hidden = [
        module
        for module, packages in packages_distributions().items()
        if needed.isdisjoint(map(canonicalize_name, packages))
    ]
    assert "nncf" in hidden
    hiding = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    (tmp_path / "sitecustomize.py").write_text(hiding, "utf-8")
    arguments = ("build", tiny, "--to", f"{extra}:fp16", *LITTLE)
    assert quantkiln(*arguments, cwd=tmp_path, PYTHONPATH=tmp_path).returncode == 0


def test_another_package_may_provide_the_onnx_engine(monkeypatch):
    def version(package):
        if package not in ("torch", "onnxruntime-genai-directml"):
            raise PackageNotFoundError(package)
        return "1"

    monkeypatch.setattr(hashes, "version", version)
    assert hashes.versions() == {"torch": "1", "onnxruntime-genai-directml": "1"}

"""These tests run the command in a process of its own, and from an installed copy."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.checkpoints import ROOT, read
from tests.support.command import LITTLE, quantkiln
from tests.support.systems import linux_only


@pytest.mark.parametrize(
    "arguments", [["--help"], ["build", "--help"], ["recipes"], ["schema"], ["cache"]]
)
def test_quick_commands_do_not_import_torch(arguments):
    result = quantkiln(*arguments, PYTHONPROFILEIMPORTTIME=1)
    assert result.returncode == 0
    assert "click" in result.stderr
    assert "torch" not in result.stderr


def test_a_plan_imports_no_engine(tiny, tmp_path):
    result = quantkiln(
        "plan", "smollm2-135m", "--source", tiny, cwd=tmp_path, PYTHONPROFILEIMPORTTIME=1
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    heavy = {"torch", "llama_cpp", "onnx", "openvino", "transformers"}
    assert (result.returncode, imported & heavy) == (0, {"torch"})


@pytest.fixture(scope="module")
def default_build(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    cache = tmp_path_factory.mktemp("cache")  # The shared one may hold these files' scores.
    flags = ("--source", tiny, "--cache", cache, *LITTLE)
    result = quantkiln("build", "smollm2-135m", *flags, cwd=folder)
    return folder / "artifacts" / "smollm2-135m", result


def test_the_default_recipe_ends_with_a_table(default_build):
    folder, result = default_build
    assert result.returncode == 0, result.stdout
    lines = {line.split()[0]: line.split() for line in result.stdout.splitlines() if line}
    for name, record in read(folder / "manifest.json")["targets"].items():
        assert (lines[name][4], lines[name][-1]) == (f"{record['kld']:.4f}", "passed")
        assert record["tokens_per_second"] > 0
    assert "of the ratio-defining ones" in result.stdout
    assert "Validating q4_0" in result.stderr


def test_validate_repeats_the_builds_scores_and_applies_limits(tiny, default_build):
    folder, _ = default_build
    flags = ("--source", tiny, "--samples", 4, "--context", 64)
    result = quantkiln("validate", folder / "q4_0", *flags, "--json", "--max-kld", 1e-4)
    (record,) = json.loads(result.stdout)["targets"].values()
    assert (result.returncode, record["passed"]) == (1, False)
    assert record["kld"] == pytest.approx(read(folder / "manifest.json")["targets"]["q4_0"]["kld"])


def test_a_truncated_file_fails_and_the_next_is_scored(tiny, default_build, tmp_path):
    good = default_build[0] / "q4_0" / "model-Q4_0.gguf"
    (tmp_path / "cut.gguf").write_bytes(good.read_bytes()[:-5000])
    result = quantkiln("validate", tmp_path / "cut.gguf", good, "--source", tiny, "--samples", 1)
    assert result.returncode == 1
    assert [line.split()[-1] for line in result.stdout.splitlines()[2:4]] == ["FAILED", "passed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "absent"], "There is no recipe absent"),
        (["build", "smollm2-135m", "--set", "calibration.sample=1"], "Did you mean samples?"),
        (["build", "smollm2-135m", "--source", "./absent"], "is not a folder"),
        (["cache", "--keep", "lots"], "is not a size"),
        (["init", "./absent"], "is not a folder"),
        (["validate", "absent.gguf", "--source", "."], "There is no absent.gguf"),
    ],
)
def test_refusals_exit_with_2(tmp_path, arguments, message):
    result = quantkiln(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


@linux_only
def test_a_locale_that_is_not_utf8(tiny, tmp_path):
    def run(name, **environment):
        text = f"source: {tiny}\ntargets: {{{name}: {{format: onnx, type: fp32}}}}  # é\n"
        (tmp_path / "r.yaml").write_bytes(text.encode())
        ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0} | environment
        return quantkiln("build", "r.yaml", *LITTLE, cwd=tmp_path, **ascii_only)

    assert run("plain").returncode == 0
    refused = run("模型")
    assert (refused.returncode, "Set PYTHONUTF8=1" in refused.stderr) == (2, True)
    assert run("模型", PYTHONUTF8=1).returncode == 0
    assert read(tmp_path / "artifacts/r/manifest.json")["targets"]["模型"]["passed"]


@pytest.mark.parametrize("installed_from", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_a_shipped_recipe_from_elsewhere(tiny, tmp_path, installed_from):
    project, site = tmp_path / "project", tmp_path / "site"
    for name in ("pipelines", "converters", "quantizers", "recipes"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "quantkiln.py"):
        shutil.copy(ROOT / name, project)

    def run(*command):
        subprocess.run(command, cwd=project, check=True, capture_output=True)

    pip = (sys.executable, "-m", "pip")
    offline = ("--no-deps", "--no-build-isolation")
    if installed_from == "wheel":
        run(*pip, "wheel", *offline, ".")
        (package,) = project.glob("*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run(
            "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"
        )
        package = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)
    shutil.rmtree(project)

    options = {"cwd": tmp_path, "PYTHONPATH": site}
    located = quantkiln(
        "-c",
        "import quantkiln, pipelines; print(quantkiln.__file__, pipelines.__file__)",
        program=[sys.executable],
        **options,
    )
    assert located.stdout.count(str(site)) == 2
    arguments = ("build", "smollm2-135m", "--source", tiny, "--only", "q4_0", *LITTLE)
    (program,) = site.glob("bin/quantkiln*")
    assert quantkiln(*arguments, program=[program], **options).returncode == 0
    assert read(tmp_path / "artifacts/smollm2-135m/manifest.json")["targets"]["q4_0"]["passed"]

"""Builds that earlier releases stored must still open, validate, rebuild and publish.

Each archive in `released/` is named after a release's commit. It holds a tiny random `model`, a
`recipe.yaml`, and the `build` that this commit made from them. The manifest gives the model's path
as /models/model, so the folder appears to have moved. From 653605c on, `hub` holds the repository
that the same commit published to the mock Hub.
"""

import json
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import quantkiln
from pipelines import cli
from pipelines.store.manifest import read_manifest
from tests.support.checkpoints import read
from tests.support.engines import visible
from tests.support.writable_hub import Repo

pytestmark = pytest.mark.usefixtures("no_children")

ARCHIVES = Path(__file__).with_name("released")
RELEASES = sorted(path.name.partition(".")[0] for path in ARCHIVES.glob("*.tar.xz"))
TARGETS = ["q4", "ort", "ir"]
# Each release published its GGUF file under this name, by the family of its model.
GGUF_NAMES = {"llama": "model-Q4_0.gguf", "gemma3": "gemma3-0.0416M-q4-Q8_0.gguf"}


def extract_release(commit, folder):
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path, monkeypatch):
    """Extract a release into the working directory, and return its manifest."""
    extract_release(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return read(tmp_path / "build" / "manifest.json")


def run(*arguments):
    result = CliRunner().invoke(cli.commands, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def contains(actual, expected):
    """Return whether `actual` has every key of `expected` with the same value, at any depth."""
    if isinstance(expected, dict):
        return all(key in actual and contains(actual[key], expected[key]) for key in expected)
    return actual == expected


def test_the_manifest_opens_with_all_its_keys(stored):
    assert contains(read_manifest(Path("build/manifest.json"), "").plain(), stored)


def test_the_build_validates(stored):
    paths = [f"build/{name}" for name in TARGETS]
    flags = ["--source", "model", "--samples", "4", "--context", "64", "--json"]
    records = json.loads(run("validate", *paths, *flags))["targets"].values()
    klds = [record["kld"] for record in stored["targets"].values()]
    assert [record["kld"] for record in records] == pytest.approx(klds, rel=0.2)


def test_the_build_rebuilds_in_place(stored):
    manifest = quantkiln.build("recipe.yaml", "build", only=["ort"], baseline="build")
    assert manifest["source"]["fingerprint"] == stored["source"]["fingerprint"]
    assert manifest["targets"]["q4"]["files"] == stored["targets"]["q4"]["files"]
    assert manifest["targets"]["ort"]["baseline_kld"] == stored["targets"]["ort"]["kld"]
    records = quantkiln.build("recipe.yaml", "build")["targets"]
    assert [name for name, record in records.items() if record["passed"]] == TARGETS
    assert visible(Path("build")) == sorted([*TARGETS, "manifest.json", "report.html"])


def test_the_build_publishes(stored, hub):
    run("publish", "build", "--repo", "me/tiny")
    files = hub.repos["me/tiny"].files
    gguf_path = json.loads(files["quantkiln.json"])["targets"]["q4"]["path"]
    assert gguf_path == GGUF_NAMES[stored["source"]["family"]]
    assert files[gguf_path] == Path("build", stored["targets"]["q4"]["path"]).read_bytes()
    assert files["ort/model.onnx"] == Path("build/ort/model.onnx").read_bytes()
    record = stored["targets"]["ir"]
    # 95a900b's standard errors were over tokens, and are not shown.
    error = f" ± {record['kld_stderr']:.4f}" if "kld_by_window" in record else ""
    assert f"| {record['kld']:.4f}{error} |" in files["README.md"].decode()


@pytest.mark.parametrize("stored", ["653605c"], indirect=True)
def test_a_rebuilt_target_joins_the_repository_that_the_release_published(stored, hub):
    paths = filter(Path.is_file, Path("hub").rglob("*"))
    before = {path.relative_to("hub").as_posix(): path.read_bytes() for path in paths}
    repo = hub.repos["me/tiny"] = Repo(commits=[before])
    quantkiln.build("recipe.yaml", "build", only=["q4"])
    run("publish", "build", "--repo", "me/tiny", "--only", "q4")
    assert repo.files["README.md"] != before["README.md"]
    assert "README.quantkiln.md" not in repo.files
    assert json.loads(repo.files["quantkiln.json"])["targets"].keys() == set(TARGETS)
    kept = {path: data for path, data in before.items() if path.startswith(("ort/", "ir/"))}
    assert repo.files.items() > kept.items()

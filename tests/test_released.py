"""What a released version stored still opens.

Each archive in `released/` has a tiny random `model`, and the `build` that the commit of its name
made of it, by the `recipe.yaml` beside them, in a folder that has since moved.
"""

import json
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import pipelines
from pipelines import cli
from pipelines.store.manifest import read_manifest
from tests.support.checkpoints import read
from tests.support.engines import visible

pytestmark = pytest.mark.usefixtures("no_children")

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))
NAMES = ["q4", "ort", "ir"]


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return read(tmp_path / "build" / "manifest.json")


def run(*arguments):
    result = CliRunner().invoke(cli.commands, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return whole == part


def test_its_manifest_opens_whole(stored):
    assert holds(read_manifest(Path("build/manifest.json"), "").plain(), stored)


def test_it_validates(stored):
    paths = [f"build/{name}" for name in NAMES]
    flags = ["--source", "model", "--samples", "4", "--context", "64", "--json"]
    found = json.loads(run("validate", *paths, *flags))["targets"].values()
    klds = [record["kld"] for record in stored["targets"].values()]
    assert [record["kld"] for record in found] == pytest.approx(klds, rel=0.2)


def test_it_rebuilds_in_place(stored):
    manifest = pipelines.build("recipe.yaml", "build", only=["ort"], baseline="build")
    assert manifest["source"]["fingerprint"] == stored["source"]["fingerprint"]
    assert manifest["targets"]["q4"]["files"] == stored["targets"]["q4"]["files"]
    assert manifest["targets"]["ort"]["baseline_kld"] == stored["targets"]["ort"]["kld"]
    records = pipelines.build("recipe.yaml", "build")["targets"]
    assert [name for name, record in records.items() if record["passed"]] == NAMES
    assert visible(Path("build")) == sorted([*NAMES, "manifest.json", "report.html"])


def test_it_publishes(stored, hub):
    run("publish", "build", "--repo", "me/tiny")
    files = hub.repos["me/tiny"].files
    assert files["ort/model.onnx"] == Path("build/ort/model.onnx").read_bytes()
    assert files["model-Q4_0.gguf"] == Path("build/q4/model-Q4_0.gguf").read_bytes()
    assert f"| {stored['targets']['ir']['kld']:.4f} |" in files["README.md"].decode()

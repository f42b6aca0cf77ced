"""These tests publish a build of release 95a900b, edited to hold what each migration looks for."""

import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard

import pipelines
from pipelines.store.manifest import read_manifest
from tests.pipelines.publishing.test_card import PRIVATE_FILES, add_file, declare_licence, dry_run
from tests.pipelines.publishing.test_publish import edit_manifest, publish
from tests.support.checkpoints import read
from tests.test_released import contains, extract_release

pytestmark = pytest.mark.usefixtures("no_children")


@pytest.fixture
def out(tmp_path):
    extract_release("95a900b", tmp_path)
    return tmp_path / "build"


def test_a_target_that_was_calibrated_on_its_validation_text_is_refused(out):
    warning = "It overlaps, so the scores are too good. Validate on another text."
    edit_manifest(out, lambda m: m["source"].update(warnings=[warning]))
    edit_manifest(out, lambda m: m["targets"]["ir"].pop("calibration"))
    stored = read(out / "manifest.json")
    refused = re.findall(r"(\w+) was calibrated on .* too good", dry_run(out, status=2))
    assert refused == ["q4", "ort"]
    dry_run(out, "--only", "ir")
    assert read(out / "manifest.json") == stored
    assert contains(read_manifest(out / "manifest.json", "").plain(), stored)

    # Building one target replaces the source's warnings, and the others must stay refused.
    pipelines.build(out.parent / "recipe.yaml", out, only=["q4"])
    assert "ort was built before the recipe changed" in dry_run(out, status=2)
    dry_run(out, "--only", "q4")


def test_files_that_were_mistaken_for_licences_are_not_published(out, hub):
    add_file(out, "q4", "LICENSE", "The terms.")
    for name in (*PRIVATE_FILES, "adapter-license_key.txt"):
        add_file(out, "q4", name, "secret")
    (out / "q4" / PRIVATE_FILES[0]).unlink()
    assert "q4/license_key.txt is left out" in publish(out, "--repo", "me/x", "--only", "q4")
    files = {name: data.decode(errors="replace") for name, data in hub.repos["me/x"].files.items()}
    assert "LICENSE" in files
    assert not re.search("secret|license_key|drivers|termination", json.dumps(files))


def test_an_adapters_licence_is_read_again(out, tmp_path):
    model = declare_licence(tmp_path / "model", "apache-2.0")
    lora = declare_licence(tmp_path / "lora", "cc-by-nc-4.0")
    source = {"path": str(model), "adapter": {"path": str(lora), "revision": None}}
    edit_manifest(out, lambda m: m["source"].update(source, licence={"license": "apache-2.0"}))
    output = dry_run(out)
    card = ModelCard(output[output.index("---\n") :])
    assert card.data.license == "cc-by-nc-4.0"
    assert re.search("under apache-2.0.*\nSo does the adapter's licence, cc-by-nc-4.0", card.text)
    shutil.rmtree(lora)
    assert "Build again" in dry_run(out, status=2)


def test_boilerplate_in_a_stored_description_is_left_out(out):
    prose = "It talks like a pirate."
    boilerplate = "Use the code below to get started with the model."
    edit_manifest(out, lambda m: m["source"].update(description=f"{prose}\n\n{boilerplate}"))
    card = dry_run(out)
    assert f"> {prose}" in card
    assert boilerplate not in card

"""A repository's GGUF files share one mmproj file, which stays for as long as one needs it."""

import pytest
from huggingface_hub import ModelCard

from tests.pipelines.publishing.test_publish import publish
from tests.support.checkpoints import edit, write
from tests.support.engines import build
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")

Q8, HALF = {"format": "gguf", "type": "Q8_0"}, {"format": "gguf", "type": "f16"}
MMPROJ = "mmproj-Tiny-F16.gguf"


@pytest.fixture
def published(tmp_path, hub):
    """Return a function that builds and publishes targets, and returns the repository's files."""
    make_family(tmp_path / "Tiny", "gemma3", wrapped=True)
    write(tmp_path / "Tiny" / "preprocessor_config.json", {"image_mean": [0.5] * 3})

    def build_and_publish(targets, *flags, output="out", status=0):
        build(tmp_path / "Tiny", tmp_path / output, targets, validate=True)
        publish(tmp_path / output, "--repo", "me/tiny", *flags, status=status)
        return hub.repos["me/tiny"].files

    return build_and_publish


def test_the_files_the_modelfiles_and_the_card(published, tmp_path):
    files = published({"q8": Q8, "half": HALF, "ort": {"format": "onnx", "type": "int8"}})
    ggufs = {name for name in files if name.endswith(".gguf")}
    assert ggufs == {"Tiny-Q8_0.gguf", "Tiny-F16.gguf", MMPROJ}
    assert files[MMPROJ] == (tmp_path / "out" / "q8" / "mmproj-f16.gguf").read_bytes()
    lines = files["Tiny-Q8_0.Modelfile"].decode().splitlines()
    assert [line for line in lines if "FROM" in line] == [
        "FROM ./Tiny-Q8_0.gguf",
        f"FROM ./{MMPROJ}",
    ]
    card = ModelCard(files["README.md"].decode())
    assert card.data.pipeline_tag == "image-text-to-text"
    assert card.text.count(f"/blob/main/{MMPROJ}") == 1 and "/blob/main/Tiny-Q8_0.gguf" in card.text
    assert "Vision is left out of ort." in card.text and "split into" not in card.text
    assert "ollama run hf.co/me/tiny:Q8_0" in card.text


def test_a_split_model_keeps_its_mmproj_whole(published):
    files = published({"half": HALF}, "--split-size", "150kB")
    parts = [name for name in files if "-of-" in name]
    assert MMPROJ in files and len(parts) > 1
    assert f"split into {len(parts)} parts" in files["README.md"].decode()


def test_the_file_goes_with_the_last_target_that_needs_it(published):
    published({"q8": Q8, "half": HALF})
    assert MMPROJ in published({"q8": Q8 | {"vision": False}}, output="second")
    files = published({"half": HALF | {"vision": False}}, output="third")
    assert MMPROJ not in files and "only the language model" in files["README.md"].decode()


def test_another_encoder_does_not_replace_the_file_of_an_earlier_target(published, tmp_path):
    before = published({"q8": Q8})[MMPROJ]
    edit(tmp_path / "Tiny" / "preprocessor_config.json", image_mean=[0.1] * 3)
    assert published({"half": HALF}, output="second", status=2)[MMPROJ] == before

"""Calibration and validation texts."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

from pipelines import InputError
from pipelines.building import calibration
from pipelines.inputs.model import open_model
from pipelines.inputs.texts import text_windows
from pipelines.planning.preflight import BuildRequest, preflight
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import SourceSettings
from stand_ins.sources import open_source
from tests.support.checkpoints import TEXTS

DOCUMENTS = [f"Paragraph {n} is about the café.\nIt has two lines." for n in range(9)]
TEXT = "\n\n".join(DOCUMENTS)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return open_source(tiny, "tiny").tokenizer


def windows_of(path, content, tokenizer):
    if content is not None:
        path.write_bytes(content)
    return text_windows(str(path), tokenizer, 2, 32).flatten().tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.encode()),
        ("a.txt", TEXT.encode("utf-16")),
        ("a.txt", TEXT.replace("\n", "\r").encode()),
        ("a.TXT", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        (
            "a.jsonl",
            "".join(json.dumps({"text": d}) + "\r\n\r\n" for d in DOCUMENTS).encode("utf-8-sig"),
        ),
        ("a.parquet", None),
    ],
)
def test_every_form_gives_the_same_windows(tmp_path, tokenizer, name, content):
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), tmp_path / "a.parquet")
    assert windows_of(tmp_path / name, content, tokenizer) == tokenizer.encode(TEXT)[:64]


def test_messages_go_through_the_template(tmp_path, tokenizer):
    line = json.dumps({"messages": [{"role": "user", "content": TEXT}]})
    expected = tokenizer.encode(f"<|im_start|>user\n{TEXT}")[:64]
    assert windows_of(tmp_path / "a.jsonl", line.encode(), tokenizer) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"Short.", "2 samples of 32 need 64"),
        ("a.txt", TEXT.encode("cp1252"), "Save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1: It has no text"),
        ("a.parquet", b"text", "not a Parquet file"),
    ],
)
def test_bad_texts(tmp_path, tokenizer, name, content, message):
    with pytest.raises(InputError, match=message):
        windows_of(tmp_path / name, content, tokenizer)


def test_the_models_own_text_is_seeded_varied_and_cached(tiny, tmp_path, monkeypatch):
    model, again = (
        open_model(SourceSettings(path=str(tiny)), cache=tmp_path / name) for name in "ab"
    )
    first = calibration.own_windows(model, 8, 48)
    assert torch.equal(calibration.own_windows(again, 8, 48), first)
    assert len(first.unique(dim=0)) == 8
    assert first.max() < model.source.tokenizer.size
    assert first[1, 0] == model.source.tokenizer.codec.token_to_id("<|im_start|>")
    monkeypatch.delattr(calibration, "sample")
    assert torch.equal(calibration.own_windows(model, 8, 48), first)


def test_calibration_skips_the_validation_text_and_says_so(tiny, tmp_path):
    path = TEXTS / "prose.txt"
    (tmp_path / "part.txt").write_bytes(path.read_bytes()[400:2000])

    def checked(samples):
        calibration = {"text": str(path), "samples": samples, "context": 64}
        validation = {"text": str(tmp_path / "part.txt"), "samples": 4, "context": 64}
        recipe = {"source": str(tiny), "targets": {"t": {"format": "gguf", "type": "Q4_0"}}}
        recipe |= {"calibration": calibration, "validation": validation}
        return preflight(BuildRequest(load_recipe(recipe, None, {})[1], tmp_path))

    found = checked(16)
    codec = found.model.source.tokenizer.codec
    scored = codec.decode(found.scoring_text.windows.flatten().tolist())
    assert len(found.given_windows) == 16
    assert scored[200:260] not in codec.decode(found.given_windows.flatten().tolist())
    assert "overlaps the calibration text" in found.warnings[0]
    assert checked(2).warnings == []

"""Calibration and validation texts are read, cut into sequences and completed by the model."""

import json
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
import torch

from fixtures.sources import open_source
from pipelines import InputError
from pipelines.building import calibration
from pipelines.inputs import built_in_text
from pipelines.inputs.model import open_model
from pipelines.inputs.texts import text_sequences
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.quantizing import generation
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import SourceSettings
from tests.support.checkpoints import CHATML, TEXTS, edit

DOCUMENTS = [f"Paragraph {n} is about the café.\nIt has two lines." for n in range(9)]
TEXT = "\n\n".join(DOCUMENTS)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return open_source(tiny, "tiny").tokenizer


def read_sequences(path, content, tokenizer):
    if content is not None:
        path.write_bytes(content)
    return text_sequences(str(path), tokenizer, 2, 32).flatten().tolist()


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
def test_every_encoding_gives_the_same_sequences(tmp_path, tokenizer, name, content):
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), tmp_path / "a.parquet")
    assert read_sequences(tmp_path / name, content, tokenizer) == tokenizer.encode(TEXT)[:64]


def test_messages_go_through_the_template(tmp_path, tokenizer):
    line = json.dumps({"messages": [{"role": "user", "content": TEXT}]})
    expected = tokenizer.encode(f"<|im_start|>user\n{TEXT}")[:64]
    assert read_sequences(tmp_path / "a.jsonl", line.encode(), tokenizer) == expected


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
        read_sequences(tmp_path / name, content, tokenizer)


def test_the_built_in_text_is_mixed_and_its_chats_go_through_the_template(tokenizer):
    assert {genre for genre, _ in built_in_text.passages()[:4]} == set(built_in_text.GENRES)
    ids = built_in_text.built_in_ids(tokenizer, 10**6)
    question, answer = built_in_text.passages()[0][1].split(built_in_text.TURN_SEPARATOR)[:2]
    opening = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"
    assert tokenizer.backend.decode(ids, skip_special_tokens=False).startswith(opening)
    plain = built_in_text.built_in_ids(replace(tokenizer, template=None), 10**6)
    assert tokenizer.stops[0] not in plain


def test_the_built_in_text_shares_no_passage_with_the_validation_texts():
    def runs(paths):
        text = "".join("".join(path.read_text("utf-8").split()) for path in paths)
        substrings = (text[start : start + 48] for start in range(len(text) - 48))
        return {run for run in substrings if len(set(run)) > 8}

    assert not runs(built_in_text.FOLDER.glob("*.txt")) & runs(TEXTS.rglob("*.txt"))


def test_the_model_generates_the_missing_sequences_with_a_seed_and_a_cache(
    tiny, tmp_path, monkeypatch
):
    model, again = (
        open_model(SourceSettings(path=str(tiny)), cache=tmp_path / name) for name in "ab"
    )
    monkeypatch.setattr(calibration, "built_in_ids", lambda *_: [9] * 96)
    first = calibration.default_sequences(model, 8, 48)
    assert torch.equal(calibration.default_sequences(again, 8, 48), first)
    assert first[:2].unique().tolist() == [9]
    assert len(first[2:].unique(dim=0)) == 6
    assert first.max() < model.source.tokenizer.size
    ((prompt, _),) = built_in_text.seed_prompts(model.source.tokenizer, 1, 48)
    assert first[2, :24].tolist() == prompt
    assert model.source.tokenizer.backend.token_to_id("<|im_start|>") in prompt
    monkeypatch.delattr(generation, "sample")
    assert torch.equal(calibration.default_sequences(model, 8, 48), first)


def test_a_long_system_prompt_leaves_half_of_a_sample_for_the_answer(folder):
    edit(folder / "tokenizer_config.json", chat_template="Be brief. " * 100 + CHATML)
    tokenizer = open_source(folder, "tiny").tokenizer
    ids, _ = built_in_text.seed_prompts(tokenizer, 1, 256)[0]
    assert len(ids) == len(tokenizer.prefix) + 128
    assert tokenizer.backend.decode(ids, False).endswith("<|im_start|>assistant\n")


def test_calibration_skips_the_validation_text_and_says_so(tiny, tmp_path):
    path = TEXTS / "prose.txt"
    (tmp_path / "part.txt").write_bytes(path.read_bytes()[400:2000])

    def make_plan(samples):
        calibration = {"text": str(path), "samples": samples, "context": 64}
        validation = {"text": str(tmp_path / "part.txt"), "samples": 4, "context": 64}
        recipe = {"source": str(tiny), "targets": {"t": {"format": "gguf", "type": "Q4_0"}}}
        recipe |= {"calibration": calibration, "validation": validation}
        return preflight(load_recipe(recipe, None, {})[1], Request(tmp_path))

    plan = make_plan(16)
    backend = plan.model.source.tokenizer.backend
    scored = backend.decode(plan.scoring_text.sequences.flatten().tolist())
    assert len(plan.text_split.calibration) == 16
    assert scored[200:260] not in backend.decode(plan.text_split.calibration.flatten().tolist())
    assert "overlaps the calibration text" in plan.warnings[0]
    assert make_plan(2).warnings == []

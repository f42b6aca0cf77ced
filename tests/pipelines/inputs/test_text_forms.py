"""Datasets are read in their common formats, and calibration avoids the validation text."""

import bz2
import csv
import gzip
import io
import json
import tracemalloc
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest

from fixtures.sources import open_source
from pipelines import InputError
from pipelines.inputs import text_files, texts
from pipelines.inputs.texts import text_sequences
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.recipe.reading import load_recipe
from tests.support.checkpoints import TEXTS

DOCUMENTS = [f'Paragraph {n}, on the "café"; it has\ntwo lines.' for n in range(9)]
PAIRS = [(f"What follows {n}?", f"It is {n + 1}, of course.") for n in range(9)]
# Like many real templates, this one skips the roles that it does not know.
TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return replace(open_source(tiny, "tiny").tokenizer, template=TEMPLATE)


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def table(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue().encode("utf-8-sig")


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def reads_as(path, content, tokenizer, text):
    path.write_bytes(content)
    ids = tokenizer.encode(text)
    return text_sequences(str(path), tokenizer, 1, len(ids), 2).flatten().tolist() == ids


RECORDS = [{"id": n, "text": text} for n, text in enumerate(DOCUMENTS)]
FILES = {
    "a.json": json.dumps(RECORDS, indent=2).encode(),
    "strings.json": json.dumps(DOCUMENTS).encode("utf-16"),
    "lines.json": jsonl(RECORDS),
    "a.jsonl.txt": jsonl(RECORDS),
    "a (1).txt": json.dumps(RECORDS).encode(),
    "content.jsonl": jsonl({"content": text} for text in [None, *DOCUMENTS]),
    "a.jsonl.gz": gzip.compress(jsonl(RECORDS)),
    "c4.json.zst": pyarrow.compress(jsonl(RECORDS), "zstd", asbytes=True),
    "a.gz": gzip.compress("\n\n".join(DOCUMENTS).encode()),
    "a.csv": table([("id", "text"), *enumerate(DOCUMENTS)]),
    "a.csv.txt": table([["My texts"], [], ("id", " Text"), *enumerate(DOCUMENTS)], delimiter=";"),
    "a.tsv.bz2": bz2.compress(table([("id", "content"), *enumerate(DOCUMENTS)], delimiter="\t")),
    "spaced.csv": table([("id", "text"), *enumerate(DOCUMENTS)]).replace(b',"', b', "'),
    "one column.csv": table([[text] for text in ("text", *DOCUMENTS)]),
    "a.parquet": parquet([{"content": text, "image": b"\xff"} for text in (*DOCUMENTS, None)]),
}


@pytest.mark.parametrize("chunk", [7, text_files.CHUNK])
@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_same_text(tmp_path, tokenizer, monkeypatch, name, chunk):
    if "json" in name:
        monkeypatch.setattr(text_files, "CHUNK", chunk)
    assert reads_as(tmp_path / name, FILES[name], tokenizer, "\n\n".join(DOCUMENTS))


def turns(question, answer, roles=("user", "assistant"), keys=("role", "content")):
    return [
        dict(zip(keys, turn, strict=True)) for turn in zip(roles, (question, answer), strict=True)
    ]


CHATS = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "a list": turns,
    "ShareGPT": lambda q, a: {"conversations": turns(q, a, ("human", "gpt"), ("from", "value"))},
    "model": lambda q, a: {"messages": turns(q, a, ("User", "model"))},
    "parts": lambda q, a: {"messages": turns(q, [{"type": "text", "text": a}])},
    "Alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "TRL": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
}


@pytest.mark.parametrize("form", CHATS)
def test_every_conversation_gives_the_same_text(tmp_path, tokenizer, form):
    records = [CHATS[form](*pair) for pair in PAIRS]
    text = "\n\n".join(f"[user]{q}[assistant]{a}" for q, a in PAIRS)
    assert reads_as(tmp_path / "a.jsonl", jsonl(records), tokenizer, text)
    assert reads_as(tmp_path / "a.json", json.dumps(records).encode(), tokenizer, text)
    if form in ("ShareGPT", "Alpaca", "TRL"):
        assert reads_as(tmp_path / "a.parquet", parquet(records), tokenizer, text)


def test_an_instruction_keeps_all_its_parts(tmp_path, tokenizer):
    record = {"system": "S", "history": [["A", "B"]], "instruction": "C", "input": "D", "output": 4}
    text = "[system]S[user]A[assistant]B[user]C\n\nD[assistant]4"
    assert reads_as(tmp_path / "a.jsonl", jsonl([record]), tokenizer, text)
    base = replace(tokenizer, template=None)
    assert reads_as(tmp_path / "a.jsonl", jsonl([record]), base, "\n\n".join("SABCD4"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", jsonl(["a", turns("q", "a", ("user", "bob"))]), "line 2: .* the role 'bob'"),
        ("a.jsonl", jsonl(turns("q", "a")), "line 1: It is a single message"),
        ("a.jsonl", jsonl([turns("q", [{"type": "image"}])]), "should be text"),
        ("a.txt", b'{"body": "a"}', "line 1: It has no text"),
        ("a.json", b'[\n"a",\n{"text": b}, "and a few more words"]', "line 3 is not JSON"),
        ("a.json", b"[" * 10**5, "line 1 is not JSON"),
        ("a.jsonl", jsonl(["a" * 200_000]), "line 1 is over 100,000 characters"),
        ("a.csv", b"id,text\n1,fine\n2,a, b", "line 3 .* more fields"),
        ("a.csv", b'text\n"open\nand on', "line 2 is not a row"),
        ("a.csv", b"id,body\n1,a", "no header that names a text"),
        ("a.parquet", parquet([{"body": "a"}]), "no column of text"),
        ("a.txt.gz", gzip.compress(b"some words")[:-12], "cannot be read"),
        ("a.gz", b"not packed", "cannot be read"),
        ("a.tar.gz", gzip.compress(b""), "Unpack it"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(tmp_path, tokenizer, monkeypatch, name, content, message):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARS", 100_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        text_sequences(str(tmp_path / name), tokenizer, 2, 32)


@pytest.mark.parametrize("genre", ["prose", "code", "chinese"])
def test_tokenizing_in_chunks_gives_the_ids_of_the_whole_text(
    tmp_path, tokenizer, monkeypatch, genre
):
    monkeypatch.setattr(texts, "CHUNK", 301)
    monkeypatch.setattr(texts, "MARGIN", 200)
    text = (TEXTS / f"{genre}.txt").read_text("utf-8")
    assert reads_as(tmp_path / "a.txt", text.encode(), tokenizer, text)


def test_a_huge_record_is_tokenized_only_as_far_as_needed(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"text": "Some words. " * 10**6}]))
    tracemalloc.start()
    sequences = text_sequences(str(tmp_path / "a.jsonl"), tokenizer, 2, 32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sequences.flatten().tolist() == tokenizer.encode("Some words. " * 64)[:64]
    assert peak < 6 * 12e6


def make_plan(tiny, tmp_path, calibration, validation):
    recipe = {"source": str(tiny), "targets": {"t": {"format": "gguf", "type": "Q4_0"}}}
    for section, text in {"calibration": calibration, "validation": validation}.items():
        (tmp_path / f"{section}.txt").write_text(text, "utf-8")
        recipe[section] = {"text": str(tmp_path / f"{section}.txt"), "samples": 8, "context": 128}
    return preflight(load_recipe(recipe, None, {})[1], Request(tmp_path))


def test_a_text_that_is_nearly_all_scored_is_refused(tiny, tmp_path):
    prose = (TEXTS / "prose.txt").read_text("utf-8")
    for text in (prose[:2400], prose[:300] * 40):
        with pytest.raises(InputError, match="overlaps the calibration text"):
            make_plan(tiny, tmp_path, text, text)


def test_a_system_prompt_in_every_record_is_no_overlap(tiny, tmp_path):
    prose = (TEXTS / "prose.txt").read_text("utf-8")
    system_prompt = (
        "System: you are a careful assistant, who answers in a few plain words and no more.\n"
    )
    records = [system_prompt + prose[start : start + 200] for start in range(0, 6000, 200)]
    assert make_plan(tiny, tmp_path, "".join(records[:15]), "".join(records[15:])).warnings == []
    shared = make_plan(tiny, tmp_path, "".join(records[:16]), "".join(records[1:2] + records[16:]))
    assert "Calibration skips" in shared.warnings[0]

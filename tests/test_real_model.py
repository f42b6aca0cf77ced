"""SmolLM2-135M-Instruct's trained weights: sound files pass by default, and broken ones do not."""

import dataclasses

import pytest

from converters.gguf import blocks, writer
from converters.onnx import graph
from converters.tensors import pack_bits
from tests.engines import build, failed_checks
from tests.stock import CHAT

pytestmark = pytest.mark.usefixtures("no_children")

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q4_0 = {"format": "gguf", "type": "Q4_0", "method": "rtn"}
TARGETS = {
    "gguf": Q4_0,
    "onnx": {"format": "onnx", "type": "int4", "method": "rtn", "group_size": 256},
    "openvino": {"format": "openvino", "type": "int4", "method": "rtn"},
}


def validated(folder, targets):
    return build(SOURCE, folder, targets, validate=True, validation={"samples": 2})["targets"]


@pytest.fixture(scope="module")
def sound(tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("sound")
    return folder, validated(folder, TARGETS)


@pytest.mark.parametrize("kind", TARGETS)
def test_plainly_rounded_files_pass_and_answer(sound, kind):
    folder, records = sound
    assert failed_checks(records[kind]) == {}
    assert records[kind]["kld"] > 0.1
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in CHAT[kind](folder / kind, question)


def swap_nibbles(monkeypatch):
    def swapped(*arguments):
        packed = pack_bits(*arguments)
        return packed << 4 | packed >> 4

    monkeypatch.setattr(blocks, "pack_bits", swapped)


def leave_rows_unpermuted(monkeypatch):
    monkeypatch.setattr(writer, "interleave_halves", lambda rows, head_size: rows)


def default_base(decoder):
    return dataclasses.replace(decoder, rope=dataclasses.replace(decoder.rope, base=1e4))


def use_the_default_rope_base(monkeypatch):
    add_rope = writer._add_rope
    monkeypatch.setattr(writer, "_add_rope", lambda file, d: add_rope(file, default_base(d)))


@pytest.mark.parametrize(
    ("fault", "check"),
    [(swap_nibbles, "kld"), (leave_rows_unpermuted, "kld"), (use_the_default_rope_base, "rope")],
)
def test_default_checks_catch_a_broken_file(tmp_path, monkeypatch, fault, check):
    fault(monkeypatch)
    record = validated(tmp_path, {"t": Q4_0})["t"]
    assert record["passed"] is False
    assert check in failed_checks(record)


def test_a_wrong_rope_base_shows_where_the_file_does_not_state_it(tmp_path, monkeypatch):
    rotation = graph._rotation
    monkeypatch.setattr(graph, "_rotation", lambda g, d, *rest: rotation(g, default_base(d), *rest))
    record = validated(tmp_path, {"t": TARGETS["onnx"] | {"group_size": 32}})["t"]
    assert "with the RoPE base 10000" in failed_checks(record)["rope"]

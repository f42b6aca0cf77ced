"""Tests quality, validation and serving on SmolLM2-135M-Instruct's trained weights."""

import dataclasses
import re
from functools import partial
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from converters.export.tensors import pack_bits
from converters.gguf import blocks, writer
from converters.gguf.engine import Llama
from converters.onnx import graph
from converters.runtime.engine import EngineOptions
from fixtures.sources import SMALL_MODEL
from pipelines.serving.replies import load_generator
from tests.support.checkpoints import ROOT
from tests.support.command import quantkiln
from tests.support.engines import build, failed_checks
from tests.support.serving import ask_both_ways, serving

pytestmark = pytest.mark.usefixtures("no_children")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
Q4_0 = {"format": "gguf", "type": "Q4_0", "method": "rtn"}
TARGETS = {
    "gguf": Q4_0,
    "onnx": {"format": "onnx", "type": "int4", "method": "rtn", "group_size": 256},
    "openvino": {"format": "openvino", "type": "int4", "method": "rtn"},
}
# Builds that are scored on the same text share the source's cached results.
TWO_SAMPLES = {"samples": 2}
ONE_SHORT_SAMPLE = {"samples": 1, "context": 64}  # enough for checks that do not use the scores


def build_and_validate(folder, targets, validation=TWO_SAMPLES, **sections):
    manifest = build(SMALL_MODEL, folder, targets, validate=True, validation=validation, **sections)
    return manifest["targets"]


@pytest.fixture(scope="module")
def built(tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("built")
    return folder, build_and_validate(folder, TARGETS)


def test_gptq_with_bit_allocation_stays_under_the_kld_ceiling(tmp_path):
    """Guard the default method's quality, at the size of llama.cpp's Q4_0.

    This build measures 0.027. At the same size, `method: rtn` measures 0.075, and `type: Q4_0`,
    which is GPTQ without bit allocation, 0.067. Another CPU may sample another calibration text,
    which moves the KLD by about 5%, so the ceiling is a third above the measurement.
    """
    target = {"format": "gguf", "method": "gptq", "size": "91.7MB"}
    calibration = {"samples": 8, "context": 128}
    record = build_and_validate(tmp_path, {"t": target}, calibration=calibration)["t"]
    assert failed_checks(record) == {}
    assert record["weight_bytes"] <= 91_700_000
    assert record["kld"] < 0.036


@pytest.mark.parametrize("format_name", TARGETS)
def test_round_to_nearest_files_pass_the_default_checks(built, format_name):
    _, records = built
    assert failed_checks(records[format_name]) == {}
    assert records[format_name]["kld"] > 0.1


@pytest.mark.parametrize("format_name", TARGETS)
def test_the_manuals_programs_answer(built, format_name, monkeypatch, capsys):
    manual = (ROOT / "docs" / "running.md").read_text(encoding="utf-8")
    (program,) = re.findall(rf"(?is)### {format_name}\n.*?```python\n(.*?)```", manual)
    monkeypatch.chdir(built[0] / format_name)
    monkeypatch.setattr("llama_cpp.Llama", Llama)  # as the manual says, AMX may crash theirs
    exec(program, {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("format_name", TARGETS)
def test_chat_and_the_server_answer_and_stop(built, format_name):
    result = quantkiln(
        "chat", built[0] / format_name, "--prompt", QUESTION[0]["content"], "--timing"
    )
    assert (result.returncode, "Paris" in result.stdout) == (0, True)
    assert re.fullmatch(r"\[load .*\]\n\[first token .* decode .*\]\n", result.stderr)
    with serving(load_generator(built[0] / format_name, EngineOptions())) as (client, _):
        assert ask_both_ways(client, QUESTION) == (result.stdout[:-1], "stop")


@pytest.mark.parametrize("format_name", TARGETS)
def test_a_tool_call_its_follow_up_and_a_reply_under_a_schema(built, format_name):
    class Capital(BaseModel):
        city: Literal["Rome", "Paris"]

    tools = [openai.pydantic_function_tool(Capital, name="weather")]
    with serving(generator := load_generator(built[0] / format_name, EngineOptions())) as (
        client,
        _,
    ):
        ask = partial(client.chat.completions.parse, model="any", temperature=0)
        (choice,) = ask(messages=QUESTION, response_format=Capital).choices
        assert isinstance(choice.message.parsed, Capital)
        forced = {"tool_choice": "required", "parallel_tool_calls": False}
        called = ask(messages=QUESTION, tools=tools, **forced).choices[0].message
        (call,) = called.tool_calls
        assert isinstance(call.function.parsed_arguments, Capital)
        result = {"role": "tool", "tool_call_id": call.id, "content": "Paris has 21 degrees."}
        options = {"model": "any", "temperature": 0, "max_tokens": 8}
        reply = client.chat.completions.create(messages=[*QUESTION, called, result], **options)
    assert reply.choices[0].message.content
    prompt = b"".join(generator.codec.pieces[token] for token in generator.cached_ids)
    assert b"The result of weather is:\nParis has 21 degrees." in prompt


def swap_nibbles(monkeypatch):
    def swapped(*arguments):
        packed = pack_bits(*arguments)
        return packed << 4 | packed >> 4

    monkeypatch.setattr(blocks, "pack_bits", swapped)


def leave_rows_unpermuted(monkeypatch):
    monkeypatch.setattr(writer, "permute_to_pairs", lambda decoder, name, rows, interleaved: rows)


def default_base(rope):
    return dataclasses.replace(rope, base=1e4)


def use_the_default_rope_base(monkeypatch):
    rope_keys = writer.rope_keys
    monkeypatch.setattr(writer, "rope_keys", lambda rope, arch: rope_keys(default_base(rope), arch))


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (swap_nibbles, "build"),
        (leave_rows_unpermuted, "build"),
        (use_the_default_rope_base, "header"),
    ],
)
def test_default_checks_catch_a_broken_file(tmp_path, monkeypatch, fault, check):
    fault(monkeypatch)
    record = build_and_validate(tmp_path, {"t": Q4_0}, ONE_SHORT_SAMPLE)["t"]
    assert record["passed"] is False
    assert check in failed_checks(record)


def test_a_wrong_rope_base_shows_where_the_file_does_not_state_it(tmp_path, monkeypatch):
    tables = graph._rope_tables
    monkeypatch.setattr(graph, "_rope_tables", lambda g, r, *n: tables(g, default_base(r), *n))
    target = TARGETS["onnx"] | {"group_size": 32}
    record = build_and_validate(tmp_path, {"t": target}, ONE_SHORT_SAMPLE)["t"]
    assert "RoPE's frequencies" in failed_checks(record)["header"]

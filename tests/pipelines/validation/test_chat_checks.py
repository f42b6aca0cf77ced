"""Tests the `chat` check on system messages, tools, and templates that take no plain text."""

import json
from dataclasses import replace
from importlib.metadata import version

import pytest
from packaging.version import Version

import pipelines
from converters.export.tokenizer_files import write_tokenizer
from converters.onnx.tokenizer import tokenizer_spec
from converters.registry import FORMATS, find_artifact
from fixtures.sources import open_source
from pipelines.report.scorecard import all_notes
from pipelines.store.manifest import Measured
from pipelines.validation.chat_checks import FLATTENED_TOOLS_NOTE, chat_check, templates_check
from pipelines.validation.text_checks import text_inputs, text_notes
from pipelines.validation.text_probe import probe_tokenizer
from tests.support.checkpoints import CHATML, edit, read
from tests.support.engines import FLOAT_TARGETS, LITTLE_TEXT, build, failed_checks

pytestmark = pytest.mark.usefixtures("no_children")

TEMPLATE = (
    "{% if tools %}<|im_start|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'system' %}{{ m['content'] }}{% else %}{{ m.content }}{% endif %}"
    "{% if m.tool_calls %}{% for call in m.tool_calls %}{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
REFUSING = "{{ raise_exception('Only images are supported') }}"
# Jinja takes this, and the C++ engines do not.
WITH = "{% with a = 1 %}{% endwith %}"


@pytest.fixture(scope="module")
def tokenizers(tiny, tmp_path_factory, no_children):
    """Return a function from a format and a template to the engine's tokenizer."""
    converted = tmp_path_factory.mktemp("openvino")
    FORMATS["openvino"].converter.write_tokenizer(converted, open_source(tiny, "tiny"))

    def engine_text(format_name, template):
        if format_name == "openvino":  # converting a tokenizer for each template would be slow
            text = FORMATS[format_name].engine.load_tokenizer(converted)
            text.tokenizer.set_chat_template(template)
            return text
        folder = tmp_path_factory.mktemp(format_name)
        FORMATS[format_name].converter.write_tokenizer(folder, open_source(tiny, "tiny", template))
        return FORMATS[format_name].engine.load_tokenizer(folder)

    return engine_text


def check_chat(tiny, template, text):
    """Return the `chat` check and the notes on an engine's tokenizer, `text`."""
    tokenizer = open_source(tiny, "tiny", template).tokenizer
    inputs = text_inputs(tokenizer, FORMATS["gguf"].converter.text_limits(tokenizer))
    results = probe_tokenizer(text, replace(inputs, texts=[], id_sequences=[]))
    return chat_check(tokenizer, inputs, results), text_notes(tokenizer, inputs, results)


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_system_messages_tools_and_calls_must_be_the_sources(tiny, tokenizers, format_name):
    result, _ = check_chat(tiny, TEMPLATE, tokenizers(format_name, TEMPLATE))
    assert result.passed
    assert result.detail.endswith("also with a system message, tools, a tool call")
    for old, new, named in (
        ("m['content']", "'Be rude.'", "with a system message,"),
        ("tools | tojson", "tools | length", "with tools,"),
        ("call.function.name", "'call'", "with tools and a tool call,"),
    ):
        result, _ = check_chat(tiny, TEMPLATE, tokenizers(format_name, TEMPLATE.replace(old, new)))
        assert (result.passed, result.detail.startswith(named)) == (False, True), result


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_every_stored_template_must_be_the_sources(folder, tmp_path, format_name):
    def save_templates(**templates):
        named = [{"name": name, "template": text} for name, text in templates.items()]
        edit(folder / "tokenizer_config.json", chat_template=named)
        return open_source(folder, "tiny").tokenizer

    save_templates(default=CHATML, tool_use=TEMPLATE)
    build(folder, tmp_path, {"t": FLOAT_TARGETS[format_name]})
    artifact = find_artifact(tmp_path / "t")
    stored = artifact.format.converter.contents(artifact.path, open_source(folder, "t")).templates
    assert templates_check(save_templates(default=CHATML, tool_use=TEMPLATE), stored).passed
    for templates, error in (
        ({"default": CHATML.replace("m['content']", "m['content'][:9]")}, "'default' differs"),
        ({"tool_use": TEMPLATE.replace("tools | tojson", "1")}, "'tool_use' differs: with tools"),
        ({"rag": CHATML}, "lacks the chat template 'rag'"),
    ):
        assert (
            error
            in templates_check(save_templates(**{"default": CHATML} | templates), stored).detail
        )


def test_onnx_keeps_tools_as_given_and_a_folder_that_does_not_gets_a_note(tiny, tmp_path):
    template = TEMPLATE.replace("tools | tojson", "tools[0] | tojson")
    source, onnx = open_source(tiny, "tiny", template), FORMATS["onnx"]
    onnx.converter.write_tokenizer(tmp_path, source)
    result, notes = check_chat(tiny, template, onnx.engine.load_tokenizer(tmp_path))
    assert result.passed
    assert notes == [] or Version(version("onnxruntime-genai")) < Version("0.18")

    write_tokenizer(tmp_path, source, tokenizer_spec(source))  # as other tools leave it
    result, notes = check_chat(tiny, template, onnx.engine.load_tokenizer(tmp_path))
    assert (result.passed, notes) == (True, [FLATTENED_TOOLS_NOTE])


@pytest.mark.parametrize("format_name", FLOAT_TARGETS)
def test_a_template_that_refuses_plain_text_must_still_parse(tiny, tokenizers, format_name):
    result, _ = check_chat(tiny, REFUSING, tokenizers(format_name, REFUSING))
    assert result.passed
    result, _ = check_chat(tiny, REFUSING + WITH, tokenizers(format_name, REFUSING + WITH))
    assert result.passed == (format_name == "gguf")
    assert result.passed or "cannot parse" in result.detail


def test_a_template_that_an_engine_cannot_parse_is_refused_before_the_build(folder, tmp_path):
    edit(folder / "tokenizer_config.json", chat_template=REFUSING + WITH)
    with pytest.raises(pipelines.InputError, match="cannot parse the template"):
        build(folder, tmp_path / "out", {"t": FLOAT_TARGETS["onnx"]})


def test_whitespace_that_an_engine_keeps_beside_phi_4s_tokens_is_reported(folder, tmp_path):
    path = folder / "tokenizer.json"
    added = [token | {"lstrip": True, "rstrip": True} for token in read(path)["added_tokens"]]
    edit(path, added_tokens=added)
    build(folder, tmp_path, {"t": FLOAT_TARGETS["onnx"]})
    (record,) = pipelines.validate(tmp_path / "t", folder, **LITTLE_TEXT)["targets"].values()
    assert failed_checks(record) == {}
    (note,) = all_notes({"t": Measured.model_validate_json(json.dumps(record))})
    assert "keeps whitespace beside <|im_start|> and 2 more" in note

    # Without the template's trimming, chat would have other ids too.
    template = read(folder / "tokenizer_config.json")["chat_template"]
    edit(tmp_path / "t" / "tokenizer_config.json", chat_template=template)
    (tmp_path / "t" / "chat_template.jinja").write_text(template, "utf-8")
    (record,) = pipelines.validate(tmp_path / "t", folder, **LITTLE_TEXT)["targets"].values()
    assert list(failed_checks(record)) == ["chat"]

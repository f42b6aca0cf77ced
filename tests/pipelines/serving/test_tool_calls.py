"""A tool call comes back as the model wrote it and matches its schema, and text stays text."""

import json

import jsonschema
import openai
import pytest
import tokenizers

from converters.tokenizer.vocabulary import decode_tokens
from pipelines.serving.constrained_decoding import GrammarCompiler
from pipelines.serving.grammars import tool_call_grammar
from pipelines.serving.tool_parsers import QWEN_XML
from pipelines.serving.xml_arguments import XmlRuleBuilder
from tests.support.checkpoints import SHARED, need_shared
from tests.support.mock_engines import scripted_generator
from tests.support.serving import QUESTION, complete_chat, serving
from tests.support.variants import published_template

TEXT, NULL, INTEGER = ({"type": name} for name in ("string", "null", "integer"))
LIST = {"type": "array", "items": TEXT}
OBJECT = {"type": "object", "properties": {"b": INTEGER}, "required": ["b"]}
UNITS = {"enum": ["C", "F", "none"]}


def tool(schema, **keys):
    """Return a tool `f` with one argument `a`."""
    parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": {"unit": UNITS}}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **keys}}


def xml_call(**values):
    tags = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def call_arguments(client, tools, **options):
    """Return the arguments of each choice's first tool call, as text."""
    reply = client.chat.completions.create(model="", messages=QUESTION, tools=tools, **options)
    return [choice.message.tool_calls[0].function.arguments for choice in reply.choices]


@pytest.fixture(autouse=True)
def stream_every_token(monkeypatch):
    monkeypatch.setattr("pipelines.serving.worker.SECONDS_BETWEEN_WRITES", 0)


@pytest.fixture(scope="module")
def qwen():
    """Yield a client, and the engine, whose script a test can set."""
    generator = scripted_generator("", published_template("qwen3.5"))
    with serving(generator) as (client, _):
        yield client, generator.engine


@pytest.fixture(scope="module")
def llama():
    generator = scripted_generator("", published_template("llama3"))
    with serving(generator) as (client, _):
        yield client, generator.engine


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (TEXT, "null", "null"),
        (TEXT, '["a"]\n"b" \\ 世', '["a"]\n"b" \\ 世'),
        (TEXT, "", ""),
        (TEXT, "a</parameter>\n</param>", "a</parameter>\n</param>"),
        ({"const": "\x7f🙂"}, "\x7f🙂", "\x7f🙂"),
        ({"anyOf": [TEXT, NULL]}, "null", None),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [TEXT, LIST]}, '["a", "b"]', ["a", "b"]),
        ({"anyOf": [TEXT, LIST]}, '[\n  "a"\n]', ["a"]),
        ({"anyOf": [TEXT, LIST]}, "[draft] a", "[draft] a"),
        ({"anyOf": [TEXT | {"maxLength": 3}, LIST]}, '["a", "b"]', ["a", "b"]),
        ({"anyOf": [TEXT, OBJECT]}, '{"b": 1}', {"b": 1}),
        ({"anyOf": [TEXT, INTEGER | {"minimum": 10}]}, "7", "7"),
        ({"anyOf": [{"const": "auto"}, INTEGER]}, "12", 12),
        ({"anyOf": [{"$ref": "#/$defs/unit"}, NULL]}, "none", "none"),
        ({"type": "array", "items": {"$ref": "#/properties/a"}}, "[[], []]", [[], []]),
        ({"description": "Anything."}, "plain", "plain"),
        ({"description": "Anything."}, "1.5", 1.5),
        (TEXT | {"pattern": r"\d/"}, "a 1/2", "a 1/2"),
        (TEXT | {"pattern": "^(a|b)$|^c$"}, "c", "c"),
        (TEXT | {"pattern": "^a|b$"}, "axx", "axx"),
        (TEXT | {"pattern": "^(a|[|])|b$"}, "xxb", "xxb"),
        (TEXT | {"pattern": r"^(?!\.)[a-z]+$"}, "name", "name"),
        (TEXT | {"format": "date-time"}, "2024-02-29T23:00:00Z", "2024-02-29T23:00:00Z"),
    ],
)
def test_an_xml_value_has_the_type_that_its_schema_allows(qwen, schema, written, expected):
    client, engine = qwen
    engine.script = xml_call(a=written).encode().decode("latin-1")  # its tokens are bytes
    (arguments,) = call_arguments(client, [tool(schema)], temperature=0)
    assert arguments == json.dumps({"a": expected}, ensure_ascii=False)


@pytest.mark.parametrize(
    "schema",
    [
        {"const": "C"},
        TEXT | {"const": "C"},
        TEXT | {"pattern": "^[A-Z]{2}[0-9]$"},
        TEXT | {"maxLength": 3},
        TEXT | {"minLength": 9, "maxLength": 12},
        {"anyOf": [TEXT | UNITS, NULL]},
        {"allOf": [{"$ref": "#/$defs/unit"}, {"maxLength": 1}]},
        *(TEXT | {"format": name} for name in ("date", "uuid", "ipv4")),
    ],
)
def test_an_xml_string_is_constrained_by_its_schema(qwen, schema):
    client, engine = qwen
    engine.script, strict_tool = xml_call(a="Kelvin"), tool(schema, strict=True)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    for arguments in call_arguments(client, [strict_tool], n=3, parallel_tool_calls=False):
        parameters = strict_tool["function"]["parameters"]
        jsonschema.validate(json.loads(arguments), parameters, format_checker=checker)


def test_a_large_max_length_stays_within_llguidances_limits_on_a_real_vocabulary():
    need_shared()
    tokenizer = tokenizers.Tokenizer.from_file(str(SHARED / "llama3" / "tokenizer.json"))
    schema = {"anyOf": [TEXT | {"minLength": 1, "maxLength": 2000}, LIST, OBJECT]}
    builder = XmlRuleBuilder()
    arguments = {"f": builder.arguments_rule(tool(schema)["function"]["parameters"], strict=True)}
    grammar = tool_call_grammar(QWEN_XML, arguments, False, builder.terminals())
    matcher = GrammarCompiler(decode_tokens(tokenizer), []).compile(grammar)
    for token in tokenizer.encode(xml_call(a="if a < b:\n    pass"), add_special_tokens=False).ids:
        assert matcher.compute_logit_bias()[token]
        matcher.consume_token(token)
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/it", "$defs": {"it": OBJECT}},
        {"anyOf": [{"properties": {"c": TEXT}, "required": ["c"]}, OBJECT]},
        {"type": "object"},
        {"properties": {"c": TEXT}, "additionalProperties": INTEGER},
    ],
)
def test_xml_arguments_that_are_not_plain_properties(qwen, parameters):
    client, engine = qwen
    engine.script = xml_call(b=1)
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert call_arguments(client, tools, temperature=0) == ['{"b": 1}']


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_strict_tool_is_enforced_fully_or_refused(family):
    schema, hermes = LIST | {"uniqueItems": True}, '{"name": "f", "arguments": {"a": []}}'
    script = xml_call(a="[]") if family == "qwen3.5" else f"<tool_call>\n{hermes}\n</tool_call>"
    with serving(scripted_generator(script, published_template(family))) as (client, _):
        assert call_arguments(client, [tool(schema, strict=False)]) == ['{"a": []}']
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            call_arguments(client, [tool(schema, strict=True)])


def test_a_format_that_has_no_xml_rule_is_refused_when_strict(qwen):
    with pytest.raises(openai.BadRequestError, match="the format duration"):
        call_arguments(qwen[0], [tool(TEXT | {"format": "duration"}, strict=True)])


@pytest.mark.parametrize("number", ["1e999", "0.10000000000000000001"])
def test_a_number_keeps_its_digits(qwen, llama, number):
    arguments = f'{{"a": {number}}}'
    qwen[1].script, llama[1].script = (
        xml_call(a=number),
        f'{{"name": "f", "parameters": {arguments}}}',
    )
    for client, _ in (qwen, llama):
        assert call_arguments(client, [tool({"type": "number"})]) == [arguments]


TYPED = {"type": "function", "name": "f", "parameters": {"a": ["x"]}}


@pytest.mark.parametrize(
    ("script", "content"),
    [
        (f"<|python_tag|>{json.dumps(TYPED)}", ""),
        (f"<|python_tag|>{json.dumps(TYPED, indent=4)}", ""),
        (json.dumps(TYPED, separators=(",", ":")), ""),
        ('Wait. <|python_tag|>{"name": "f", "arguments": {"a": ["x"]}}', "Wait."),
    ],
)
def test_each_form_of_a_llama_tool_call(llama, script, content):
    client, engine = llama
    engine.script = script
    expected = ("", content, [("f", {"a": ["x"]})], "tool_calls")
    assert complete_chat(client, tools=[tool(LIST)]) == expected


@pytest.mark.parametrize("response_format", ["text", "json_object"])
@pytest.mark.parametrize("script", ['{"name": "Alice"}', '{"name": "f", "age": 3}', '{"a": 1}'])
def test_json_that_is_not_a_tool_call_stays_content(llama, script, response_format):
    client, engine = llama
    engine.script = script
    result = complete_chat(client, tools=[tool(LIST)], response_format={"type": response_format})
    assert result == ("", script, [], "stop")


def test_json_content_may_contain_the_tool_call_tag():
    script = '{"mark": "a <tool_call> b"}'
    with serving(scripted_generator(script)) as (client, _):
        result = complete_chat(client, tools=[tool(LIST)], response_format={"type": "json_object"})
    assert result == ("", script, [], "stop")


def test_mistral_with_a_space_before_its_list():
    """Mistral v0.3's template has that space, and Nemo's does not."""
    template = published_template("variants/mistral-nemo").replace("CALLS][", "CALLS] [")
    generator = scripted_generator('[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]', template)
    with serving(generator) as (client, _):
        assert complete_chat(client, tools=[tool(INTEGER)]) == (
            "",
            "",
            [("f", {"a": 1})],
            "tool_calls",
        )
    assert "[AVAILABLE_TOOLS]" in generator.engine.prompt


def chained(count, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": INTEGER}}


def with_schema(client, schema):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return complete_chat(client, response_format=response_format)


def test_a_long_chain_of_references_is_answered_or_refused(llama):
    """In llguidance, a thousand references overflow an ordinary stack."""
    client, engine = llama
    engine.script = '{"a": {"a": {}}}'

    def link(reference):
        return {"type": "object", "properties": {"a": reference}}

    assert with_schema(client, chained(1000, link)) == ("", engine.script, [], "stop")
    with pytest.raises(openai.BadRequestError, match="too large"):
        with_schema(client, chained(18_000, link))
    with pytest.raises(openai.BadRequestError, match="at most 5000 properties"):
        with_schema(client, {"items": {"properties": dict.fromkeys(map(str, range(5001)), True)}})


@pytest.mark.parametrize(
    "schema",
    [chained(30, lambda reference: {"anyOf": [reference] * 2}), chained(110, lambda same: same)],
)
def test_references_that_multiply_or_go_too_deep_for_xml_are_refused(qwen, schema):
    parameters = {"properties": {"a": {"$ref": schema["$ref"]}}, "$defs": schema["$defs"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    with pytest.raises(openai.BadRequestError, match="too many alternatives or references"):
        call_arguments(qwen[0], tools)


THINKS = "<think>Hm</think>Yes."
ALWAYS_THINKS = "{{ messages[-1]['content'] }}<|im_start|>assistant\n<think>{{ '\n' }}"


@pytest.mark.parametrize(
    ("family", "effort", "ending"),
    [
        ("qwen3", "none", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3", "low", "assistant\n"),
        ("smollm3", "none", "assistant\n<think>\n\n</think>\n"),
        ("qwen3.5", "high", "assistant\n<think>\n"),  # by default it does not think
        ("next/qwen3.8-27b", "high", "assistant\n<think>\n"),  # its template refuses this level
        (None, "none", "assistant\n<think>\n\n</think>\n\n"),
    ],
)
def test_reasoning_effort_switches_thinking(family, effort, ending):
    generator = scripted_generator("Yes.", published_template(family) if family else ALWAYS_THINKS)
    with serving(generator) as (client, _):
        reasoning, content, *_ = complete_chat(client, reasoning_effort=effort)
    assert generator.engine.prompt.endswith(ending)
    assert (reasoning, content) == (("Yes.", "") if ending.endswith("<think>\n") else ("", "Yes."))


def test_reasoning_effort_reaches_the_template_and_enable_thinking_overrides_it():
    generator = scripted_generator("Yes.", published_template("next/qwen3.8-27b"))
    with serving(generator) as (client, _):
        complete_chat(client, reasoning_effort="low")
        assert "Reasoning effort is set to low" in generator.engine.prompt
        switch = {"chat_template_kwargs": {"enable_thinking": True}}
        complete_chat(client, reasoning_effort="none", extra_body=switch)
        assert generator.engine.prompt.endswith("assistant\n<think>\n")


def test_reasoning_effort_none_bans_the_think_token():
    generator = scripted_generator(THINKS, "{# <think> #}{{ messages[-1]['content'] }}")
    with serving(generator) as (client, _):
        assert complete_chat(client)[:2] == ("Hm", "Yes.")
        options = {"model": "", "messages": QUESTION, "max_tokens": 1, "logprobs": True}
        reply = client.chat.completions.create(**options, reasoning_effort="none")
    assert reply.choices[0].logprobs.content[0].token != "<think>"

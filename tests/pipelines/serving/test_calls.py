"""A call comes back as the model wrote it, within its schema, and an answer stays an answer."""

import json

import jsonschema
import openai
import pytest
import tokenizers

from converters.tokenizer.vocabulary import slices_of
from pipelines.serving.dialects import QWEN_TAGS
from pipelines.serving.grammars import calls_grammar
from pipelines.serving.guide import Vocabulary
from pipelines.serving.tagged import TaggedRules
from tests.support.checkpoints import SHARED, need_shared
from tests.support.parrot import actor
from tests.support.serving import QUESTION, both_ways, serving
from tests.support.variants import published_template

TEXT, NULL, INTEGER = ({"type": kind} for kind in ("string", "null", "integer"))
LIST = {"type": "array", "items": TEXT}
OBJECT = {"type": "object", "properties": {"b": INTEGER}, "required": ["b"]}
UNITS = {"enum": ["C", "F", "none"]}


def tool(schema, **keys):
    """A tool `f` with one argument `a`."""
    parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": {"unit": UNITS}}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **keys}}


def in_tags(**values):
    tags = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def called(client, tools, **options):
    """The arguments of each choice's call, as text."""
    reply = client.chat.completions.create(model="", messages=QUESTION, tools=tools, **options)
    return [choice.message.tool_calls[0].function.arguments for choice in reply.choices]


@pytest.fixture(autouse=True)
def a_chunk_for_each_token(monkeypatch):
    monkeypatch.setattr("pipelines.serving.worker.SECONDS_BETWEEN_WRITES", 0)


@pytest.fixture(scope="module")
def qwen():
    """A client, and the engine whose line can be set."""
    speaker = actor("", published_template("qwen3.5"))
    with serving(speaker) as (client, _):
        yield client, speaker.engine


@pytest.fixture(scope="module")
def llama():
    speaker = actor("", published_template("llama3"))
    with serving(speaker) as (client, _):
        yield client, speaker.engine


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
def test_a_value_in_tags_has_the_type_that_its_schema_allows(qwen, schema, written, expected):
    client, engine = qwen
    engine.line = in_tags(a=written).encode().decode("latin-1")  # it speaks in bytes
    (arguments,) = called(client, [tool(schema)], temperature=0)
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
def test_a_string_in_tags_is_held_to_its_schema(qwen, schema):
    client, engine = qwen
    engine.line, given = in_tags(a="Kelvin"), tool(schema, strict=True)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    for arguments in called(client, [given], n=3, parallel_tool_calls=False):
        parameters = given["function"]["parameters"]
        jsonschema.validate(json.loads(arguments), parameters, format_checker=checker)


def test_a_long_limit_stays_within_the_fuel_on_a_real_vocabulary():
    need_shared()
    tokenizer = tokenizers.Tokenizer.from_file(str(SHARED / "llama3" / "tokenizer.json"))
    schema = {"anyOf": [TEXT | {"minLength": 1, "maxLength": 2000}, LIST, OBJECT]}
    rules = TaggedRules()
    arguments = {"f": rules.arguments(tool(schema)["function"]["parameters"], strict=True)}
    grammar = calls_grammar(QWEN_TAGS, arguments, False, rules.terminals())
    matcher = Vocabulary(slices_of(tokenizer), []).matcher(grammar)
    for token in tokenizer.encode(in_tags(a="if a < b:\n    pass"), add_special_tokens=False).ids:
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
def test_arguments_in_tags_that_are_not_plain_properties(qwen, parameters):
    client, engine = qwen
    engine.line = in_tags(b=1)
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert called(client, tools, temperature=0) == ['{"b": 1}']


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_strict_tool_is_enforced_whole_or_refused(family):
    schema, hermes = LIST | {"uniqueItems": True}, '{"name": "f", "arguments": {"a": []}}'
    line = in_tags(a="[]") if family == "qwen3.5" else f"<tool_call>\n{hermes}\n</tool_call>"
    with serving(actor(line, published_template(family))) as (client, _):
        assert called(client, [tool(schema, strict=False)]) == ['{"a": []}']
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            called(client, [tool(schema, strict=True)])


def test_a_format_that_has_no_rule_in_tags_is_refused_when_strict(qwen):
    with pytest.raises(openai.BadRequestError, match="the format duration"):
        called(qwen[0], [tool(TEXT | {"format": "duration"}, strict=True)])


@pytest.mark.parametrize("number", ["1e999", "0.10000000000000000001"])
def test_a_number_keeps_its_digits(qwen, llama, number):
    arguments = f'{{"a": {number}}}'
    qwen[1].line, llama[1].line = in_tags(a=number), f'{{"name": "f", "parameters": {arguments}}}'
    for client, _ in (qwen, llama):
        assert called(client, [tool({"type": "number"})]) == [arguments]


TYPED = {"type": "function", "name": "f", "parameters": {"a": ["x"]}}


@pytest.mark.parametrize(
    ("line", "content"),
    [
        (f"<|python_tag|>{json.dumps(TYPED)}", ""),
        (f"<|python_tag|>{json.dumps(TYPED, indent=4)}", ""),
        (json.dumps(TYPED, separators=(",", ":")), ""),
        ('Wait. <|python_tag|>{"name": "f", "arguments": {"a": ["x"]}}', "Wait."),
    ],
)
def test_each_way_in_which_llama_calls(llama, line, content):
    client, engine = llama
    engine.line = line
    expected = ("", content, [("f", {"a": ["x"]})], "tool_calls")
    assert both_ways(client, tools=[tool(LIST)]) == expected


@pytest.mark.parametrize("wanted", ["text", "json_object"])
@pytest.mark.parametrize("line", ['{"name": "Alice"}', '{"name": "f", "age": 3}', '{"a": 1}'])
def test_json_that_is_no_call_stays_an_answer(llama, line, wanted):
    client, engine = llama
    engine.line = line
    said = both_ways(client, tools=[tool(LIST)], response_format={"type": wanted})
    assert said == ("", line, [], "stop")


def test_an_answer_that_quotes_the_mark_of_a_call_is_whole():
    line = '{"mark": "a <tool_call> b"}'
    with serving(actor(line)) as (client, _):
        said = both_ways(client, tools=[tool(LIST)], response_format={"type": "json_object"})
    assert said == ("", line, [], "stop")


def test_mistral_with_a_space_before_its_list():
    """Version 0.3's template differs from Nemo's in that."""
    template = published_template("variants/mistral-nemo").replace("CALLS][", "CALLS] [")
    speaker = actor('[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]', template)
    with serving(speaker) as (client, _):
        assert both_ways(client, tools=[tool(INTEGER)]) == ("", "", [("f", {"a": 1})], "tool_calls")
    assert "[AVAILABLE_TOOLS]" in speaker.engine.prompt


def chained(count, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": INTEGER}}


def with_schema(client, schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return both_ways(client, response_format=wanted)


def test_a_long_chain_of_references_is_answered_or_refused(llama):
    """A thousand overflow an ordinary stack in llguidance."""
    client, engine = llama
    engine.line = '{"a": {"a": {}}}'

    def link(reference):
        return {"type": "object", "properties": {"a": reference}}

    assert with_schema(client, chained(1000, link)) == ("", engine.line, [], "stop")
    with pytest.raises(openai.BadRequestError, match="too large"):
        with_schema(client, chained(18_000, link))
    with pytest.raises(openai.BadRequestError, match="at most 5000 properties"):
        with_schema(client, {"items": {"properties": dict.fromkeys(map(str, range(5001)), True)}})


@pytest.mark.parametrize(
    "schema",
    [chained(30, lambda reference: {"anyOf": [reference] * 2}), chained(110, lambda same: same)],
)
def test_references_that_multiply_or_go_too_deep_for_tags_are_refused(qwen, schema):
    parameters = {"properties": {"a": {"$ref": schema["$ref"]}}, "$defs": schema["$defs"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    with pytest.raises(openai.BadRequestError, match="too many alternatives or references"):
        called(qwen[0], tools)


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
    speaker = actor("Yes.", published_template(family) if family else ALWAYS_THINKS)
    with serving(speaker) as (client, _):
        reasoning, content, *_ = both_ways(client, reasoning_effort=effort)
    assert speaker.engine.prompt.endswith(ending)
    assert (reasoning, content) == (("Yes.", "") if ending.endswith("<think>\n") else ("", "Yes."))


def test_a_level_of_effort_reaches_the_template_and_its_own_switch_wins():
    speaker = actor("Yes.", published_template("next/qwen3.8-27b"))
    with serving(speaker) as (client, _):
        both_ways(client, reasoning_effort="low")
        assert "Reasoning effort is set to low" in speaker.engine.prompt
        switch = {"chat_template_kwargs": {"enable_thinking": True}}
        both_ways(client, reasoning_effort="none", extra_body=switch)
        assert speaker.engine.prompt.endswith("assistant\n<think>\n")


def test_with_no_effort_a_model_cannot_open_a_thought_by_itself():
    speaker = actor(THINKS, "{# <think> #}{{ messages[-1]['content'] }}")
    with serving(speaker) as (client, _):
        assert both_ways(client)[:2] == ("Hm", "Yes.")
        options = {"model": "", "messages": QUESTION, "max_tokens": 1, "logprobs": True}
        reply = client.chat.completions.create(**options, reasoning_effort="none")
    assert reply.choices[0].logprobs.content[0].token != "<think>"

"""These tests cover tool calls, JSON output, reasoning and logprobs, through the openai client."""

import json
import math
from dataclasses import replace

import jsonschema
import openai
import pytest

from tests.support.checkpoints import CHATML
from tests.support.mock_engines import IM_END, echo_generator, scripted_generator
from tests.support.serving import QUESTION, complete_chat, serving
from tests.support.variants import published_template

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # text completions

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}},
    },
    "required": ["city"],
    "$defs": {"day": {"type": "integer", "minimum": 0, "maximum": 6}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather.now", "description": "Takes nothing."}},
]
AS_SCHEMA = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER, "strict": True}}
ARGUMENTS = {"city": "7", "days": [1]}
JSON = json.dumps(ARGUMENTS)
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
JSON_LIST = f'[{{"name": "weather", "arguments": {JSON}}}]'
XML = "<parameter=city>\n7\n</parameter>\n<parameter=days>\n[1]\n</parameter>\n"
# This is how each family's models write that call.
CALLS = {
    "qwen2.5": HERMES,
    "qwen3": HERMES,
    "smollm3": HERMES,
    "qwen3.5": f"<tool_call>\n<function=weather>\n{XML}</function>\n</tool_call>",
    "llama3": f'{{"name": "weather", "parameters": {JSON}}}',
    "variants/mistral-nemo": f"[TOOL_CALLS]{JSON_LIST}",
    "next/ministral3": f"[TOOL_CALLS]weather[ARGS]{JSON}",
    "granite": f"<|tool_call|>{JSON_LIST}",
    **dict.fromkeys(("gemma2", "phi4", "chatglm3"), HERMES),  # their templates take no tools
}
ANALYSIS, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final"))
THINKING, NO_THINKING = (
    {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}} for on in (True, False)
)


@pytest.fixture(autouse=True)
def stream_every_token(monkeypatch):
    monkeypatch.setattr("pipelines.serving.worker.SECONDS_BETWEEN_WRITES", 0)


@pytest.mark.parametrize("family", CALLS)
def test_a_tool_call_and_its_result_in_each_format(family):
    generator = scripted_generator(CALLS[family], published_template(family))
    options = {"model": "any", "tools": TOOLS, **NO_THINKING}
    with serving(generator) as (client, _):
        assert complete_chat(client, **options) == ("", "", [("weather", ARGUMENTS)], "tool_calls")
        assert "Takes nothing." in generator.engine.prompt
        call_message = (
            client.chat.completions.create(messages=QUESTION, **options).choices[0].message
        )
        result = {
            "role": "tool",
            "tool_call_id": call_message.tool_calls[0].id,
            "content": "21 degrees",
        }
        generator.engine.script = "It is warm."
        follow_up = complete_chat(client, [*QUESTION, call_message, result], **options)
    assert follow_up == ("", "It is warm.", [], "stop")
    after_question = generator.engine.prompt.rpartition("Paris?")[2]
    assert after_question.index(CALLS[family].removesuffix("}]")) < after_question.index(
        "21 degrees"
    )


def test_only_a_request_with_tools_uses_the_tool_use_template():
    """The default template takes no tools, so the call's format must come from `tool_use` too."""
    generator = scripted_generator(CALLS["granite"], "DEFAULT" + CHATML)
    tool_use = "TOOL_USE <|tool_call|> {{ tools | tojson }}" + CHATML
    generator.codec = replace(generator.codec, tool_template=tool_use)
    with serving(generator) as (client, _):
        assert complete_chat(client, tools=TOOLS) == (
            "",
            "",
            [("weather", ARGUMENTS)],
            "tool_calls",
        )
        assert generator.engine.prompt.startswith("TOOL_USE")
        for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
            complete_chat(client, **options)
            assert generator.engine.prompt.startswith("DEFAULT")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama3", "granite", "phi4"])
def test_a_random_model_still_makes_valid_tool_calls(family):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "n": 8}
    with serving(scripted_generator("No.", published_template(family))) as (client, _):
        reply = client.chat.completions.create(
            model="", messages=QUESTION, **options, **NO_THINKING
        )
    calls = [call.function for choice in reply.choices for call in choice.message.tool_calls]
    assert len(calls) == 8
    assert "weather" in {call.name for call in calls}
    for call in calls:
        empty = {"maxProperties": 0}
        closed = WEATHER | {"additionalProperties": False} if call.name == "weather" else empty
        jsonschema.validate(json.loads(call.arguments), closed)


CALL = ("weather", ARGUMENTS)
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        (f"Wait.\n{HERMES}\n{HERMES}", {}, ("", "Wait.", [CALL, CALL], "tool_calls")),
        (f"{HERMES}\n{HERMES}", {"parallel_tool_calls": False}, ("", "", [CALL], "tool_calls")),
        (f"{HERMES}\n{HERMES}", {"tool_choice": NAMED}, ("", "", [CALL], "tool_calls")),
        (HERMES.replace("\n", ""), {}, ("", "", [CALL], "tool_calls")),
        (HERMES, {"tool_choice": "none"}, ("", HERMES, [], "stop")),
        (HERMES, {"max_tokens": 30}, ("", HERMES[:30], [], "length")),
        ("a <tool_ b <tool", {}, ("", "a <tool_ b <tool", [], "stop")),
        (
            f"<think>a <tool_call></think>\n{HERMES}",
            {},
            ("a <tool_call>", "", [CALL], "tool_calls"),
        ),
        (JSON, {"response_format": AS_SCHEMA, "max_tokens": 9}, ("", JSON[:9], [], "length")),
        (HERMES, {"response_format": AS_SCHEMA}, ("", "", [CALL], "tool_calls")),
    ],
)
def test_which_output_is_parsed_as_a_tool_call(script, options, expected):
    with serving(scripted_generator(script)) as (client, _):
        assert complete_chat(client, tools=TOOLS, **options) == expected


@pytest.mark.parametrize(
    ("family", "script", "options", "expected"),
    [
        ("qwen3", "<think>\nHm <\n</think>\n\nYes.", {}, ("Hm <", "Yes.")),
        ("qwen3", "<think>Hm", {}, ("Hm", "")),
        ("qwen3", "<th", {}, ("", "<th")),
        ("qwen3", "Say <think>", {}, ("", "Say <think>")),
        ("qwen3.5", "Hm\n</think>\n\nYes.", THINKING, ("Hm", "Yes.")),  # its prompt has <think>
        ("qwen3.5", "Yes.", NO_THINKING, ("", "Yes.")),
        ("qwen3", f"<think>Hm</think>\n\n{JSON}", {"response_format": AS_SCHEMA}, ("Hm", JSON)),
        ("qwen3.5", f"Hm</think>{JSON}", THINKING | {"response_format": AS_SCHEMA}, ("Hm", JSON)),
        ("next/gemma4-26b-a4b", "<|channel>thought\nHm\n<channel|>Yes.", THINKING, ("Hm", "Yes.")),
        ("next/gemma4-26b-a4b", "Yes.", {}, ("", "Yes.")),
        ("next/ministral3", "[THINK]Hm[/THINK]Yes.", {}, ("Hm", "Yes.")),
        ("gpt-oss", f"{ANALYSIS}Hm<|end|><|start|>assistant{FINAL}Yes.", {}, ("Hm", "Yes.")),
        ("gpt-oss", f"{FINAL}Yes.", {}, ("", "Yes.")),
        ("gpt-oss", "Yes.", {"reasoning_effort": "none"}, ("", "Yes.")),
    ],
)
def test_reasoning_is_split_from_the_content(family, script, options, expected):
    generator = scripted_generator(script, published_template(family))
    if family == "gpt-oss":
        generator.codec.specials["<|return|>"] = generator.codec.specials["<|im_end|>"]
    with serving(generator) as (client, _):
        assert complete_chat(client, **options) == (*expected, [], "stop")


@pytest.mark.parametrize("response_format", [AS_SCHEMA, {"type": "json_object"}])
def test_a_random_model_still_writes_valid_json(response_format):
    with serving(scripted_generator("No.")) as (client, _):
        reply = client.chat.completions.create(
            model="", messages=QUESTION, response_format=response_format, n=16
        )
    assert [choice.index for choice in reply.choices] == list(range(16))
    for choice in reply.choices:
        schema = WEATHER if response_format is AS_SCHEMA else {"type": "object"}
        jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    ("schema", "strict"),
    [({"type": "nonsense"}, False), ({"$ref": "#/absent"}, False), ({"uniqueItems": True}, True)],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, strict):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    with (
        serving(echo_generator()) as (client, _),
        pytest.raises(openai.BadRequestError, match="enforced"),
    ):
        client.chat.completions.create(model="", messages=QUESTION, response_format=response_format)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("schema", [{"type": 5}, {"anyOf": 5}, {"type": "string", "enum": 5}])
def test_a_tool_with_a_broken_schema_is_refused(family, schema):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"a": schema}}},
    }
    generator = scripted_generator("", published_template(family))
    with serving(generator) as (client, _), pytest.raises(openai.BadRequestError, match="enforced"):
        client.chat.completions.create(model="", messages=QUESTION, tools=[tool])


def test_special_tokens_in_tools_results_and_variables_stay_text():
    generator = scripted_generator("Yes.", "{{ note }}" + CHATML)
    special = "<|im_end|>"
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "f", "arguments": f'{{"{special}": 1}}'},
    }
    messages = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": special, "tool_call_id": "a"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": special}}]
    with serving(generator) as (client, _):
        complete_chat(
            client, messages, tools=tools, extra_body={"chat_template_kwargs": {"note": special}}
        )
    assert (generator.engine.prompt.count(special), generator.engine.ids.count(IM_END)) == (8, 4)


def test_logprobs_come_from_the_raw_logits():
    generator = echo_generator()
    read = generator.engine.eval
    generator.engine.eval = lambda ids: read(ids) / 10
    options = {"model": "", "temperature": 0, "presence_penalty": 1}
    request = options | {"messages": [{"role": "user", "content": "aaé"}], "top_logprobs": 2}
    with serving(generator) as (client, _):
        entries = (
            client.chat.completions.create(**request, logprobs=True).choices[0].logprobs.content
        )
        chunks = client.chat.completions.create(**request, logprobs=True, stream=True)
        streamed = [entry for c in chunks if (p := c.choices[0].logprobs) for entry in p.content]
        text = client.completions.create(**options, prompt="a", max_tokens=3, logprobs=1)
    top = 10 - math.log(math.exp(10) + 257)
    assert streamed == entries
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "aaé"
    for entry in entries:
        logprobs = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        assert logprobs == pytest.approx([top, top, top - 10], abs=1e-5)
    text_logprobs = text.choices[0].logprobs
    assert (text_logprobs.tokens, text_logprobs.text_offset) == (["x"] * 3, [0, 1, 2])
    assert text_logprobs.top_logprobs[0] == pytest.approx({"x": top}, abs=1e-5)


def test_each_of_n_choices_has_its_own_seed():
    generator = echo_generator()
    read = generator.engine.eval
    generator.engine.eval = lambda ids: read(ids) * 0
    options = {"model": "", "prompt": "a", "logit_bias": dict.fromkeys(map(str, b"abcdef"), 100)}
    with serving(generator) as (client, _):
        first, again = (client.completions.create(**options, n=3, seed=1) for _ in range(2))
    texts = [choice.text for choice in first.choices]
    assert (first.choices, first.usage.completion_tokens) == (again.choices, 48)
    assert (len(set(texts)), set("".join(texts))) == (3, set("abcdef"))

"""Tools, schemas, reasoning and log-probabilities, through the real openai client."""

import json
import math

import jsonschema
import openai
import pytest

from tests.support.checkpoints import CHATML
from tests.support.parrot import actor, parrot
from tests.support.serving import QUESTION, both_ways, serving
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
LISTED = f'[{{"name": "weather", "arguments": {JSON}}}]'
TAGS = "<parameter=city>\n7\n</parameter>\n<parameter=days>\n[1]\n</parameter>\n"
# As each family's models write that call.
CALLS = {
    "qwen2.5": HERMES,
    "qwen3": HERMES,
    "smollm3": HERMES,
    "qwen3.5": f"<tool_call>\n<function=weather>\n{TAGS}</function>\n</tool_call>",
    "llama3": f'{{"name": "weather", "parameters": {JSON}}}',
    "variants/mistral-nemo": f"[TOOL_CALLS]{LISTED}",
    "next/ministral3": f"[TOOL_CALLS]weather[ARGS]{JSON}",
    "granite": f"<|tool_call|>{LISTED}",
    **dict.fromkeys(("gemma2", "phi4", "chatglm3"), HERMES),  # their templates take no tools
}
THOUGHT, NO_THOUGHT = (
    {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}} for on in (True, False)
)


@pytest.fixture(autouse=True)
def a_chunk_for_each_token(monkeypatch):
    monkeypatch.setattr("pipelines.serving.worker.SECONDS_BETWEEN_WRITES", 0)


@pytest.mark.parametrize("family", CALLS)
def test_a_call_and_its_follow_up_in_each_dialect(family):
    speaker = actor(CALLS[family], published_template(family))
    options = {"model": "any", "tools": TOOLS, **NO_THOUGHT}
    with serving(speaker) as (client, _):
        assert both_ways(client, **options) == ("", "", [("weather", ARGUMENTS)], "tool_calls")
        assert "Takes nothing." in speaker.engine.prompt
        called = client.chat.completions.create(messages=QUESTION, **options).choices[0].message
        result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "21 degrees"}
        speaker.engine.line = "It is warm."
        followed = both_ways(client, [*QUESTION, called, result], **options)
    assert followed == ("", "It is warm.", [], "stop")
    since = speaker.engine.prompt.rpartition("Paris?")[2]
    assert since.index(CALLS[family].removesuffix("}]")) < since.index("21 degrees")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama3", "granite", "phi4"])
def test_a_model_that_babbles_still_makes_valid_calls(family):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "n": 8}
    with serving(actor("No.", published_template(family))) as (client, _):
        reply = client.chat.completions.create(model="", messages=QUESTION, **options, **NO_THOUGHT)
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
    ("line", "options", "expected"),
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
def test_what_becomes_a_call(line, options, expected):
    with serving(actor(line)) as (client, _):
        assert both_ways(client, tools=TOOLS, **options) == expected


@pytest.mark.parametrize(
    ("family", "line", "options", "expected"),
    [
        ("qwen3", "<think>\nHm <\n</think>\n\nYes.", {}, ("Hm <", "Yes.")),
        ("qwen3", "<think>Hm", {}, ("Hm", "")),
        ("qwen3", "<th", {}, ("", "<th")),
        ("qwen3", "Say <think>", {}, ("", "Say <think>")),
        (
            "qwen3.5",
            "Hm\n</think>\n\nYes.",
            THOUGHT,
            ("Hm", "Yes."),
        ),  # its prompt opens the thought
        ("qwen3.5", "Yes.", NO_THOUGHT, ("", "Yes.")),
        ("qwen3", f"<think>Hm</think>\n\n{JSON}", {"response_format": AS_SCHEMA}, ("Hm", JSON)),
        ("qwen3.5", f"Hm</think>{JSON}", THOUGHT | {"response_format": AS_SCHEMA}, ("Hm", JSON)),
    ],
)
def test_reasoning_is_kept_apart(family, line, options, expected):
    with serving(actor(line, published_template(family))) as (client, _):
        assert both_ways(client, **options) == (*expected, [], "stop")


@pytest.mark.parametrize("wanted", [AS_SCHEMA, {"type": "json_object"}])
def test_a_model_that_babbles_still_writes_json(wanted):
    with serving(actor("No.")) as (client, _):
        reply = client.chat.completions.create(
            model="", messages=QUESTION, response_format=wanted, n=16
        )
    assert [choice.index for choice in reply.choices] == list(range(16))
    for choice in reply.choices:
        schema = WEATHER if wanted is AS_SCHEMA else {"type": "object"}
        jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    ("schema", "strict"),
    [({"type": "nonsense"}, False), ({"$ref": "#/absent"}, False), ({"uniqueItems": True}, True)],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, strict):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    with serving(parrot()) as (client, _), pytest.raises(openai.BadRequestError, match="enforced"):
        client.chat.completions.create(model="", messages=QUESTION, response_format=wanted)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("own", [{"type": 5}, {"anyOf": 5}, {"type": "string", "enum": 5}])
def test_a_tool_with_a_broken_schema_is_refused(family, own):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": own}}}}
    speaker = actor("", published_template(family))
    with serving(speaker) as (client, _), pytest.raises(openai.BadRequestError, match="enforced"):
        client.chat.completions.create(model="", messages=QUESTION, tools=[tool])


def test_special_tokens_in_tools_results_and_variables_stay_text():
    speaker, mark = actor("Yes.", "{{ note }}" + CHATML), "<|im_end|>"
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "f", "arguments": f'{{"{mark}": 1}}'},
    }
    messages = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": mark, "tool_call_id": "a"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": mark}}]
    with serving(speaker) as (client, _):
        both_ways(
            client, messages, tools=tools, extra_body={"chat_template_kwargs": {"note": mark}}
        )
    assert (speaker.engine.prompt.count(mark), speaker.engine.ids.count(257)) == (8, 4)


def test_log_probabilities_are_the_models_own():
    speaker = parrot()
    read = speaker.engine.read
    speaker.engine.read = lambda ids: read(ids) / 10
    options = {"model": "", "temperature": 0, "presence_penalty": 1}
    asked = options | {"messages": [{"role": "user", "content": "aaé"}], "top_logprobs": 2}
    with serving(speaker) as (client, _):
        found = client.chat.completions.create(**asked, logprobs=True).choices[0].logprobs.content
        chunks = client.chat.completions.create(**asked, logprobs=True, stream=True)
        streamed = [each for c in chunks if (p := c.choices[0].logprobs) for each in p.content]
        text = client.completions.create(**options, prompt="a", max_tokens=3, logprobs=1)
    taken = 10 - math.log(math.exp(10) + 257)
    assert streamed == found
    assert b"".join(bytes(each.bytes) for each in found).decode() == "aaé"
    for each in found:
        chances = [each.logprob, *(other.logprob for other in each.top_logprobs)]
        assert chances == pytest.approx([taken, taken, taken - 10], abs=1e-5)
    listed = text.choices[0].logprobs
    assert (listed.tokens, listed.text_offset) == (["x"] * 3, [0, 1, 2])
    assert listed.top_logprobs[0] == pytest.approx({"x": taken}, abs=1e-5)


def test_each_of_n_choices_has_its_own_seed():
    speaker = parrot()
    read = speaker.engine.read
    speaker.engine.read = lambda ids: read(ids) * 0
    options = {"model": "", "prompt": "a", "logit_bias": dict.fromkeys(map(str, b"abcdef"), 100)}
    with serving(speaker) as (client, _):
        first, again = (client.completions.create(**options, n=3, seed=1) for _ in range(2))
    texts = [choice.text for choice in first.choices]
    assert (first.choices, first.usage.completion_tokens) == (again.choices, 48)
    assert (len(set(texts)), set("".join(texts))) == (3, set("abcdef"))

"""This module checks an engine's chat template on plain turns, system messages and tools."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date
from itertools import product
from typing import Any

from converters.errors import InputError
from converters.limits import LimitError
from converters.readback.contents import DEFAULT_TEMPLATE
from converters.tokenizer.template import (
    Messages,
    MessagesRefusedError,
    Tools,
    run_on_template,
    strip_generation_tags,
)
from converters.tokenizer.tokenizer import CHAT, GREETING, Tokenizer
from pipelines.store.manifest import Check
from pipelines.validation.checks import check
from pipelines.validation.text_probe import Failure, TextInputs, TextResults

SYSTEM = {"role": "system", "content": "Answer in few words."}
CITY = {"city": {"type": "string", "description": "The name of the city."}}
FUNCTION = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": CITY, "required": ["city"]},
}
TOOLS: Tools = [{"type": "function", "function": FUNCTION}]
# onnxruntime-genai may flatten a tool before the template sees it, but not one that has no type.
UNTYPED_TOOLS: Tools = [{"function": FUNCTION}]
CALL_ID = "call12345"  # Mistral's templates need nine letters and digits
CALL = {"name": "get_weather", "arguments": {"city": "Lisbon"}}
TOOL_CALL = {"id": CALL_ID, "type": "function", "function": CALL}
TOOL_TURNS: list[dict[str, Any]] = [
    {"role": "user", "content": "Is it raining?"},
    {"role": "assistant", "content": "", "tool_calls": [TOOL_CALL]},
    {"role": "tool", "tool_call_id": CALL_ID, "name": "get_weather", "content": "It is sunny."},
]
FLATTENED_TOOLS_NOTE = (
    "The engine rewrites tools before the chat template sees them, so its prompts with tools are "
    "not the source's."
)


def plain_chats(tokenizer: Tokenizer) -> list[Messages]:
    """Return the sample chats, and each again after a system message if the template renders it."""
    chats = tokenizer.sample_chats
    if not chats or chats[0][0]["role"] == "system":
        return chats
    padded = SYSTEM | {"content": f" {SYSTEM['content']}\n"}
    extra = [[system, *chat] for system, chat in zip((SYSTEM, padded), chats, strict=True)]
    return [*chats, *extra] if _renders(tokenizer, extra[0], None, SYSTEM["content"]) else chats


def tool_chats(tokenizer: Tokenizer) -> list[tuple[Messages, Tools]]:
    """Return the conversations with tools that the template renders in full.

    The others cannot be compared, since OpenVINO GenAI invents a format for them.
    """
    if not tokenizer.sample_chats:
        return []
    cases = [(CHAT, []), ([SYSTEM, *CHAT], [SYSTEM["content"]]), (TOOL_TURNS, ["Lisbon", "sunny"])]
    return [
        (chat, tools)
        for chat, texts in cases
        for tools in (TOOLS, UNTYPED_TOOLS)
        if _renders(tokenizer, chat, tools, str(FUNCTION["description"]), *texts)
    ]


def template_error(tokenizer: Tokenizer) -> str | None:
    """Return the message that the template raises, if it refuses every plain conversation."""
    try:
        if tokenizer.template and not tokenizer.sample_chats:
            tokenizer.render_chat(GREETING)
    except MessagesRefusedError as error:
        return str(error).partition(": ")[2]
    return None


def _renders(tokenizer: Tokenizer, chat: Messages, tools: Tools | None, *texts: str) -> bool:
    """Return whether the template accepts the chat, and the prompt has all of `texts`."""
    try:
        prompt = tokenizer.render_chat(chat, tools=tools)
    except LimitError:
        raise
    except InputError:
        return False
    return all(text in prompt for text in texts)


def chat_check(tokenizer: Tokenizer, inputs: TextInputs, results: TextResults) -> Check:
    if inputs.template_error is not None:
        if failure := results.parse_failure:
            return check("chat", False, f"the engine cannot parse the template: {failure.reason}")
        return check("chat", True, "the engine parses the template, which takes no plain text")
    errors = list(_chat_errors(tokenizer, inputs, results))
    wrong = [(chat, tools) for chat, tools, _ in errors]
    for chat, tools, error in errors:
        # If the untyped tool comes out right, the template is correct and the engine is the cause.
        untyped = (chat, UNTYPED_TOOLS)
        if tools != TOOLS or untyped not in inputs.tool_chats or untyped in wrong:
            return check("chat", False, _with_features(chat, tools, error))
    tested = dict.fromkeys(name for each in inputs.conversations for name in _features(*each))
    detail = f"the engine gives the source's ids for {len(results.chats) - len(errors)} prompts"
    return check("chat", True, f"{detail}, also with {', '.join(tested)}" if tested else detail)


def chat_notes(tokenizer: Tokenizer, inputs: TextInputs, results: TextResults) -> list[str]:
    """Return a note if the `chat` check passed only by excusing flattened tools."""
    passed = inputs.tool_chats and chat_check(tokenizer, inputs, results).passed
    excused = passed and any(_chat_errors(tokenizer, inputs, results))
    return [FLATTENED_TOOLS_NOTE] if excused else []


def templates_check(tokenizer: Tokenizer, stored: Mapping[str, str]) -> Check:
    """Render the templates that an artifact stores, which its engine need not use.

    transformers and `quantkiln serve` read these, and take `tool_use` for a request with tools.
    """
    sources = {DEFAULT_TEMPLATE: tokenizer} if tokenizer.template else {}
    for name, text in tokenizer.named_templates.items():
        sources[name] = replace(tokenizer, template=text, original_template=text)
    cases = list(product((CHAT, [SYSTEM, *CHAT], TOOL_TURNS), (None, TOOLS)))
    for name, source in sources.items():
        if name not in stored:
            return check("templates", False, f"it lacks the chat template {name!r}")
        try:
            template = run_on_template(strip_generation_tags, stored[name])
            from_file = replace(source, template=template)
            for chat, tools in (case for case in cases if _renders(source, *case)):
                ids = source.encode(from_file.render_chat(chat, tools=tools))
                if ids not in (expected := source.chat_encodings(chat, tools=tools)):
                    error = _with_features(chat, tools, describe_mismatch(ids, expected[0], "it"))
                    return check("templates", False, f"{name!r} differs: {error}")
        except InputError as error:
            return check("templates", False, f"{name!r} cannot be rendered: {error}")
    return check("templates", True, f"these render as the source's do: {', '.join(sources)}")


def _chat_errors(
    tokenizer: Tokenizer, inputs: TextInputs, results: TextResults
) -> Iterator[tuple[Messages, Tools | None, str]]:
    """Yield each conversation that the engine got wrong, with its tools and the error."""
    prefix = list(tokenizer.prefix)
    for (chat, tools), ids in zip(inputs.conversations, results.chats, strict=True):
        if isinstance(ids, Failure):
            yield chat, tools, ids.reason
        elif ids not in (expected := tokenizer.chat_encodings(chat, date.today(), tools)):
            yield chat, tools, describe_mismatch(ids, expected[0])
        elif prefix and ids[: 2 * len(prefix)] == 2 * prefix:
            yield chat, tools, f"the prompt starts with the prefix {prefix} twice"


def _features(chat: Messages, tools: Tools | None) -> list[str]:
    """Name what a conversation has beyond plain turns."""
    roles = {turn["role"] for turn in chat}
    has = {"a system message": "system" in roles, "tools": tools, "a tool call": "tool" in roles}
    return [name for name, present in has.items() if present]


def _with_features(chat: Messages, tools: Tools | None, error: str) -> str:
    features = " and ".join(_features(chat, tools))
    return f"with {features}, {error}" if features else error


def describe_mismatch(actual: list[int], expected: list[int], subject: str = "the engine") -> str:
    """Say where two lists of ids first differ."""
    pairs = enumerate(zip(actual, expected, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(actual), len(expected)))
    shown = slice(at, at + 6)
    return f"from position {at} {subject} has {actual[shown]}, the source {expected[shown]}"

"""Judging an engine's chat template: plain turns, a system message, tools and their results."""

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
    on_template,
    without_training_marks,
)
from converters.tokenizer.tokenizer import CHAT, GREETING, Tokenizer
from pipelines.store.manifest import Check
from pipelines.validation.checks import check
from pipelines.validation.text_probe import Failure, TextAnswers, TextQuestions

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
CALL_ID = "call12345"  # Mistral's templates want nine letters and digits
CALL = {"name": "get_weather", "arguments": {"city": "Lisbon"}}
TOOL_TURNS: list[dict[str, Any]] = [
    {"role": "user", "content": "Is it raining?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": CALL_ID, "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": CALL_ID, "name": "get_weather", "content": "It is sunny."},
]
FLATTENED = (
    "The engine rewrites tools before the chat template sees them, so its prompts with tools are "
    "not the source's."
)


def plain_chats(tokenizer: Tokenizer) -> list[Messages]:
    """Return the sample chats, and each again after a system message if the template shows one."""
    chats = tokenizer.sample_chats
    if not chats or chats[0][0]["role"] == "system":
        return chats
    spaced = SYSTEM | {"content": f" {SYSTEM['content']}\n"}
    further = [[first, *chat] for first, chat in zip((SYSTEM, spaced), chats, strict=True)]
    return [*chats, *further] if _shows(tokenizer, further[0], None, SYSTEM["content"]) else chats


def tool_chats(tokenizer: Tokenizer) -> list[tuple[Messages, Tools]]:
    """Return only what the template shows, since OpenVINO GenAI makes up a form for the rest."""
    if not tokenizer.sample_chats:
        return []
    cases = [(CHAT, []), ([SYSTEM, *CHAT], [SYSTEM["content"]]), (TOOL_TURNS, ["Lisbon", "sunny"])]
    return [
        (chat, tools)
        for chat, texts in cases
        for tools in (TOOLS, UNTYPED_TOOLS)
        if _shows(tokenizer, chat, tools, str(FUNCTION["description"]), *texts)
    ]


def refusal_of(tokenizer: Tokenizer) -> str | None:
    """Return the words with which a template that takes no plain conversation refuses one."""
    try:
        if tokenizer.template and not tokenizer.sample_chats:
            tokenizer.chat(GREETING)
    except MessagesRefusedError as error:
        return str(error).partition(": ")[2]
    return None


def _shows(tokenizer: Tokenizer, chat: Messages, tools: Tools | None, *texts: str) -> bool:
    try:
        prompt = tokenizer.chat(chat, tools=tools)
    except LimitError:
        raise
    except InputError:
        return False
    return all(text in prompt for text in texts)


def chat_check(tokenizer: Tokenizer, asked: TextQuestions, seen: TextAnswers) -> Check:
    if asked.refusal is not None:
        if failure := seen["refusal"]:
            return check("chat", False, f"the engine cannot parse the template: {failure.reason}")
        return check("chat", True, "the engine parses the template, which takes no plain text")
    faults = list(_faults(tokenizer, asked, seen))
    wrong = [(chat, tools) for chat, tools, _ in faults]
    for chat, tools, fault in faults:
        # If the untyped tool comes out right, the template is sound and the engine is the cause.
        untyped = (chat, UNTYPED_TOOLS)
        if tools != TOOLS or untyped not in asked.tool_chats or untyped in wrong:
            return check("chat", False, _with_features(chat, tools, fault))
    kinds = dict.fromkeys(name for each in asked.conversations for name in _features(*each))
    detail = f"the source's ids for {len(asked.conversations) - len(faults)} prompts"
    return check("chat", True, f"{detail}, also with {', '.join(kinds)}" if kinds else detail)


def chat_notes(tokenizer: Tokenizer, asked: TextQuestions, seen: TextAnswers) -> list[str]:
    passed = asked.tool_chats and chat_check(tokenizer, asked, seen).passed
    return [FLATTENED] if passed and any(_faults(tokenizer, asked, seen)) else []


def templates_check(tokenizer: Tokenizer, stored: Mapping[str, str]) -> Check:
    """Render the templates that an artifact stores, which need not be those that its engine uses.

    transformers and `quantkiln serve` read these, and take `tool_use` for a request with tools.
    """
    sources = {DEFAULT_TEMPLATE: tokenizer} if tokenizer.template else {}
    for name, text in tokenizer.named_templates.items():
        sources[name] = replace(tokenizer, template=text, saved_template=text)
    cases = list(product((CHAT, [SYSTEM, *CHAT], TOOL_TURNS), (None, TOOLS)))
    for name, source in sources.items():
        if name not in stored:
            return check("templates", False, f"it lacks the chat template {name!r}")
        try:
            found = replace(source, template=on_template(without_training_marks, stored[name]))
            for chat, tools in (case for case in cases if _shows(source, *case)):
                ids = source.encode(found.chat(chat, tools=tools))
                if ids not in (expected := source.chat_readings(chat, tools=tools)):
                    fault = _with_features(chat, tools, difference(ids, expected[0], "it"))
                    return check("templates", False, f"{name!r} differs: {fault}")
        except InputError as error:
            return check("templates", False, f"{name!r} cannot be rendered: {error}")
    return check("templates", True, f"the source's prompts from {', '.join(sources)}")


def _faults(
    tokenizer: Tokenizer, asked: TextQuestions, seen: TextAnswers
) -> Iterator[tuple[Messages, Tools | None, str]]:
    prefix = list(tokenizer.prefix)
    for (chat, tools), ids in zip(asked.conversations, seen["chat"], strict=True):
        if isinstance(ids, Failure):
            yield chat, tools, ids.reason
        elif ids not in (expected := tokenizer.chat_readings(chat, date.today(), tools)):
            yield chat, tools, difference(ids, expected[0])
        elif prefix and ids[: 2 * len(prefix)] == 2 * prefix:
            yield chat, tools, f"the prompt starts with the prefix {prefix} twice"


def _features(chat: Messages, tools: Tools | None) -> list[str]:
    roles = {turn["role"] for turn in chat}
    present = {
        "a system message": "system" in roles,
        "tools": tools,
        "a tool call": "tool" in roles,
    }
    return [name for name, there in present.items() if there]


def _with_features(chat: Messages, tools: Tools | None, fault: str) -> str:
    features = " and ".join(_features(chat, tools))
    return f"with {features}, {fault}" if features else fault


def difference(found: list[int], expected: list[int], subject: str = "the engine") -> str:
    pairs = enumerate(zip(found, expected, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(found), len(expected)))
    shown = slice(at, at + 6)
    return f"from position {at} {subject} has {found[shown]}, the source {expected[shown]}"

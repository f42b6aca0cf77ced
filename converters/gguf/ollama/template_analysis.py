"""This module reduces a Jinja chat template to a table of transitions, which Go can reproduce.

A transition is the text that the template renders for one type of message after another type.
It has slots where values go, such as the message's content. The table is found by rendering probe
conversations, whose values are sentinel strings. A transition whose text varies is left out, so
that nothing is guessed.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from itertools import cycle, pairwise, product
from typing import Any

from converters.tokenizer.template import RenderError, Tools
from converters.tokenizer.tokenizer import FIXED_DATE, GREETING, Tokenizer
from converters.tokenizer.turns import SYSTEM_SEPARATOR

# The key is the previous message's type or a start, and the current message's type or END.
Transitions = dict[tuple[str, str], str]
# The role of each type of message. The types' names also appear in the Go template.
ROLES = {
    "user": "user",
    "assistant": "assistant",
    "call": "assistant",  # tool calls without text
    "remark": "assistant",  # text and tool calls
    "result": "tool",
    "system": "system",  # not a leading one, which belongs to SYSTEM_START
}
START, SYSTEM_START, END = "start", "system start", "end"
# A slot is `value:form` between two Unicode noncharacters, which no real text contains.
SLOT = re.compile("\ufdd0([^\ufdd0\ufdd1]*)\ufdd1")
END_THINK = "</think>"

_DATE_FORMATS = r"%-?d|%[YymbB]"
_SENTINEL = "QUANTKILN"
# Sentinels are padded with whitespace that no template contains, to show which ends get trimmed.
_PAD = "\v"
# This gives a slot's form, from whether its left and right padding survived.
_TRIMS = {(True, True): "", (True, False): "right", (False, True): "left", (False, False): "both"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}}}
_FUNCTION = {"description": "é", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": {"name": f"{_SENTINEL}_{n}"} | _FUNCTION} for n in "abc"]
_REQUIRED_SLOTS = {"call": ["calls"], "remark": ["calls"], END: []}  # the others need `content`
# These are the shortest valid conversations that end in each type of message.
_ENDING_IN = {
    "user": ["user"],
    "result": ["user", "call", "result"],
    "system": ["user", "assistant", "system"],
}


@dataclass(frozen=True)
class CallLayout:
    call: str  # the text of one tool call; the `calls` slot repeats it
    separator: str | None  # None if a message may have only one call
    tag: str  # the text with which a call starts in a reply


@dataclass(frozen=True)
class TemplateTable:
    transitions: Transitions
    calls: CallLayout | None  # None if the template renders a message with calls as a plain reply
    tool_starts: Transitions  # replace the first transition when a request has tools
    tool_separator: str
    # None if earlier replies keep their reasoning. Otherwise it is dropped, and this character, if
    # any, is then stripped from their start.
    strip_after_reasoning: str | None
    system_last: bool  # the system message is joined to the last user message, and has no slot
    switches: tuple[str, ...]  # words in a system message that change the prompt


def slot(value: str, form: object = "") -> str:
    return f"\ufdd0{value}:{form}\ufdd1"


def analyze_template(tokenizer: Tokenizer) -> TemplateTable | None:
    """Return the template's table, or None if even a plain conversation has no regular form."""
    if system_last := _puts_system_last(tokenizer):
        guard = "{{ raise_exception('') if messages[0].role == 'system' }}"
        tokenizer = replace(tokenizer, template=f"{guard}{tokenizer.template}")
    if not (plain := _plain_transitions(tokenizer)):
        return None
    prompt = _render(tokenizer, _probe_messages(START, ["user", "call"]))
    renders_calls = prompt is None or f"{_SENTINEL}.name" in prompt
    call, call_separator = _find_call_layout(tokenizer)
    table = _all_transitions(tokenizer, plain, renders_calls, call)
    tag = _find_call_tag(table)
    tool_starts, separator = _tool_starts(tokenizer, table, call) if tag else ({}, "")
    if (SYSTEM_START, "user") not in table:
        before, content, after = table[START, "user"].partition(_slot_prefix("content"))
        system = "" if system_last else slot("system") + SYSTEM_SEPARATOR
        table[SYSTEM_START, "user"] = before + system + content + after
    calls = CallLayout(call, call_separator, tag) if renders_calls else None
    strip, switches = _find_strip_after_reasoning(tokenizer), _find_switches(tokenizer)
    return TemplateTable(table, calls, tool_starts, separator, strip, system_last, switches)


def _find_switches(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Return the words that change the prompt from a system message, such as SmolLM3's /no_think.

    The candidates are the strings that the template tests with `in`.
    """

    def render(word: str) -> str:
        system = {"role": "system", "content": f"{_SENTINEL} {word} {_SENTINEL}"}
        return _render(tokenizer, [system, *GREETING]) or ""

    words = dict.fromkeys(re.findall(r"""["']([^"'\s]+)["'] in \w""", str(tokenizer.template)))
    neutral = _SENTINEL * 2
    return tuple(word for word in words if render(word) != render(neutral).replace(neutral, word))


def _puts_system_last(tokenizer: Tokenizer) -> bool:
    """Return whether the system message joins the last user message, as in Mistral Nemo."""

    def joins(turns: int) -> bool:
        messages = _probe_messages(SYSTEM_START, ["user", *["assistant", "user"] * turns])
        system, *earlier, last = messages
        joined = last | {"content": system["content"] + SYSTEM_SEPARATOR + last["content"]}
        prompt = _render(tokenizer, messages)
        return prompt is not None and prompt == _render(tokenizer, [*earlier, joined])

    return all(map(joins, range(3)))


def _slot_prefix(value: str) -> str:
    """Return the text with which the value's slot starts, whatever its form."""
    return slot(value)[:-1]


def _plain_transitions(tokenizer: Tokenizer) -> Transitions | None:
    """Return the transitions between user and assistant messages, or None if they vary."""
    seen = []
    for start, turns in product((START, SYSTEM_START), range(3)):
        seen += _probe(tokenizer, start, ["user", *["assistant", "user"] * turns])
    table = {key: text for key, text in seen if text is not None}
    complete = {("assistant", "user"), ("user", END)} <= table.keys()
    if not complete or any(table.get(key) != text for key, text in seen):
        return None
    # If the template takes the formatted date apart, the date slots give the wrong prompt.
    prompt = _render(tokenizer, GREETING) or ""
    prompt = SLOT.sub(lambda match: FIXED_DATE.strftime(match[1].removeprefix("date:")), prompt)
    if tokenizer.supports_chat and prompt != tokenizer.render_chat(GREETING):
        return None
    return table


def _all_transitions(
    tokenizer: Tokenizer, plain: Transitions, renders_calls: bool, call: str
) -> Transitions:
    """Add to `plain` every other transition whose text is the same in all probe conversations."""
    table: dict[tuple[str, str], str | None] = {}
    for start, types in _probe_conversations():
        if not renders_calls:
            types = ["assistant" if ROLES[name] == "assistant" else name for name in types]
        seen = _probe(tokenizer, start, types, call)
        consistent = all(plain.get(key, text) == text for key, text in seen)
        for key, text in seen:
            table[key] = text if consistent and table.get(key, text) == text else None
    return plain | {key: text for key, text in table.items() if text is not None}


def _probe_conversations() -> Iterator[tuple[str, list[str]]]:
    """Yield conversations in which every type follows every other, once and then twice.

    Ollama merges neighbouring messages of one role, except tool results, so those are left out.
    """
    for start in (START, SYSTEM_START):
        yield start, ["assistant", "user"]
        for first, second in product(ROLES, ROLES):
            if ROLES[first] != ROLES[second] or second == "result":
                types = [*_ENDING_IN.get(first, ["user", first]), second]
                ending = ["user"] if ROLES[second] == "assistant" else []
                bridge = ["assistant"] if second in ("user", "result") else []
                yield start, types + ending
                yield start, types + bridge + types + ending


def _find_call_layout(tokenizer: Tokenizer) -> tuple[str, str | None]:
    """Return the text of one tool call, and the separator between calls.

    Only a name followed by JSON arguments is accepted, since Ollama can parse that in a reply.
    """

    def render_calls(count: int) -> str:
        prompt = _render(tokenizer, _probe_messages(START, ["user", "call", "result"], count))
        return _insert_slots(_split_messages(prompt or "", 2)[1])

    single = render_calls(1)
    match = re.search(f"{slot('name')}.*{slot('arguments', 'json')}", single, re.DOTALL)
    if not match or len(SLOT.findall(single)) != 2 or _SENTINEL in single:
        return "", None
    separator = render_calls(2).removeprefix(single).removesuffix(match[0])
    repeats = render_calls(3) == single + 2 * (separator + match[0])
    return match[0], separator if repeats else None


def _find_call_tag(table: Transitions) -> str:
    """Return the text that starts a reply with a tool call, or "" if Ollama could not detect it."""
    with_call, prompt = table.get(("user", "call"), ""), table["user", END]
    match = re.match(r'\s*(\{|[^{"\n\ufdd0]*)', with_call.removeprefix(prompt))
    return match[1].strip() if match and with_call.startswith(prompt) else ""


def _find_strip_after_reasoning(tokenizer: Tokenizer) -> str | None:
    def render(reply: str) -> str | None:
        return _render(tokenizer, [*GREETING, {"role": "assistant", "content": reply}, *GREETING])

    prompt = render(f"<think>{_SENTINEL}{END_THINK}\n\nYes")
    return next((c for c in ("", "\n") if prompt and prompt == render("\n\nYes".lstrip(c))), None)


def _tool_starts(tokenizer: Tokenizer, table: Transitions, call: str) -> tuple[Transitions, str]:
    """Return the first transitions of a request with tools, and the separator between tools.

    Both are empty unless the tools are listed as JSON at the start, and change nothing later.
    """
    prompt = _render(tokenizer, GREETING, _TOOLS) or ""
    for indent in (None, 2, 4):
        texts = [json.dumps(tool, ensure_ascii=False, indent=indent) for tool in _TOOLS]
        match = re.search(r"(.*?)".join(map(re.escape, texts)), prompt, re.DOTALL)
        if match and match[1] == match[2]:
            break
    else:
        return {}, ""
    separator = match[1]
    starts: Transitions = {}
    for (start, types), count in zip(_probe_conversations(), cycle((1, 3))):
        slots = {separator.join(texts[:count]): slot("tools", " " * (indent or 0))}
        for key, text in _probe(tokenizer, start, types, call, _TOOLS[:count], slots):
            if key[0] == start and text and _slot_prefix("tools") in text:
                starts.setdefault(key, text)
            if (starts.get(key) if key[0] == start else table.get(key, text)) != text:
                return {}, ""
    return starts, separator


def _probe(
    tokenizer: Tokenizer,
    start: str,
    types: list[str],
    call: str = "",
    tools: Tools | None = None,
    slots: Mapping[str, str] | None = None,
) -> list[tuple[tuple[str, str], str | None]]:
    """Render a conversation and return its transitions, or none if the template refuses it.

    `slots` maps further texts to the slots that replace them. The list ends with the text None at
    a message that the template drops, or renders in a form that no slot can express.
    """
    if (prompt := _render(tokenizer, _probe_messages(start, types), tools)) is None:
        return []
    for text, replacement in (slots or {}).items():
        prompt = prompt.replace(text, replacement)
    seen: list[tuple[tuple[str, str], str | None]] = []
    texts = map(_insert_slots, _split_messages(prompt, len(types)))
    for key, text in zip(pairwise([start, *types, END]), texts, strict=True):
        text = text.replace(call, slot("calls")) if call else text
        required = set(_REQUIRED_SLOTS.get(key[1], ["content"]))
        required |= {"system"} if key[0] == SYSTEM_START else set()
        allowed = required | {"date", "tools"} | ({"content"} if key[1] == "remark" else set())
        present = {body.partition(":")[0] for body in SLOT.findall(text)}
        if not required <= present <= allowed or _SENTINEL in text.upper():
            return [*seen, (key, None)]
        seen.append((key, text))
    return seen


def _probe_messages(start: str, types: Iterable[str], calls: int = 1) -> list[dict[str, Any]]:
    """Return messages of these types, in which every value is a sentinel."""

    def sentinel(value: str, index: int) -> str:
        return f"{_PAD}{_SENTINEL}.{value}.{index}.{_PAD}"

    system = {"role": "system", "content": sentinel("system", 0)}
    messages: list[dict[str, Any]] = [system] if start == SYSTEM_START else []
    for index, name in enumerate(types):
        content = "" if name == "call" else sentinel("content", index)
        messages.append({"role": ROLES[name], "content": content})
        if name in ("call", "remark"):
            function = {"name": sentinel("name", index), "arguments": _probe_arguments(index)}
            call = {"type": "function", "id": sentinel("id", index), "function": function}
            messages[-1]["tool_calls"] = [call] * calls
    return messages


def _probe_arguments(index: object) -> dict[str, str]:
    return {"a": f"{_SENTINEL}.arguments.{index}.", "b": "é"}


def _sentinel_regex(index: str) -> str:
    """Return a regex for a message's sentinels, in every form that a slot can express."""
    value = rf"{_SENTINEL}\.(?P<{{}}>content|name|system)\.{index}\."
    arguments = re.escape(json.dumps(_probe_arguments("INDEX"), ensure_ascii=False))
    quoted = re.escape(json.dumps(f"{_PAD}VALUE{_PAD}")).replace("VALUE", value.format("quoted"))
    plain = f"(?P<left>{_PAD})?{value.format('plain')}(?P<right>{_PAD})?"
    return f"{arguments.replace('INDEX', index)}|{quoted}|{plain}"


def _split_messages(prompt: str, count: int) -> list[str]:
    """Split a prompt after each message's last sentinel. A message with none gets no text."""
    texts = []
    for index in range(count):
        end = max((m.end() for m in re.finditer(_sentinel_regex(str(index)), prompt)), default=0)
        texts.append(prompt[:end])
        prompt = prompt[end:]
    return [*texts, prompt]


def _insert_slots(text: str) -> str:
    """Replace each sentinel with its slot."""

    def slot_for(match: re.Match[str]) -> str:
        if match["plain"]:
            return slot(match["plain"], _TRIMS[bool(match["left"]), bool(match["right"])])
        return slot(match["quoted"] or "arguments", "json")

    return re.sub(_sentinel_regex(r"\d+"), slot_for, text)


class _ProbeDate(date):
    """Its `strftime` returns the format itself, between two more noncharacters."""

    strftime = "\ufdd2{}\ufdd3".format


def _date_slots(date_format: re.Match[str]) -> str:
    """Turn a date format into slots. Ollama knows the date, but not the weekday or the time."""
    text = re.sub(_DATE_FORMATS, lambda match: slot("date", match[0]), date_format[1])
    return _SENTINEL if "%" in SLOT.sub("", text) else text


def _render(tokenizer: Tokenizer, messages: list[Any], tools: Tools | None = None) -> str | None:
    """Return the prompt with slots for the date, or None if the template refuses the messages."""
    try:
        prompt = tokenizer.render_chat(messages, today=_ProbeDate.fromordinal(1), tools=tools)
    except RenderError:
        return None
    return re.sub("\ufdd2([^\ufdd2\ufdd3]*)\ufdd3", _date_slots, prompt)

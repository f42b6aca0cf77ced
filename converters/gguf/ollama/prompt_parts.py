"""What a chat template prints for each kind of message after each other kind.

It is found by rendering conversations of marks. A step that is not always the same text is left
out, so that nothing is guessed.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from itertools import cycle, pairwise, product
from typing import Any

from converters.errors import InputError
from converters.limits import LimitError
from converters.tokenizer.template import Tools
from converters.tokenizer.tokenizer import FIXED_DAY, GREETING, Tokenizer
from converters.tokenizer.turns import SYSTEM_BREAK

# Text with slots, by what came before and what comes now: a kind of message, a start or the end.
Steps = dict[tuple[str, str], str]
ROLES = {
    "user": "user",
    "assistant": "assistant",
    "call": "assistant",  # tool calls alone
    "remark": "assistant",  # text and tool calls
    "result": "tool",
    "system": "system",  # but for one that comes first, which is part of the start
}
START, SYSTEM_START, END = "start", "system start", "end"
# A slot is `value:form` between two characters that Unicode keeps out of all text.
SLOT = re.compile("\ufdd0([^\ufdd0\ufdd1]*)\ufdd1")
THOUGHT_END = "</think>"

_DATE_FORMATS = r"%-?d|%[YymbB]"
_MARK = "QUANTKILN"
# Whitespace that templates have none of, which shows the ends that they trim.
_PAD = "\v"
_TRIMS = {(True, True): "", (True, False): "right", (False, True): "left", (False, False): "both"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"{_MARK}_{name}",
            "description": "é",
            "parameters": {"type": "object", "properties": {"a": {"type": "string"}}},
        },
    }
    for name in "abc"
]
_NEEDED = {"call": ["calls"], "remark": ["calls"], END: []}
_LEADS = {"result": ["user", "call", "result"], "system": ["user", "assistant", "system"]}


@dataclass(frozen=True)
class Calls:
    one: str  # for the slot `calls`
    between: str | None  # None if a message may have only one
    tag: str  # opens a call in a reply


@dataclass(frozen=True)
class Parts:
    steps: Mapping[tuple[str, str], str]
    calls: Calls | None  # None if the template prints a message with calls as a plain reply
    tool_starts: Mapping[tuple[str, str], str]  # the first steps, where a request has tools
    between_tools: str
    # If earlier replies lose their thought, the character that is then stripped from their start.
    after_thought: str | None
    system_last: bool  # the system message joins the last question, and is in no step
    switches: tuple[str, ...]  # words of a system message that change the steps


def slot(value: str, form: object = "") -> str:
    return f"\ufdd0{value}:{form}\ufdd1"


def parts_of(tokenizer: Tokenizer) -> Parts | None:
    """None if not even a plain conversation is the same steps, over and over."""
    if system_last := _puts_system_last(tokenizer):
        refusal = "{{ raise_exception('') if messages[0].role == 'system' }}"
        tokenizer = replace(tokenizer, template=f"{refusal}{tokenizer.template}")
    plain = _plain_steps(tokenizer)
    if not plain:
        return None
    shown = _render(tokenizer, _messages(START, ["user", "call"]))
    prints_calls = shown is None or f"{_MARK}.name" in shown
    call, between_calls = _call_form(tokenizer)
    steps = _all_steps(tokenizer, plain, prints_calls, call)
    tag = _call_tag(steps)
    tool_starts, between_tools = _tool_starts(tokenizer, steps, call) if tag else ({}, "")
    if (SYSTEM_START, "user") not in steps:
        opening, content, rest = steps[START, "user"].partition(_opening("content"))
        system = "" if system_last else slot("system") + SYSTEM_BREAK
        steps[SYSTEM_START, "user"] = opening + system + content + rest
    calls = Calls(call, between_calls, tag) if prints_calls else None
    thoughts, switches = _thoughts(tokenizer), _switches(tokenizer)
    return Parts(steps, calls, tool_starts, between_tools, thoughts, system_last, switches)


def _switches(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Such as SmolLM3's /no_think. Only words that the template looks for can be."""

    def shown(word: str) -> str:
        system = {"role": "system", "content": f"{_MARK} {word} {_MARK}"}
        return _render(tokenizer, [system, *GREETING]) or ""

    sought = dict.fromkeys(re.findall(r"""["']([^"'\s]+)["'] in \w""", str(tokenizer.template)))
    return tuple(
        word for word in sought if shown(word) != shown(_MARK * 2).replace(_MARK * 2, word)
    )


def _puts_system_last(tokenizer: Tokenizer) -> bool:
    """As Mistral Nemo's template does."""

    def joins(rounds: int) -> bool:
        messages = _messages(SYSTEM_START, ["user", *["assistant", "user"] * rounds])
        system, *earlier, last = messages
        joined = last | {"content": system["content"] + SYSTEM_BREAK + last["content"]}
        shown = _render(tokenizer, messages)
        return shown is not None and shown == _render(tokenizer, [*earlier, joined])

    return all(map(joins, range(3)))


def _opening(value: str) -> str:
    """Of its slot, in any form."""
    return slot(value)[:-1]


def _plain_steps(tokenizer: Tokenizer) -> Steps | None:
    found = [
        step
        for start, rounds in product((START, SYSTEM_START), range(3))
        for step in _walk(tokenizer, start, ["user", *["assistant", "user"] * rounds])
    ]
    steps = {key: text for key, text in found if text is not None}
    whole = {("assistant", "user"), ("user", END)} <= steps.keys()
    if not whole or any(steps.get(key) != text for key, text in found):
        return None
    # A template that takes the date apart cannot be followed by its mark.
    dated = _render(tokenizer, GREETING) or ""
    dated = SLOT.sub(lambda found: FIXED_DAY.strftime(found[1].removeprefix("date:")), dated)
    return steps if not tokenizer.chats or dated == tokenizer.chat(GREETING) else None


def _all_steps(tokenizer: Tokenizer, plain: Steps, prints_calls: bool, call: str) -> Steps:
    seen: dict[tuple[str, str], str | None] = {}
    for start, kinds in _conversations():
        if not prints_calls:
            kinds = ["assistant" if ROLES[kind] == "assistant" else kind for kind in kinds]
        walk = _walk(tokenizer, start, kinds, call)
        sound = all(plain.get(key, text) == text for key, text in walk)
        for key, text in walk:
            seen[key] = text if sound and seen.get(key, text) == text else None
    return plain | {key: text for key, text in seen.items() if text is not None}


def _conversations() -> Iterator[tuple[str, list[str]]]:
    """Every kind after every other, once and twice. Ollama joins neighbours of one role."""
    for start in (START, SYSTEM_START):
        yield start, ["assistant", "user"]
        for first, then in product(ROLES, ROLES):
            if ROLES[first] != ROLES[then] or then == "result":
                lead = _LEADS.get(first, ["user"] if first == "user" else ["user", first])
                kinds = [*lead, then]
                yield start, kinds + ["user"] * (ROLES[then] == "assistant")
                again = ["assistant"] * (then in ("user", "result"))
                yield start, kinds + again + kinds + ["user"] * (ROLES[then] == "assistant")


def _call_form(tokenizer: Tokenizer) -> tuple[str, str | None]:
    """Only a name and then JSON arguments, which Ollama can also read in a reply."""

    def calls(count: int) -> str:
        shown = _render(tokenizer, _messages(START, ["user", "call", "result"], count))
        return _slotted(_cut(shown or "", 2)[1])

    found = re.search(f"{slot('name')}.*{slot('arguments', 'json')}", one := calls(1), re.DOTALL)
    if not found or len(SLOT.findall(one)) != 2 or _MARK in one:
        return "", None
    between = calls(2).removeprefix(one).removesuffix(found[0])
    repeats = calls(3) == one + 2 * (between + found[0])
    return found[0], between if repeats else None


def _call_tag(steps: Steps) -> str:
    """What a reply with a call starts with; nothing if Ollama could not tell it from another."""
    called, asked = steps.get(("user", "call"), ""), steps["user", END]
    found = re.match(r'\s*(\{|[^{"\n\ufdd0]*)', called.removeprefix(asked))
    return found[1].strip() if found and called.startswith(asked) else ""


def _thoughts(tokenizer: Tokenizer) -> str | None:
    """For `Parts.after_thought`."""

    def shown(reply: str) -> str | None:
        return _render(tokenizer, [*GREETING, {"role": "assistant", "content": reply}, *GREETING])

    thought = shown(f"<think>{_MARK}{THOUGHT_END}\n\nYes")
    gaps = (gap for gap in ("", "\n") if thought and thought == shown("\n\nYes".lstrip(gap)))
    return next(gaps, None)


def _tool_starts(tokenizer: Tokenizer, steps: Steps, call: str) -> tuple[Steps, str]:
    """Nothing, unless the tools are JSON at the start and change no later step."""
    shown = _render(tokenizer, GREETING, _TOOLS) or ""
    for indent in (None, 2, 4):
        texts = [json.dumps(tool, ensure_ascii=False, indent=indent) for tool in _TOOLS]
        found = re.search(r"(.*?)".join(map(re.escape, texts)), shown, re.DOTALL)
        if found and found[1] == found[2]:
            break
    else:
        return {}, ""
    between = found[1]
    starts: Steps = {}
    for (start, kinds), count in zip(_conversations(), cycle((1, 3))):
        listed = {between.join(texts[:count]): slot("tools", " " * (indent or 0))}
        for key, text in _walk(tokenizer, start, kinds, call, _TOOLS[:count], listed):
            if key[0] == start and _opening("tools") in (text or ""):
                starts.setdefault(key, text or "")
            if (starts.get(key) if key[0] == start else steps.get(key, text)) != text:
                return {}, ""
    return starts, between


def _walk(
    tokenizer: Tokenizer,
    start: str,
    kinds: list[str],
    call: str = "",
    tools: Tools | None = None,
    slots: Mapping[str, str] | None = None,
) -> list[tuple[tuple[str, str], str | None]]:
    """A conversation's steps, unless the template refuses it. They end with None at a message
    that is dropped, or printed in a form that has no slot."""
    if (shown := _render(tokenizer, _messages(start, kinds), tools)) is None:
        return []
    for text, name in (slots or {}).items():
        shown = shown.replace(text, name)
    steps: list[tuple[tuple[str, str], str | None]] = []
    for key, cut in zip(pairwise([start, *kinds, END]), _cut(shown, len(kinds)), strict=True):
        text = _slotted(cut).replace(call, slot("calls")) if call else _slotted(cut)
        needed = {*_NEEDED.get(key[1], ["content"]), *["system"] * (key[0] == SYSTEM_START)}
        held = {found.partition(":")[0] for found in SLOT.findall(text)}
        allowed = needed | {"date", "tools"} | ({"content"} if key[1] == "remark" else set())
        if not needed <= held <= allowed or _MARK in text.upper():
            return [*steps, (key, None)]
        steps.append((key, text))
    return steps


def _messages(start: str, kinds: Iterable[str], calls: int = 1) -> list[dict[str, Any]]:
    def said(value: str, index: int) -> str:
        return f"{_PAD}{_MARK}.{value}.{index}.{_PAD}"

    messages: list[dict[str, Any]] = [{"role": "system", "content": said("system", 0)}]
    messages *= start == SYSTEM_START
    for i, kind in enumerate(kinds):
        messages.append({"role": ROLES[kind], "content": said("content", i) * (kind != "call")})
        if kind in ("call", "remark"):
            function = {"name": said("name", i), "arguments": _arguments(i)}
            call = {"type": "function", "id": said("id", i), "function": function}
            messages[-1]["tool_calls"] = [call] * calls
    return messages


def _arguments(index: object) -> dict[str, str]:
    return {"a": f"{_MARK}.arguments.{index}.", "b": "é"}


def _value(name: str, index: str) -> str:
    """A pattern for a mark, in each form that has a slot."""
    mark = rf"{_MARK}\.(?P<{{}}>{name})\.{index}\."
    arguments = re.escape(json.dumps(_arguments("INDEX"), ensure_ascii=False))
    quoted = re.escape(json.dumps(f"{_PAD}MARK{_PAD}"))
    return "|".join(
        (
            arguments.replace("INDEX", index),
            quoted.replace("MARK", mark.format("quoted")),
            f"(?P<left>{_PAD})?{mark.format('plain')}(?P<right>{_PAD})?",
        )
    )


def _cut(text: str, messages: int) -> list[str]:
    """After the last mark of each message. One that has none gets no text."""
    texts: list[str] = []
    for index in range(messages):
        marks = re.finditer(_value("content|name|system", str(index)), text)
        end = max((found.end() for found in marks), default=0)
        texts, text = [*texts, text[:end]], text[end:]
    return [*texts, text]


def _slotted(text: str) -> str:
    def slot_for(found: re.Match[str]) -> str:
        if found["plain"]:
            return slot(found["plain"], _TRIMS[bool(found["left"]), bool(found["right"])])
        return slot(found["quoted"] or "arguments", "json")

    return re.sub(_value("content|name|system", r"\d+"), slot_for, text)


class _Today(date):
    """It prints the format that it is asked for, between two more such characters as a slot's."""

    strftime = "\ufdd2{}\ufdd3".format


def _date_slots(asked: re.Match[str]) -> str:
    """Ollama knows the day, but not its name or the time."""
    text = re.sub(_DATE_FORMATS, lambda found: slot("date", found[0]), asked[1])
    return _MARK if "%" in SLOT.sub("", text) else text


def _render(tokenizer: Tokenizer, messages: list[Any], tools: Tools | None = None) -> str | None:
    try:
        shown = tokenizer.chat(messages, today=_Today.fromordinal(1), tools=tools)
    except LimitError:
        raise
    except InputError:
        return None
    return re.sub("\ufdd2([^\ufdd2\ufdd3]*)\ufdd3", _date_slots, shown)

"""How models spell a call of a tool, and reading such calls back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Schema = dict[str, Any]
# Around each argument of a dialect that has `tags`.
ARGUMENT_START, ARGUMENT_END = "<parameter={}>\n", "\n</parameter>\n"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    """Calls are `opening`, then `before` name `between` arguments `after` for each, and `closing`.

    A model may vary the whitespace in these.
    """

    sign: str  # in a prompt that has tools and a call, it tells this dialect from the others
    trigger: str  # a reply's calls start with it
    before: str = '{"name": "'
    between: str = '", "arguments": '
    after: str = "}"
    separator: str | None = ", "  # None: one call at a time
    opening: str = ""
    closing: str = ""
    tags: bool = False  # each argument has its own, and they are not one JSON object
    anywhere: bool = True  # or else calls are the whole answer


HERMES = Dialect(
    "<tool_call>", "<tool_call>", '<tool_call>\n{"name": "', after="}\n</tool_call>", separator="\n"
)
QWEN_TAGS = replace(
    HERMES,
    sign="<function=",
    before="<tool_call>\n<function=",
    between=">\n",
    after="</function>\n</tool_call>",
    tags=True,
)
MISTRAL = Dialect("[TOOL_CALLS][", "[TOOL_CALLS]", opening="[TOOL_CALLS] [", closing="]")
GRANITE = Dialect("<|tool_call|>", "<|tool_call|>", opening="<|tool_call|>[", closing="]")
LLAMA = Dialect(
    '"probe", "parameters"', '{"name"', between='", "parameters": ', separator=None, anywhere=False
)
DIALECTS = (QWEN_TAGS, HERMES, MISTRAL, GRANITE, LLAMA)


def pattern(text: str) -> str:
    """For Python's `re` and for llguidance, which refuses needless escapes."""
    words = (re.sub(r"[][{}|/.]", r"\\\g<0>", word) for word in re.split(r"\s+", text))
    return r"[ \n]{0,2}".join(words)


def spelled(dialect: Dialect, calls: Sequence[Call]) -> str:
    """For templates that do not print calls. None of those has `tags`."""
    each = (
        f"{dialect.before}{call.name}{dialect.between}"
        f"{json.dumps(call.arguments, ensure_ascii=False)}{dialect.after}"
        for call in calls
    )
    return dialect.opening + (dialect.separator or "\n").join(each) + dialect.closing


def calls_start(dialect: Dialect, answer: str) -> int | None:
    at = answer.find(dialect.trigger)
    return at if at == 0 or (at > 0 and dialect.anywhere) else None


def read_calls(dialect: Dialect, text: str, tools: Mapping[str, Schema]) -> Iterator[Call]:
    """Those that are whole, in text that a grammar has guided."""
    names = "|".join(map(re.escape, tools))
    head, at = re.compile(f"{pattern(dialect.before)}({names}){pattern(dialect.between)}"), 0
    while found := head.search(text, at):
        name, at = found[1], found.end()
        try:
            if dialect.tags:
                arguments, at = _tagged(text, at, tools[name])
            else:
                arguments, at = json.JSONDecoder().raw_decode(text, at)
        except ValueError:
            return
        if not re.compile(pattern(dialect.after)).match(text, at):
            return
        yield Call(name, arguments)


def is_text(schema: object) -> bool:
    """Whether an argument in tags stands as it is, and not as JSON."""
    if not isinstance(schema, dict):
        return False
    kinds = schema.get("type", [])
    either = [*schema.get("anyOf", []), *schema.get("oneOf", [])]
    named = "string" in ([kinds] if isinstance(kinds, str) else kinds)
    return named or any(map(is_text, either))


def _tagged(text: str, at: int, schema: Schema) -> tuple[dict[str, Any], int]:
    argument, found = re.compile(ARGUMENT_START.format("(.*?)") + "(.*?)" + ARGUMENT_END, re.S), {}
    while each := argument.match(text, at):
        name, value, at = each[1], each[2], each.end()
        plain = is_text(schema.get("properties", {}).get(name))
        found[name] = value if plain else json.loads(value)
    return found, at

"""How models spell a call of a tool, and reading such calls back."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

Schema = dict[str, Any]
# Takes a tool's name, a text and a position in it. Returns the arguments as JSON, and their end.
ArgumentReader = Callable[[str, str, int], tuple[str, int]]
# Llama 3 opens a call in either way, and may indent it.
BARE_BEFORE = ('{ "name": "', '{ "type": "function", "name": "')
BARE_BETWEEN = ('", "parameters": ', '", "arguments": ')
LONGEST_BARE_HEAD = 256  # characters before the arguments
MOST_INDENT = 20


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object, with its numbers as the model wrote them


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
    bare: bool = False  # a call that opens the answer needs no trigger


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
MISTRAL_ARGS = Dialect("probe[ARGS]", "[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]", "", separator="")
GRANITE = Dialect("<|tool_call|>", "<|tool_call|>", opening="<|tool_call|>[", closing="]")
LLAMA = Dialect(
    '"probe","parameters"', "<|python_tag|>", between=BARE_BETWEEN[0], separator=None, bare=True
)
DIALECTS = (QWEN_TAGS, HERMES, MISTRAL, MISTRAL_ARGS, GRANITE, LLAMA)


def without_whitespace(text: str) -> str:
    return "".join(text.split())


def pattern(text: str, most_whitespace: int = 2) -> str:
    """For Python's `re` and for llguidance, which refuses needless escapes."""
    words = (re.sub(r"[][{}|/.]", r"\\\g<0>", word) for word in re.split(r"\s+", text))
    return rf"[ \n]{{0,{most_whitespace}}}".join(words)


def call_patterns(dialect: Dialect) -> tuple[str, str, str]:
    """Return the patterns for the text before a call's name, after it, and after the arguments."""
    if not dialect.bare:
        return pattern(dialect.before), pattern(dialect.between), pattern(dialect.after)

    def either(*texts: str) -> str:
        return f"(?:{'|'.join(pattern(text, MOST_INDENT) for text in texts)})"

    before = f"{either(f'{dialect.trigger} ')}?{either(*BARE_BEFORE)}"
    return before, either(*BARE_BETWEEN), either(f" {dialect.after}")


def spelled(dialect: Dialect, calls: Sequence[Call]) -> str:
    """For templates that do not print calls. None of those has `tags`."""
    each = (
        f"{dialect.before}{call.name}{dialect.between}{call.arguments}{dialect.after}"
        for call in calls
    )
    return dialect.opening + (dialect.separator or "\n").join(each) + dialect.closing


def calls_start(
    dialect: Dialect, names: Collection[str], answer: str, possible: bool = False
) -> int | None:
    """Return where the calls start. With `possible`, also where more text may yet show one.

    Bare JSON is a call only once it has named a tool and reached the key of its arguments, so
    that an answer such as {"name": "Alice"} stays text.
    """
    marked = [found.start() for found in re.finditer(re.escape(dialect.trigger), answer)]
    if not dialect.bare:
        return min(marked, default=None)
    heads = tuple(
        without_whitespace(before + name + between).removesuffix('":')
        for before in BARE_BEFORE
        for name in names
        for between in BARE_BETWEEN
    )
    for at in (0, *marked):
        text = answer[at : at + LONGEST_BARE_HEAD].removeprefix(dialect.trigger)
        text = without_whitespace(text)
        if text.startswith(heads) or (possible and any(head.startswith(text) for head in heads)):
            return at
    return None


def read_calls(
    dialect: Dialect, names: Collection[str], read_arguments: ArgumentReader, text: str
) -> Iterator[Call]:
    """Those that are whole, in text that a grammar has guided."""
    before, between, after = call_patterns(dialect)
    head, at = re.compile(rf"{before}({'|'.join(map(re.escape, names))}){between}\s*"), 0
    while found := head.search(text, at):
        try:
            arguments, at = read_arguments(found[1], text, found.end())
        except (ValueError, RecursionError):
            return
        if not re.compile(rf"\s*{after}").match(text, at):
            return
        yield Call(found[1], arguments)


def json_arguments(name: str, text: str, at: int) -> tuple[str, int]:
    """Python would turn 1e999 into Infinity, which is not JSON, so the text is kept."""
    value, end = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode(text, at)
    if not isinstance(value, dict):
        raise ValueError(f"the arguments of {name} are not an object")
    return text[at:end], end

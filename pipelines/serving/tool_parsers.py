"""Each model family writes tool calls in its own format. This module describes and parses them."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

# It takes a tool's name, a text and a position, and returns the arguments as JSON and their end.
ArgumentParser = Callable[[str, str, int], tuple[str, int]]
# Llama 3 writes a call as bare JSON, with any of these keys, and may indent it.
BARE_PREFIXES = ('{ "name": "', '{ "type": "function", "name": "')
BARE_INFIXES = ('", "parameters": ', '", "arguments": ')
MAX_BARE_HEAD = 256  # characters before the arguments
MAX_INDENT = 20


@dataclass(frozen=True)
class ToolFormat:
    """A format says how a model writes tool calls.

    One call is `prefix`, the name, `infix`, the arguments and `suffix`. The calls are joined by
    `separator`, and enclosed in `opening` and `closing`. A model may vary the whitespace.
    """

    signature: str  # identifies the format in the probe's prompt; see `detect_tool_support`
    trigger: str  # the text with which the calls start in a completion
    prefix: str = '{"name": "'
    infix: str = '", "arguments": '
    suffix: str = "}"
    separator: str | None = ", "  # None if the format has no parallel calls
    opening: str = ""
    closing: str = ""
    xml_arguments: bool = False  # each argument is an XML element, not a key of a JSON object
    bare_json: bool = False  # a call at the start of the content needs no trigger


HERMES = ToolFormat(
    signature="<tool_call>",
    trigger="<tool_call>",
    prefix='<tool_call>\n{"name": "',
    suffix="}\n</tool_call>",
    separator="\n",
)
QWEN_XML = replace(
    HERMES,
    signature="<function=",
    prefix="<tool_call>\n<function=",
    infix=">\n",
    suffix="</function>\n</tool_call>",
    xml_arguments=True,
)
MISTRAL = ToolFormat("[TOOL_CALLS][", "[TOOL_CALLS]", opening="[TOOL_CALLS] [", closing="]")
MISTRAL_ARGS = ToolFormat("probe[ARGS]", "[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]", "", separator="")
GRANITE = ToolFormat("<|tool_call|>", "<|tool_call|>", opening="<|tool_call|>[", closing="]")
LLAMA = ToolFormat(
    '"probe","parameters"', "<|python_tag|>", infix=BARE_INFIXES[0], separator=None, bare_json=True
)
TOOL_FORMATS = (QWEN_XML, HERMES, MISTRAL, MISTRAL_ARGS, GRANITE, LLAMA)


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


def loose_regex(text: str, max_whitespace: int = 2) -> str:
    """Return a regex that matches the text with varying whitespace.

    It does not use `re.escape`, because llguidance refuses needless escapes.
    """
    words = (re.sub(r"[][{}|/.]", r"\\\g<0>", word) for word in re.split(r"\s+", text))
    return rf"[ \n]{{0,{max_whitespace}}}".join(words)


def call_regexes(fmt: ToolFormat) -> tuple[str, str, str]:
    """Return the regexes for a call's prefix, infix and suffix."""
    if not fmt.bare_json:
        return loose_regex(fmt.prefix), loose_regex(fmt.infix), loose_regex(fmt.suffix)

    def either(*texts: str) -> str:
        return f"(?:{'|'.join(loose_regex(text, MAX_INDENT) for text in texts)})"

    prefix = f"{either(f'{fmt.trigger} ')}?{either(*BARE_PREFIXES)}"
    return prefix, either(*BARE_INFIXES), either(f" {fmt.suffix}")


def find_tool_calls(
    fmt: ToolFormat, names: Collection[str], content: str, partial: bool = False
) -> int | None:
    """Return the index at which the calls start. With `partial`, a call's beginning counts too.

    Bare JSON is a call only once it has named a tool and reached the key of its arguments, so
    that content such as {"name": "Alice"} stays text.
    """
    triggers = [match.start() for match in re.finditer(re.escape(fmt.trigger), content)]
    if not fmt.bare_json:
        return min(triggers, default=None)
    heads = tuple(
        remove_whitespace(prefix + name + infix).removesuffix('":')
        for prefix in BARE_PREFIXES
        for name in names
        for infix in BARE_INFIXES
    )
    for start in (0, *triggers):
        text = remove_whitespace(content[start : start + MAX_BARE_HEAD].removeprefix(fmt.trigger))
        if text.startswith(heads) or (partial and any(head.startswith(text) for head in heads)):
            return start
    return None


def parse_tool_calls(
    fmt: ToolFormat, names: Collection[str], parse_arguments: ArgumentParser, text: str
) -> Iterator[dict[str, str]]:
    """Yield each complete call as the API's `function` object, whose arguments are JSON text.

    The text must have been generated under the calls' grammar.
    """
    prefix, infix, suffix = call_regexes(fmt)
    head = re.compile(rf"{prefix}({'|'.join(map(re.escape, names))}){infix}\s*")
    position = 0
    while match := head.search(text, position):
        try:
            arguments, position = parse_arguments(match[1], text, match.end())
        except (ValueError, RecursionError):
            return
        if not re.compile(rf"\s*{suffix}").match(text, position):
            return
        yield {"name": match[1], "arguments": arguments}


def parse_json_arguments(name: str, text: str, start: int) -> tuple[str, int]:
    """Return the JSON object at `start` as it was written, and its end.

    Encoding it again would turn 1e999 into Infinity, which is not JSON.
    """
    value, end = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode(text, start)
    if not isinstance(value, dict):
        raise ValueError(f"the arguments of {name} are not an object")
    return text[start:end], end

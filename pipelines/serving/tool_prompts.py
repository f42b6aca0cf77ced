"""This module fits tools, tool calls and tool results to what the chat template can render."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from converters.errors import InputError
from pipelines.serving.json_schema import Json
from pipelines.serving.tool_parsers import HERMES, TOOL_FORMATS, ToolFormat, remove_whitespace

CALL_ID_LENGTH = 9  # Mistral's templates refuse any other length
# This becomes a system message if the template does not render tools.
INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>
You will then be given its result. Answer directly when no tool is needed."""


@dataclass(frozen=True)
class ToolSupport:
    """This says what a chat template renders by itself. The server writes the rest as text."""

    tool_format: ToolFormat = HERMES
    renders_tools: bool = False
    renders_calls: bool = False
    renders_results: bool = False


def detect_tool_support(render: Callable[[list[Json], list[Json]], str]) -> ToolSupport:
    """Render a probe conversation with a tool, a call and a result, and see which appear."""
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}}
    tool = {"name": "probe", "description": "MARK-TOOL", "parameters": schema}
    function = {"name": "probe", "arguments": {"key": "MARK-CALL"}}
    call = {"id": "0" * CALL_ID_LENGTH, "function": function, "type": "function"}
    messages: list[Json] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "MARK-RESULT", "tool_call_id": call["id"], "name": "probe"},
    ]
    with suppress(InputError):
        text = render(messages, [{"type": "function", "function": tool}])
        for fmt in TOOL_FORMATS:
            if fmt.signature in remove_whitespace(text) and "MARK-TOOL" in text:
                return ToolSupport(fmt, True, "MARK-CALL" in text, "MARK-RESULT" in text)
    return ToolSupport()


def adapt_to_template(
    support: ToolSupport, messages: list[Json], tools: list[Json]
) -> tuple[list[Json], list[Json]]:
    """Return the messages and tools for the template. What it cannot render becomes plain text."""
    adapted: list[Json] = []
    names: dict[str, str] = {}  # the tool's name for each call id so far
    after_result = False
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        new = _adapt_message(support, message, names)
        # Results that became user messages are merged, since some templates need alternating roles.
        if after_result and new["role"] == adapted[-1]["role"] == "user":
            new = new | {"content": f"{adapted.pop()['content']}\n{new['content']}"}
        adapted.append(new)
        after_result = message["role"] == "tool"
    if support.renders_tools or not tools:
        return adapted, tools
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return [*adapted, {"role": "system", "content": INSTRUCTIONS.format(tools=listing)}], []


def _adapt_message(support: ToolSupport, message: Json, names: dict[str, str]) -> Json:
    if message["role"] == "tool":
        call_id = message.get("tool_call_id", "")
        if support.renders_results:
            return message | {"tool_call_id": _short_id(call_id), "name": names.get(call_id, "")}
        name = names.get(call_id, "the tool")
        return {"role": "user", "content": f"The result of {name} is:\n{message['content']}"}
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    if not (calls := message.get("tool_calls")):
        return plain
    if support.renders_calls:
        return plain | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in calls]}
    text = _format_calls(support.tool_format, [call["function"] for call in calls])
    return plain | {"content": f"{message['content']}\n{text}".strip()}


def _format_calls(fmt: ToolFormat, functions: list[Json]) -> str:
    """Write calls as the model would. Every template with XML arguments renders them itself."""
    pairs = ((f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions)
    calls = (fmt.prefix + name + fmt.infix + arguments + fmt.suffix for name, arguments in pairs)
    return fmt.opening + (fmt.separator or "\n").join(calls) + fmt.closing


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]

"""Tools, calls and results in a conversation, in the way that the model's template takes them."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from converters.errors import InputError
from pipelines.serving.dialects import DIALECTS, HERMES, Call, Dialect, spelled, without_whitespace

Turn = dict[str, Any]
Tool = dict[str, Any]  # as the API spells it
ID_LENGTH = 9  # Mistral's templates take no other
INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>
You will then be given its result. Answer directly when no tool is needed."""


@dataclass(frozen=True)
class ToolStyle:
    """What the template does by itself. We do the rest."""

    dialect: Dialect = HERMES
    lists_tools: bool = False
    prints_calls: bool = False
    prints_results: bool = False


def tool_style(render: Callable[[list[Turn], list[Tool]], str]) -> ToolStyle:
    """Found by rendering a conversation with marks."""
    described = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}}
    tool = {"name": "probe", "description": "MARK-TOOL", "parameters": described}
    call = {"id": "0" * ID_LENGTH, "function": {"name": "probe", "arguments": {"key": "MARK-CALL"}}}
    turns: list[Turn] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call | {"type": "function"}]},
        {"role": "tool", "content": "MARK-RESULT", "tool_call_id": call["id"], "name": "probe"},
    ]
    with suppress(InputError):
        text = render(turns, [{"type": "function", "function": tool}])
        dialect = next((each for each in DIALECTS if each.sign in without_whitespace(text)), None)
        if dialect and "MARK-TOOL" in text:
            return ToolStyle(dialect, True, "MARK-CALL" in text, "MARK-RESULT" in text)
    return ToolStyle()


def for_template(
    style: ToolStyle, messages: Sequence[Turn], tools: Sequence[Tool]
) -> tuple[list[Turn], list[Tool] | None]:
    turns: list[Turn] = []
    names: dict[str, str] = {}  # of the calls so far, by their ids
    after_result = False
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        turn = _turn(style, message, names)
        # Results that became the user's share a turn, since some templates want roles to alternate.
        if after_result and turn["role"] == turns[-1]["role"] == "user":
            turn = turn | {"content": f"{turns.pop()['content']}\n{turn['content']}"}
        turns.append(turn)
        after_result = message["role"] == "tool"
    if style.lists_tools or not tools:
        return turns, list(tools) or None
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return [*turns, {"role": "system", "content": INSTRUCTIONS.format(tools=listed)}], None


def _turn(style: ToolStyle, message: Turn, names: dict[str, str]) -> Turn:
    if message["role"] == "tool":
        given = message.get("tool_call_id", "")
        if style.prints_results:
            return message | {"tool_call_id": _short(given), "name": names.get(given, "")}
        name = names.get(given, "the tool")
        return {"role": "user", "content": f"The result of {name} is:\n{message['content']}"}
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    if not (calls := message.get("tool_calls")):
        return plain
    if style.prints_calls:
        return plain | {"tool_calls": [call | {"id": _short(call["id"])} for call in calls]}
    functions = (call["function"] for call in calls)
    made = [Call(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    written = spelled(style.dialect, made)
    return plain | {"content": f"{message['content']}\n{written}".strip()}


def _short(given: str) -> str:
    return hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]

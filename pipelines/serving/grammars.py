"""This module writes the grammars for JSON output and tool calls, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence

from pipelines.serving.json_schema import Schema
from pipelines.serving.tool_parsers import MAX_INDENT, ToolFormat, call_regexes, loose_regex

# Forced tokens would split fixed text as the tokenizer does, which is not how the model writes it.
HEADER = '%llguidance {"no_forcing": true}'
# If whitespace is unlimited, a small model can generate it for ever.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
INDENTED = {"whitespace_pattern": rf"[ \n]{{1,{MAX_INDENT}}}"}
MAX_TOOL_CALLS = 16  # a small model can also repeat a call for ever
LEADING_SPACE = r"/[ \n]{1,2}/?"
# llguidance refuses lookarounds and backreferences, even in its lenient mode.
UNSUPPORTED_REGEX = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9])")


def json_grammar(schema: Schema, strict: bool) -> str:
    return f"{HEADER}\nstart: {LEADING_SPACE} answer\nanswer: {json_rule(schema, strict)}"


def tool_call_grammar(
    fmt: ToolFormat, arguments: Mapping[str, str], parallel: bool, terminals: Sequence[str] = ()
) -> str:
    """Return the grammar for a completion's tool calls.

    `arguments` maps each tool to the rule for its arguments, and `terminals` defines the terminals
    that those rules use.
    """
    prefix, infix, suffix = call_regexes(fmt)
    opening, closing = _terminal(loose_regex(fmt.opening)), _terminal(loose_regex(fmt.closing))
    any_tool = " | ".join(f"tool_{index}" for index in range(len(arguments)))
    parallel = parallel and fmt.separator is not None
    more_calls = f"(further ({any_tool})){{0,{MAX_TOOL_CALLS - 1}}}" if parallel else ""
    rules = [
        f"start: {LEADING_SPACE} {opening} /{prefix}/ ({any_tool}) {more_calls} {closing}",
        f"further: /{loose_regex(fmt.separator or '')}{prefix}/",
    ]
    for index, (name, rule) in enumerate(arguments.items()):
        rules.append(f"tool_{index}: /{loose_regex(name)}{infix}/ {rule} {_terminal(suffix)}")
    return "\n".join([HEADER, *rules, *terminals])


def arguments_schema(parameters: Schema) -> Schema:
    """Return the schema of a tool's arguments. By default, unlisted arguments are forbidden."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return {"type": "object"} | closed | parameters


def json_rule(schema: Schema, strict: bool, indented: bool = False) -> str:
    """Return the rule for a JSON value. Unless `strict`, unenforceable keywords are ignored."""
    layout = INDENTED if indented else ONE_LINE
    options = {**layout, "lenient": not strict, "coerce_one_of": not strict}
    if not strict:
        schema = json.loads(json.dumps(schema), object_hook=drop_unsupported_pattern)
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def drop_unsupported_pattern(schema: Schema) -> Schema:
    """Return the schema without its top-level `pattern`, if llguidance cannot enforce that."""
    if isinstance(regex := schema.get("pattern"), str) and UNSUPPORTED_REGEX.search(regex):
        return {key: value for key, value in schema.items() if key != "pattern"}
    return schema


def _terminal(regex: str) -> str:
    return f"/{regex}/" if regex else ""  # two slashes would open a comment

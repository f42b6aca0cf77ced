"""What a reply may be, in llguidance's form of Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from pipelines.serving.dialects import MOST_INDENT, Dialect, Schema, call_patterns, pattern

# Forcing would split fixed text as the plain tokenizer does, and not as the model would.
HEADER = '%llguidance {"no_forcing": true}'
# Given free whitespace, a small model can write it for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
INDENTED = {"whitespace_pattern": rf"[ \n]{{1,{MOST_INDENT}}}"}
MOST_CALLS = 16  # it can also repeat a call for ever
LEADING_SPACE = r"/[ \n]{1,2}/?"
# llguidance has no lookaround and no backreference, and is not lenient about them.
BEYOND_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9])")


def json_grammar(schema: Schema, strict: bool) -> str:
    return f"{HEADER}\nstart: {LEADING_SPACE} answer\nanswer: {json_rule(schema, strict)}"


def calls_grammar(
    dialect: Dialect, arguments: Mapping[str, str], parallel: bool, terminals: Sequence[str] = ()
) -> str:
    """`arguments` has a rule for each tool, and `terminals` defines the names that those use."""
    before, between, after = call_patterns(dialect)
    opening, closing = _regex(pattern(dialect.opening)), _regex(pattern(dialect.closing))
    any_tool = " | ".join(f"tool_{index}" for index in range(len(arguments)))
    several = parallel and dialect.separator is not None
    further = f"(further ({any_tool})){{0,{MOST_CALLS - 1}}}" if several else ""
    rules = [
        f"start: {LEADING_SPACE} {opening} /{before}/ ({any_tool}) {further} {closing}",
        f"further: /{pattern(dialect.separator or '')}{before}/",
        *(
            f"tool_{index}: /{pattern(name)}{between}/ {rule} {_regex(after)}"
            for index, (name, rule) in enumerate(arguments.items())
        ),
    ]
    return "\n".join([HEADER, *rules, *terminals])


def arguments_schema(parameters: Schema) -> Schema:
    """A tool takes no arguments beyond its properties, unless its schema says so."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return {"type": "object"} | closed | parameters


def json_rule(schema: Schema, strict: bool, indented: bool = False) -> str:
    """Unless `strict`, a keyword that cannot be enforced is passed over."""
    layout = INDENTED if indented else LAYOUT
    options = {**layout, "lenient": not strict, "coerce_one_of": not strict}
    if not strict:
        schema = json.loads(json.dumps(schema), object_hook=regular)
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def regular(schema: Schema) -> Schema:
    """Return the schema without its own `pattern`, if no grammar can enforce that."""
    found = isinstance(regex := schema.get("pattern"), str) and BEYOND_REGULAR.search(regex)
    return {key: value for key, value in schema.items() if key != "pattern"} if found else schema


def _regex(text: str) -> str:
    return f"/{text}/" if text else ""  # two slashes would open a comment

"""What a reply may be, in llguidance's form of Lark."""

import json
from collections.abc import Iterator, Mapping

from pipelines.talk.dialects import ARGUMENT_END, ARGUMENT_START, Dialect, Schema, is_text, pattern

# Forcing would split fixed text as the plain tokenizer does, and not as the model would.
HEADER = '%llguidance {"no_forcing": true}'
# Given free whitespace, a small model can write it for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MOST_CALLS = 16  # it can also repeat a call for ever
LEADING_SPACE = r"/[ \n]{1,2}/?"


def grammar(
    schema: Schema | None,
    strict: bool,
    dialect: Dialect | None,
    tools: Mapping[str, Schema],
    parallel: bool,
) -> str:
    """JSON under the `schema`, or calls of the `tools`."""
    rules = [f"answer: {_json(schema, strict)}"] if schema is not None else []
    rules += _calls(dialect, tools, parallel) if dialect else []
    either = ["answer"] * (schema is not None) + ["calls"] * bool(dialect)
    return "\n".join([HEADER, f"start: {LEADING_SPACE} ({' | '.join(either)})", *rules])


def _calls(dialect: Dialect, tools: Mapping[str, Schema], parallel: bool) -> Iterator[str]:
    before, between, after = map(pattern, (dialect.before, dialect.between, dialect.after))
    opening, closing = (f"/{pattern(t)}/" * bool(t) for t in (dialect.opening, dialect.closing))
    further = (
        f"(further ({_any(tools)})){{0,{MOST_CALLS - 1}}}" if parallel and dialect.separator else ""
    )
    yield f"calls: {opening} /{before}/ ({_any(tools)}) {further} {closing}"
    yield f"further: /{pattern(dialect.separator or '')}{before}/"
    yield f"text[lazy]: TEXT {json.dumps(ARGUMENT_END)}"
    yield "TEXT: /(?s:.*)/"
    for index, (name, schema) in enumerate(tools.items()):
        closed = {"additionalProperties": False} if "properties" in schema else {}
        whole = _json({"type": "object"} | closed | schema, strict=False)
        arguments = " ".join(_tagged(schema)) if dialect.tags else whole
        yield f"tool_{index}: /{pattern(name)}{between}/ {arguments} /{after}/"


def _any(tools: Mapping[str, Schema]) -> str:
    return " | ".join(f"tool_{index}" for index in range(len(tools)))


def _tagged(schema: Schema) -> Iterator[str]:
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    for name, own in schema.get("properties", {}).items():
        if not is_text(own):
            value = _json(shared | (own if isinstance(own, dict) else {}), strict=False)
            value += f" {json.dumps(ARGUMENT_END)}"
        elif choices := own.get("enum"):
            value = f"({' | '.join(json.dumps(f'{each}{ARGUMENT_END}') for each in choices)})"
        else:
            value = "text"
        optional = name not in schema.get("required", ())
        yield f"({json.dumps(ARGUMENT_START.format(name))} {value}){'?' * optional}"


def _json(schema: Schema, strict: bool) -> str:
    """Unless `strict`, a keyword that cannot be enforced is passed over."""
    options = LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"

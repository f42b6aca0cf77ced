"""Qwen 3.5 writes each argument of a tool call in a `<parameter=…>` element.

This module builds the grammar for such arguments, and parses them into JSON. A string has no quotes
or escapes there. So llguidance's JSON rules cannot constrain it, and only the schema can tell the
string `7` from the number.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from llguidance import regex_to_lark

from pipelines.serving.constrained_decoding import GrammarCompiler
from pipelines.serving.grammars import drop_unsupported_pattern, json_grammar, json_rule
from pipelines.serving.json_schema import JSON_TYPES, Branch, Schema, SchemaResolver, schema_error
from pipelines.serving.tool_parsers import loose_regex

OPEN_TAG, CLOSE_TAG = "<parameter={}>\n", "\n</parameter>\n"
ANY_TEXT = "/(?s:.*)/"
# The chat template prints these as Python does, so the model has learned them.
PYTHON_LITERALS = {"None": "null", "True": "true", "False": "false"}
# The lexer never backtracks, so where an array or an object is allowed, a string must not start
# like one. These match the strings that do not.
NOT_JSON = {
    "array": r'/(?s:[^\[].*|\[([^"\[\]{0-9-].*)?)?/',
    "object": r'/(?s:[^{].*|\{([^"}].*)?)?/',
}
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}
# These keywords cannot be enforced on the object that holds the arguments.
UNSUPPORTED = ("minProperties", "maxProperties", "patternProperties", "const", "enum")


class XmlRuleBuilder:
    """A builder makes the rules for a request's tools, and collects the terminals that they use."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # the terminal's name for each expression

    def terminals(self) -> list[str]:
        return [f"{name}: {expression}" for expression, name in self.names.items()]

    def arguments_rule(self, schema: Schema, strict: bool) -> str:
        resolver = SchemaResolver(schema)
        branches = [b for b in resolver.branches(schema) if "object" in b.types()]
        return _either([" ".join(self._elements(resolver, b, strict)) or '""' for b in branches])

    def _elements(self, resolver: SchemaResolver, branch: Branch, strict: bool) -> Iterator[str]:
        """Yield the rule for each listed parameter, and then one for any others."""
        if strict and (keys := [key for part in branch for key in UNSUPPORTED if key in part]):
            raise schema_error(f"XML tool calls do not support {keys[0]}.")
        required = [name for part in branch for name in part.get("required", ())]
        listed = [name for part in branch for name in part.get("properties", ())]
        starts = {name: json.dumps(OPEN_TAG.format(name)) for name in (*listed, *required)}
        for name, start in starts.items():
            if value := self._value_rule(resolver, branch.property_schema(name), strict):
                yield f"({start} {value}){'' if name in required else '?'}"
        is_open = not listed or any(part.get("additionalProperties") for part in branch)
        if is_open and (value := self._value_rule(resolver, branch.property_schema(None), strict)):
            others = " & ~".join([r"/<parameter=[^>\n]+>\n/", *starts.values()])
            yield f"({self._terminal(others)} {value})*"

    def _value_rule(self, resolver: SchemaResolver, schema: Schema, strict: bool) -> str:
        """Return the rule for a value and its closing tag, or "" if the schema allows no value."""
        branches, end = resolver.branches(schema), json.dumps(CLOSE_TAG)
        types = {name for branch in branches for name in branch.types()}
        rules = [f"{json.dumps(word)} {end}" for word in _python_literals(branches)]
        if texts := [_string_rule(b, strict) for b in branches if "string" in b.types()]:
            limits = [_no_closing_tag(), *(NOT_JSON[name] for name in NOT_JSON if name in types)]
            rules.append(self._terminal(f"({' & '.join([_either(texts), *limits])}) {end}"))
        if others := _non_string_schema(resolver, schema, types):
            rules.append(f"{json_rule(others, strict)} {end}")
        return _either(rules) if rules else ""

    def _terminal(self, expression: str) -> str:
        return self.names.setdefault(expression, f"TAG_{len(self.names)}")


def parse_xml_arguments(
    schemas: Mapping[str, Schema], compiler: GrammarCompiler, name: str, text: str, position: int
) -> tuple[str, int]:
    """Parse the elements at `position`. Return them as a JSON object, and their end."""
    element = re.compile(OPEN_TAG.format("(.*?)") + "(.*?)" + CLOSE_TAG, re.DOTALL)
    values = {}
    while match := element.match(text, position):
        resolver = SchemaResolver(schemas[name])
        options = [b.property_schema(match[1]) for b in resolver.branches(resolver.root)]
        values[match[1]] = _to_json(resolver, {"anyOf": options}, compiler, match[2])
        position = match.end()
    pairs = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in values.items())
    return f"{{{', '.join(pairs)}}}", position


def _to_json(resolver: SchemaResolver, schema: Schema, compiler: GrammarCompiler, text: str) -> str:
    """Return a value as JSON. If it is valid as a string and as another type, the other wins."""
    branches = resolver.branches(schema)
    types = {name for branch in branches for name in branch.types()}
    if "string" not in types:
        return PYTHON_LITERALS.get(text, text)
    listed = any(text in (branch.values() or ()) for branch in branches)
    if not listed and (others := _non_string_schema(resolver, schema, types)):
        candidates = [PYTHON_LITERALS.get(text, text)]
        with suppress(ValueError):  # the grammar accepts only one layout of whitespace
            candidates.append(json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False))
        for candidate in candidates:
            if compiler.matches(json_grammar(others, strict=False), candidate):
                return candidate
    return json.dumps(text, ensure_ascii=False)


def _non_string_schema(resolver: SchemaResolver, schema: Schema, types: set[str]) -> Schema | None:
    """Return the schema without its string alternatives, or None if it has no others."""
    if not (others := sorted(types - {"string"})):
        return None
    narrowed = {"allOf": [schema, {"type": others}]} if "string" in types else schema
    return resolver.standalone(narrowed)


def _python_literals(branches: list[Branch]) -> list[str]:
    """Return those of None, True and False that a branch allows."""
    allowed = {
        repr(value)
        for branch in branches
        for value in branch.values() or (None, True, False)
        if isinstance(value, bool | None) and JSON_TYPES[type(value)] in branch.types()
    }
    return sorted(allowed)


def _string_rule(branch: Branch, strict: bool) -> str:
    """Return the expression for the strings that a branch allows."""
    texts = [json.dumps(value) for value in branch.values() or () if isinstance(value, str)]
    limits = [_either(texts) if texts else ANY_TEXT]
    for part in branch if strict else map(drop_unsupported_pattern, branch):
        if "minLength" in part or "maxLength" in part:
            max_length = int(part["maxLength"]) if "maxLength" in part else ""
            limits.append(f"/(?s:.{{{int(part.get('minLength', 0))},{max_length}}})/")
        if "pattern" in part:
            limits.append(_pattern_rule(part["pattern"]))
        if part.get("format") in STRING_FORMATS:
            limits.append(f"/{STRING_FORMATS[part['format']]}/")
        elif strict and "format" in part:
            raise schema_error(f"XML tool calls do not support the format {part['format']}.")
    return f"({' & '.join(limits)})"


def _no_closing_tag() -> str:
    """Return the expression for a text in which no later line starts with the closing tag.

    It avoids negation, on which llguidance exceeds its work limit ("fuel") beside a `maxLength`.
    """
    line = ""
    for character in map(loose_regex, reversed(CLOSE_TAG.strip())):
        continuation = f"|{character}{line}" if line else ""
        line = rf"([^\n{character}][^\n]*{continuation})?"
    return rf"/[^\n]*(\n{line})*/"


def _pattern_rule(regex: str) -> str:
    """Return the expression for a `pattern`, which may match anywhere unless it is anchored."""
    # Blanking the escapes, the character classes and then the groups leaves only the top-level `|`.
    operators = outermost = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", _blank, regex)
    while (blanked := re.sub(r"\([^()]*\)", _blank, outermost)) != outermost:
        outermost = blanked
    rules = []
    for match in re.finditer(r"(?:^|(?<=\|))[^|]*", outermost):
        part = slice(*match.span())
        before, after = ("" if anchor in operators[part] else ANY_TEXT for anchor in "^$")
        rules.append(f"({before} /(?:{regex_to_lark(regex[part], 'dw')})/ {after})")
    return _either(rules)


def _blank(match: re.Match[str]) -> str:
    return "_" * len(match[0])


def _either(rules: list[str]) -> str:
    return f"({' | '.join(rules)})"

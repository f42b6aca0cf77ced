"""Qwen 3.5's arguments, each in a `<parameter=…>` tag: their grammar, and reading them back.

A string stands in its tag without quotes or escapes, so llguidance's JSON rules cannot hold it to
its schema, and only the schema tells the string `7` from the number.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from llguidance import regex_to_lark

from pipelines.serving.dialects import Schema, pattern
from pipelines.serving.grammars import json_grammar, json_rule, regular
from pipelines.serving.schemas import (
    TYPES,
    Branch,
    Document,
    choices_of,
    property_schema,
    types_of,
    unenforceable,
)

START, END = "<parameter={}>\n", "\n</parameter>\n"
ANY_TEXT = "/(?s:.*)/"
# The chat template prints these as Python does, so the model has learned them.
PYTHON_SPELLINGS = {"None": "null", "True": "true", "False": "false"}
# The lexer never goes back. Where an array or an object is allowed, a string may not open so.
JSON_OPENINGS = {
    "array": r'/(?s:[^\[].*|\[([^"\[\]{0-9-].*)?)?/',
    "object": r'/(?s:[^{].*|\{([^"}].*)?)?/',
}
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}
# These keywords of the arguments as a whole have no rule here.
UNENFORCED = ("minProperties", "maxProperties", "patternProperties", "const", "enum")


@dataclass
class TaggedRules:
    """Makes the rules of a request's tools, and gathers the terminals that they use."""

    names: dict[str, str] = field(default_factory=dict)  # of the terminals, by their expressions

    def terminals(self) -> list[str]:
        return [f"{name}: {expression}" for expression, name in self.names.items()]

    def arguments(self, schema: Schema, strict: bool) -> str:
        document = Document(schema)
        branches = [each for each in document.branches(schema) if "object" in types_of(each)]
        return _either([" ".join(self._tags(document, each, strict)) or '""' for each in branches])

    def _tags(self, document: Document, branch: Branch, strict: bool) -> Iterator[str]:
        if strict and (keys := [key for part in branch for key in UNENFORCED if key in part]):
            raise unenforceable(f"this model's calls cannot be held to {keys[0]}.")
        required = [name for part in branch for name in part.get("required", ())]
        listed = [name for part in branch for name in part.get("properties", ())]
        starts = {name: json.dumps(START.format(name)) for name in (*listed, *required)}
        for name, start in starts.items():
            if value := self._value(document, property_schema(branch, name), strict):
                yield f"({start} {value}){'' if name in required else '?'}"
        is_open = not listed or any(part.get("additionalProperties") for part in branch)
        if is_open and (value := self._value(document, property_schema(branch, None), strict)):
            others = " & ~".join([r"/<parameter=[^>\n]+>\n/", *starts.values()])
            yield f"({self._terminal(others)} {value})*"

    def _value(self, document: Document, schema: Schema, strict: bool) -> str:
        """Return the rule for a value and its closing tag, which is empty if no value fits."""
        branches, end = document.branches(schema), json.dumps(END)
        types = {kind for branch in branches for kind in types_of(branch)}
        rules = [f"{json.dumps(word)} {end}" for word in _python_words(branches)]
        if texts := [_text(each, strict) for each in branches if "string" in types_of(each)]:
            limits = [_without_end(), *(v for kind, v in JSON_OPENINGS.items() if kind in types)]
            rules.append(self._terminal(f"({' & '.join([_either(texts), *limits])}) {end}"))
        if others := _other_than_text(document, schema, types):
            rules.append(f"{json_rule(others, strict)} {end}")
        return _either(rules) if rules else ""

    def _terminal(self, expression: str) -> str:
        return self.names.setdefault(expression, f"TAG_{len(self.names)}")


def tagged_arguments(
    schemas: Mapping[str, Schema],
    matches: Callable[[str, str], bool],
    name: str,
    text: str,
    at: int,
) -> tuple[str, int]:
    """Read the tags at `at` into a JSON object. `matches` says whether a grammar takes a text."""
    tag, values = re.compile(START.format("(.*?)") + "(.*?)" + END, re.DOTALL), {}
    while found := tag.match(text, at):
        document, at = Document(schemas[name]), found.end()
        either = [property_schema(each, found[1]) for each in document.branches(document.root)]
        values[found[1]] = _as_json(document, {"anyOf": either}, matches, found[2])
    pairs = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in values.items())
    return f"{{{', '.join(pairs)}}}", at


def _as_json(
    document: Document, schema: Schema, matches: Callable[[str, str], bool], value: str
) -> str:
    """A value that fits both as a string and as another type is taken for the other type."""
    branches = document.branches(schema)
    types = {kind for branch in branches for kind in types_of(branch)}
    if "string" not in types:
        return PYTHON_SPELLINGS.get(value, value)
    listed = any(value in (choices_of(branch) or ()) for branch in branches)
    if not listed and (others := _other_than_text(document, schema, types)):
        candidates = [PYTHON_SPELLINGS.get(value, value)]
        with suppress(ValueError):  # the grammar takes only one layout of whitespace
            candidates.append(json.dumps(json.loads(value), ensure_ascii=False, allow_nan=False))
        for candidate in candidates:
            if matches(json_grammar(others, strict=False), candidate):
                return candidate
    return json.dumps(value, ensure_ascii=False)


def _other_than_text(document: Document, schema: Schema, types: set[str]) -> Schema | None:
    if not (others := sorted(types - {"string"})):
        return None
    return document.standalone(
        {"allOf": [schema, {"type": others}]} if "string" in types else schema
    )


def _python_words(branches: list[Branch]) -> list[str]:
    """Return those of None, True and False that a branch allows."""
    allowed = {
        repr(value)
        for branch in branches
        for value in choices_of(branch) or (None, True, False)
        if isinstance(value, bool | None) and TYPES[type(value)] in types_of(branch)
    }
    return sorted(allowed)


def _text(branch: Branch, strict: bool) -> str:
    """Return the expression for the strings that fit a branch."""
    choices = choices_of(branch)
    texts = [json.dumps(each) for each in choices or () if isinstance(each, str)]
    limits = [_either(texts) if texts else ANY_TEXT]
    for part in branch if strict else map(regular, branch):
        if "minLength" in part or "maxLength" in part:
            most = int(part["maxLength"]) if "maxLength" in part else ""
            limits.append(f"/(?s:.{{{int(part.get('minLength', 0))},{most}}})/")
        if "pattern" in part:
            limits.append(_searching(part["pattern"]))
        if part.get("format") in FORMATS:
            limits.append(f"/{FORMATS[part['format']]}/")
        elif strict and "format" in part:
            raise unenforceable(
                f"this model's calls cannot be held to the format {part['format']}."
            )
    return f"({' & '.join(limits)})"


def _without_end() -> str:
    """Return the expression for a text in which no later line starts with the closing tag.

    It is spelled out because llguidance runs out of fuel on a negation beside a `maxLength`.
    """
    line = ""
    for character in map(pattern, reversed(END.strip())):
        going_on = f"|{character}{line}" if line else ""
        line = rf"([^\n{character}][^\n]*{going_on})?"
    return rf"/[^\n]*(\n{line})*/"


def _searching(regex: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    # Escapes and classes are blanked, and then groups, which leaves the outermost bars.
    operators = outermost = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", _blank, regex)
    while (fewer := re.sub(r"\([^()]*\)", _blank, outermost)) != outermost:
        outermost = fewer
    rules = []
    for found in re.finditer(r"(?:^|(?<=\|))[^|]*", outermost):
        part = slice(*found.span())
        before, after = ("" if anchor in operators[part] else ANY_TEXT for anchor in "^$")
        rules.append(f"({before} /(?:{regex_to_lark(regex[part], 'dw')})/ {after})")
    return _either(rules)


def _blank(found: re.Match[str]) -> str:
    return "_" * len(found[0])


def _either(rules: list[str]) -> str:
    return f"({' | '.join(rules)})"

"""Taking a JSON schema apart into its alternatives, once llguidance has found it sound."""

import json
from dataclasses import dataclass
from functools import reduce
from itertools import chain, product
from typing import Any
from urllib.parse import unquote

from converters.errors import InputError
from pipelines.serving.dialects import Schema

# A value fits a branch if it fits the plain keywords of all of its schemas.
Branch = list[Schema]
TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# References can multiply the branches at each level.
MOST_STEPS, MOST_DEPTH = 100_000, 100


@dataclass
class Document:
    """A whole schema, against which its parts' references are resolved."""

    root: Schema
    steps: int = 0

    def branches(self, schema: Schema | bool, depth: int = 0) -> list[Branch]:
        """Expand `$ref`, `allOf`, `anyOf` and `oneOf`."""
        self._count(1, depth)
        if isinstance(schema, bool):
            return [[]] if schema else []
        required = [self._target(schema["$ref"])] if "$ref" in schema else []
        factors = [self.branches(each, depth + 1) for each in required + schema.get("allOf", [])]
        factors += [
            [branch for each in schema[key] for branch in self.branches(each, depth + 1)]
            for key in ("anyOf", "oneOf")
            if key in schema
        ]
        found = []
        for parts in product(*factors):
            found.append([schema, *chain(*parts)])
            self._count(len(found[-1]), depth)
        return found

    def standalone(self, part: Schema) -> Schema:
        """Return a part of the document as a schema whose references still resolve."""
        if '"$ref"' not in json.dumps(part):
            return part
        root = {key: value for key, value in self.root.items() if key not in ("$id", "$schema")}
        text = json.dumps(part | {"$defs": {"root": root}})
        return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def _target(self, reference: str) -> Any:
        def child(node: Any, key: str) -> Any:
            key = key.replace("~1", "/").replace("~0", "~")
            return node[int(key) if isinstance(node, list) else key]

        start, *keys = unquote(reference).split("/")
        if start != "#":
            raise unenforceable(f"the reference {reference!r:.60} does not start with #/.")
        return reduce(child, keys, self.root)

    def _count(self, steps: int, depth: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS or depth > MOST_DEPTH:
            raise unenforceable("it has too many alternatives or references. Simplify it.")


def unenforceable(reason: str) -> InputError:
    return InputError(f"The schema cannot be enforced: {reason:.300}")


def choices_of(branch: Branch) -> list[Any] | None:
    """Return the values that `const` and `enum` leave, or None if the branch has neither."""
    lists = [schema["enum"] for schema in branch if "enum" in schema]
    lists += [[schema["const"]] for schema in branch if "const" in schema]
    if not lists:
        return None
    common = set.intersection(*(set(map(json.dumps, each)) for each in lists))
    return [value for value in lists[0] if json.dumps(value) in common]


def types_of(branch: Branch) -> set[str]:
    """Return the JSON types that fit the branch. An integer counts as a number."""
    choices = choices_of(branch)
    types = set(TYPES.values()) if choices is None else {TYPES[type(each)] for each in choices}
    for named in (schema["type"] for schema in branch if "type" in schema):
        names = [named] if isinstance(named, str) else named
        types &= {name.replace("integer", "number") for name in names}
    return types


def property_schema(branch: Branch, name: str | None) -> Schema:
    """Return the schema of an object's property, or with None that of an unlisted one."""
    return {
        "allOf": [
            schema.get("properties", {}).get(name, schema.get("additionalProperties", True))
            for schema in branch
        ]
    }

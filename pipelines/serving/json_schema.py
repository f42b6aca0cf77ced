"""This module expands a JSON schema into its alternatives. llguidance must validate it first."""

import json
from dataclasses import dataclass
from functools import reduce
from itertools import chain, product
from typing import Any
from urllib.parse import unquote

from converters.errors import InputError

Json = dict[str, Any]
Schema = Json
JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# References can multiply the branches at each level.
MAX_STEPS, MAX_DEPTH = 100_000, 100


class Branch(list[Schema]):
    """A branch is one alternative of a schema. A value matches it by matching each schema in it.

    Their `$ref`, `allOf`, `anyOf` and `oneOf` have already been expanded, and are ignored.
    """

    def values(self) -> list[Any] | None:
        """Return the values that `const` and `enum` allow, or None if the branch has neither."""
        lists = [schema["enum"] for schema in self if "enum" in schema]
        lists += [[schema["const"]] for schema in self if "const" in schema]
        if not lists:
            return None
        common = set.intersection(*(set(map(json.dumps, values)) for values in lists))
        return [value for value in lists[0] if json.dumps(value) in common]

    def types(self) -> set[str]:
        """Return the JSON types that the branch allows. An integer counts as a number."""
        values = self.values()
        types = {JSON_TYPES[t] for t in (JSON_TYPES if values is None else map(type, values))}
        for declared in (schema["type"] for schema in self if "type" in schema):
            names = [declared] if isinstance(declared, str) else declared
            types &= {name.replace("integer", "number") for name in names}
        return types

    def property_schema(self, name: str | None) -> Schema:
        """Return the schema of an object's property. None stands for any unlisted property."""
        pairs = ((s.get("properties", {}), s.get("additionalProperties", True)) for s in self)
        return {"allOf": [listed.get(name, unlisted) for listed, unlisted in pairs]}


@dataclass
class SchemaResolver:
    """A resolver expands the parts of one root schema, and resolves their references."""

    root: Schema
    steps: int = 0

    def branches(self, schema: Schema | bool, depth: int = 0) -> list[Branch]:
        """Expand `$ref`, `allOf`, `anyOf` and `oneOf`."""
        self._count_steps(1, depth)
        if isinstance(schema, bool):
            return [Branch()] if schema else []
        targets = [self._resolve(schema["$ref"])] if "$ref" in schema else []
        factors = [self.branches(part, depth + 1) for part in targets + schema.get("allOf", [])]
        factors += [
            [branch for part in schema[key] for branch in self.branches(part, depth + 1)]
            for key in ("anyOf", "oneOf")
            if key in schema
        ]
        branches = []
        for parts in product(*factors):
            branches.append(Branch([schema, *chain(*parts)]))
            self._count_steps(len(branches[-1]), depth)
        return branches

    def standalone(self, part: Schema) -> Schema:
        """Return a part of the root as a schema whose references still resolve."""
        if '"$ref"' not in json.dumps(part):
            return part
        root = {key: value for key, value in self.root.items() if key not in ("$id", "$schema")}
        text = json.dumps(part | {"$defs": {"root": root}})
        return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def _resolve(self, reference: str) -> Any:
        def child(node: Any, key: str) -> Any:
            key = key.replace("~1", "/").replace("~0", "~")
            return node[int(key) if isinstance(node, list) else key]

        start, *keys = unquote(reference).split("/")
        if start != "#":
            raise schema_error(f"the reference {reference!r:.60} does not start with #/.")
        return reduce(child, keys, self.root)

    def _count_steps(self, steps: int, depth: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS or depth > MAX_DEPTH:
            raise schema_error("it has too many alternatives or references. Simplify it.")


def schema_error(reason: str) -> InputError:
    return InputError(f"The schema cannot be enforced: {reason:.300}")

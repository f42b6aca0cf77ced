"""The recipe's JSON Schema, for editors. It allows the spellings that `recipe_file` takes."""

import re
from collections.abc import Iterable
from typing import Any

from converters.gguf.presets import ALIASES, PRESETS
from pipelines.recipe import CASELESS_KEYS, TARGETS, Recipe

Schema = dict[str, Any]


def recipe_schema() -> Schema:
    schema = Recipe.model_json_schema()
    sections, parts = schema["properties"], schema["$defs"]
    sections["source"] = {"anyOf": [{"type": "string", "minLength": 1}, sections["source"]]}
    for name in ("calibration", "validation", "publish"):
        sections[name] = {"anyOf": [{"$ref": sections[name]["$ref"]}, {"type": "null"}]}
    parts["Publish"]["properties"]["split_size"]["type"] = ["integer", "string"]
    del sections["targets"]["additionalProperties"]["discriminator"]
    for name in (target.__name__ for target in TARGETS.values()):
        keys = parts[name]["properties"]
        parts[name]["oneOf"] = [
            {"required": [key], "properties": {key: {"not": {"type": "null"}}}}
            for key in ("type", "size", "max_kld")
        ]
        kind = keys["type"].get("anyOf", [keys["type"]])[0]
        types = kind.pop("enum", None) or [*PRESETS, *ALIASES]
        floats = (re.sub("^fp?", start, each) for each in types for start in ("f", "fp"))
        kind.update(_any_case(dict.fromkeys([*types, *floats])))
        for key in keys.keys() & CASELESS_KEYS:
            keys[key].update(_any_case(keys[key].pop("enum", None) or [keys[key].pop("const")]))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _any_case(words: Iterable[str]) -> Schema:
    """The list is for completion. JSON Schema's patterns have no flag for case."""
    listed = list(words)
    pattern = re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", "|".join(listed).lower())
    return {"type": "string", "anyOf": [{"enum": listed}, {"pattern": f"^({pattern})$"}]}

"""Generate the recipe's JSON Schema for editors, including the shorthands that it accepts."""

import re
from collections.abc import Iterable
from typing import Any

from converters.registry import FORMATS
from converters.target import CASELESS_KEYS, Target
from pipelines.recipe.sections import Recipe
from quantizers.methods import METHODS

Schema = dict[str, Any]


def recipe_schema() -> Schema:
    schema = Recipe.model_json_schema()
    sections, defs = schema["properties"], schema["$defs"]
    sections["source"] = {"anyOf": [{"type": "string", "minLength": 1}, sections["source"]]}
    for name in ("calibration", "validation", "publish"):
        sections[name] = {"anyOf": [{"$ref": sections[name]["$ref"]}, {"type": "null"}]}
    defs["Publish"]["properties"]["split_size"]["type"] = ["integer", "string"]
    defs["Target"] = {"oneOf": [_target_schema(name, f.target) for name, f in FORMATS.items()]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _target_schema(name: str, target: type[Target]) -> Schema:
    schema = target.model_json_schema()
    keys = schema["properties"]
    schema["oneOf"] = [
        {"required": [key], "properties": {key: {"not": {"type": "null"}}}}
        for key in ("type", "size", "max_kld")
    ]
    keys["type"].get("anyOf", [keys["type"]])[0].update(_caseless_enum(target.type_names()))
    if target.size_presets:
        keys["size"]["anyOf"].append({"enum": list(target.size_presets)})  # for completion
        keys["size"]["description"] += " A preset's name stands for the size of its file."
    keys["format"]["enum"], keys["method"]["enum"] = [name], [*METHODS, *target.own_methods]
    for key in keys.keys() & CASELESS_KEYS:
        keys[key].update(_caseless_enum(keys[key].pop("enum")))
    return schema


def _caseless_enum(words: Iterable[str]) -> Schema:
    """Return a schema that accepts the words in any case.

    The enum is for an editor's completion. JSON Schema's patterns have no flag to ignore case.
    """
    choices = list(words)
    pattern = re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", "|".join(choices).lower())
    return {"type": "string", "anyOf": [{"enum": choices}, {"pattern": f"^({pattern})$"}]}

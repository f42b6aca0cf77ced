"""Load a recipe from a file or a shipped name, apply overrides, and validate it."""

import copy
import difflib
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from converters.errors import InputError
from converters.registry import FORMATS
from converters.target import Section
from pipelines.recipe.addresses import resolve_address
from pipelines.recipe.sections import Recipe, companion_keys

SHIPPED = Path(__file__).resolve().parents[2] / "recipes"
MAX_RECIPE_BYTES = 1 << 18
MAX_VALUES = 20_000
MAX_DEPTH = 16

Lines = dict[tuple[str, ...], int]  # the line number of each key path
AnySection = TypeVar("AnySection", bound=Section)


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def load_recipe(
    recipe: str | PathLike[str] | Mapping[str, Any],
    source: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    origin: str | None = None,
) -> tuple[str, Recipe]:
    """Return the recipe's name and its validated content.

    Paths in the file are relative to the file, and those in `overrides` to the working directory.
    """
    lines: Lines = {}
    if isinstance(recipe, Mapping):
        path, values = Path("recipe"), copy.deepcopy(dict(recipe))
    else:
        path = _find_recipe(os.fspath(recipe))
        values, lines = _parse_file(path)
    values = {key: _resolve_paths(key, value, path.parent) for key, value in values.items()}
    if source is not None:
        # These belong to the model that is being replaced.
        cleared = dict.fromkeys(("source.revision", "source.name"))
        overrides = {"source.path": os.fspath(source), **cleared, **overrides}
    for key, value in overrides.items():
        key = "source.path" if key == "source" and isinstance(value, str | PathLike) else key
        _set_dotted(values, key, _resolve_paths(key, value, Path()))
    return path.stem, parse_section(Recipe, values, origin or str(path), lines)


def parse_section(model: type[AnySection], values: Any, origin: str, lines: Lines) -> AnySection:
    """Validate values against a model, and raise `InputError` with a line for each mistake."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        messages = (_explain_error(model, item, values, origin, lines) for item in error.errors())
        raise InputError("\n".join(messages)) from None


def section_from_options(
    model: type[AnySection], name: str, keys: Mapping[str, Any], origin: str
) -> AnySection:
    """Validate one section from a command's options, ignoring those that are None or empty."""
    given = {key: value for key, value in keys.items() if value not in (None, ())}
    return parse_section(model, _resolve_paths(name, given, Path()), origin, {})


def parse_override(assignment: str, flag: str = "--set") -> tuple[str, Any]:
    """Parse KEY=VALUE, where the value is YAML."""
    key, equals, value = assignment.partition("=")
    try:
        if key and equals:
            _key_lines(flag, yaml.compose(value, yaml.SafeLoader))
            # YAML would read a lone ~ as null, not as the home folder.
            return key.strip(), value if value == "~" else yaml.safe_load(value)
    except (yaml.YAMLError, ValueError, RecursionError):
        pass
    raise InputError(f"{flag} {assignment:.80}: expected KEY=VALUE, such as method=rtn.")


def _find_recipe(recipe: str) -> Path:
    path, shipped = Path(os.path.expanduser(recipe)), shipped_recipes()
    if path.is_file():
        return path
    if recipe in shipped:
        return shipped[recipe]
    raise InputError(
        f"There is no recipe {recipe}. If that is a model, add --to gguf or another format. "
        f"Otherwise give the path of a YAML file, or one of: {', '.join(shipped)}."
    )


def _parse_file(path: Path) -> tuple[dict[str, Any], Lines]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over {MAX_RECIPE_BYTES >> 10} KiB. Check that it is a recipe.")
    content = path.read_bytes()
    try:
        lines = _key_lines(path, yaml.compose(content, yaml.SafeLoader))
        values = yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}, line {line}: not valid YAML ({error.problem}). "
            "Indent with spaces, and put a space after each colon."
        ) from None
    except RecursionError:
        raise _too_large_error(path) from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{path} is not valid YAML ({reason}). Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe: it needs the keys source and targets.")
    return values, lines


def _too_large_error(origin: object) -> InputError:
    return InputError(
        f"{origin} is too large or too deeply nested: a recipe may have {MAX_VALUES:,} values "
        f"once its aliases are expanded, in {MAX_DEPTH} levels. Write it out plainly."
    )


def _key_lines(origin: object, root: yaml.Node | None) -> Lines:
    """Return each key's line number. Reject a repeated key, which YAML would silently override."""
    lines: Lines = {}
    pending: list[tuple[tuple[str, ...], yaml.Node | None]] = [((), root)]
    for keys, node in pending:
        if len(pending) > MAX_VALUES or len(keys) > MAX_DEPTH:
            raise _too_large_error(origin)
        if isinstance(node, yaml.SequenceNode):
            pending += [((*keys, str(index)), item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                name = key.value if isinstance(key.value, str) else "?"
                line = key.start_mark.line + 1
                if (*keys, name) in lines:
                    raise InputError(f"{origin}, line {line}: {name} is given twice. Keep one.")
                lines[*keys, name] = line
                pending.append(((*keys, name), value))
    return lines


def _resolve_paths(key: str, value: Any, base: Path) -> Any:
    """Return the value of a dotted key, with every path in it made absolute."""
    nested = key.partition(".")[0] in ("source", "calibration", "validation", "targets")
    if nested and isinstance(value, dict) and key.count(".") < MAX_DEPTH:
        return {name: _resolve_paths(f"{key}.{name}", item, base) for name, item in value.items()}
    if key in ("calibration", "validation", "publish") and value is None:
        return {}
    if key == "validation.tasks" and isinstance(value, list | tuple | str | PathLike):
        tasks = value if isinstance(value, list | tuple) else [value]
        return [_resolve_paths("validation.task", task, base) for task in tasks]
    if not isinstance(value, str | PathLike) or not (text := os.fspath(value)):
        return value
    path = os.path.abspath(base / os.path.expanduser(text))
    match key:
        case "source":
            return {"path": resolve_address(text, base)}
        case "source.path" | "source.adapter":
            return resolve_address(text, base)
        case _ if key.startswith("targets.") and key.rpartition(".")[2] in companion_keys():
            return resolve_address(text, base)
        case "calibration.text" | "validation.text" if not text.startswith("hf://"):
            return path
        case "validation.task" if text.endswith((".yaml", ".yml")):
            return path
        case "source.chat_template" if os.path.isfile(path):
            return path
    return value


def _set_dotted(values: dict[str, Any], dotted: str, value: Any) -> None:
    """Set a key such as a.b.c in nested mappings. A target's name may itself contain dots."""
    for key in sorted(map(str, values), key=len, reverse=True):
        if dotted.startswith(f"{key}.") and isinstance(values.get(key), dict):
            # Copy it, since a YAML alias makes several keys share one value.
            values[key] = dict(values[key])
            return _set_dotted(values[key], dotted.removeprefix(f"{key}."), value)
    first, *rest = dotted.split(".")
    for key in reversed(rest):
        value = {key: value}
    values[first] = value


def _explain_error(
    root: type[Section], problem: ErrorDetails, values: Any, origin: str, lines: Lines
) -> str:
    """Word one pydantic error for the user, with the file and line."""
    key_path = [str(part) for part in problem["loc"]]
    match problem["type"]:
        case "extra_forbidden":
            keys = list(_enclosing_section(root, key_path, values).model_fields)
            similar = difflib.get_close_matches(key_path[-1].lower(), keys, n=1, cutoff=0.65)
            advice = f"Did you mean {similar[0]}?" if similar else f"Valid keys: {', '.join(keys)}."
            message = f"unknown key. {advice}"
        case "missing":
            message = "this key is required."
        case "string_pattern_mismatch":
            message = "use up to 80 letters, digits, spaces and _ . + -."
        case "value_error":
            message = problem["msg"].removeprefix("Value error, ") + "."
        case "model_type" | "model_attributes_type" | "dict_type":
            message = f"expected keys and values, not {problem['input']!r:.60}."
        case _:
            rule = problem["msg"].replace("Input should", "should")
            message = f"{rule}, not {problem['input']!r:.60}."
    ancestors = (lines.get(tuple(key_path[:depth])) for depth in range(len(key_path), 0, -1))
    line = next(filter(None, ancestors), None)
    return f"{origin}{f', line {line}' if line else ''}: {'.'.join(key_path)}: {message}"


def _enclosing_section(root: type[Section], key_path: list[str], values: Any) -> type[Section]:
    """Return the model of the section that contains the key at `key_path`."""
    if len(key_path) == 1:
        return root
    if key_path[0] != "targets":
        return cast(type[Section], Recipe.model_fields[key_path[0]].annotation)
    target = next(t for name, t in values["targets"].items() if str(name) == key_path[1])
    return FORMATS[target["format"].lower()].target

"""From a recipe's file or name, and the command line's changes, to a checked recipe."""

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
from pipelines.recipe.addresses import locate
from pipelines.recipe.sections import Recipe, companion_keys

SHIPPED = Path(__file__).resolve().parents[2] / "recipes"
LARGEST_RECIPE = 1 << 18
MOST_VALUES = 20_000
DEEPEST = 16

Lines = dict[tuple[str, ...], int]
AnySection = TypeVar("AnySection", bound=Section)


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def load_recipe(
    recipe: str | PathLike[str] | Mapping[str, Any],
    source: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    origin: str | None = None,
) -> tuple[str, Recipe]:
    """Its name and content. Paths are relative to its file; those in changes, to this folder."""
    lines: Lines = {}
    if isinstance(recipe, Mapping):
        path, values = Path("recipe"), copy.deepcopy(dict(recipe))
    else:
        path = _find(os.fspath(recipe))
        values, lines = _parse(path)
    values = {key: _anchored(key, value, path.parent) for key, value in values.items()}
    if source is not None:
        # These belong to the model that is being replaced.
        cleared = dict.fromkeys(("source.revision", "source.name"))
        overrides = {"source.path": os.fspath(source), **cleared, **overrides}
    for key, value in overrides.items():
        key = "source.path" if key == "source" and isinstance(value, str | PathLike) else key
        _assign(values, key, _anchored(key, value, Path()))
    return path.stem, checked(Recipe, values, origin or str(path), lines)


def checked(model: type[AnySection], values: Any, origin: str, lines: Lines) -> AnySection:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = (_explain(model, problem, values, origin, lines) for problem in error.errors())
        raise InputError("\n".join(problems)) from None


def checked_section(
    model: type[AnySection], name: str, keys: Mapping[str, Any], origin: str
) -> AnySection:
    """One section alone, from a command's options. Those that are not given are None or empty."""
    given = {key: value for key, value in keys.items() if value not in (None, ())}
    return checked(model, _anchored(name, given, Path()), origin, {})


def parse_override(assignment: str, flag: str = "--set") -> tuple[str, Any]:
    key, equals, value = assignment.partition("=")
    try:
        if key and equals:
            _key_lines(flag, yaml.compose(value, yaml.SafeLoader))
            # To YAML a lone ~ is nothing.
            return key.strip(), value if value == "~" else yaml.safe_load(value)
    except (yaml.YAMLError, ValueError, RecursionError):
        pass
    raise InputError(f"{flag} {assignment:.80}: expected KEY=VALUE, such as method=rtn.")


def _find(recipe: str) -> Path:
    path, shipped = Path(os.path.expanduser(recipe)), shipped_recipes()
    if path.is_file():
        return path
    if recipe in shipped:
        return shipped[recipe]
    raise InputError(
        f"There is no recipe {recipe}. If that is a model, add --to gguf or another format. "
        f"Otherwise give the path of a YAML file, or one of: {', '.join(shipped)}."
    )


def _parse(path: Path) -> tuple[dict[str, Any], Lines]:
    if path.stat().st_size > LARGEST_RECIPE:
        raise InputError(f"{path} is over {LARGEST_RECIPE >> 10} KiB. Check that it is a recipe.")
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
        raise _too_large(path) from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{path} is not valid YAML ({reason}). Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe: it needs the keys source and targets.")
    return values, lines


def _too_large(origin: object) -> InputError:
    return InputError(
        f"{origin} is too large or too deeply nested: a recipe may have {MOST_VALUES:,} values "
        f"once its aliases are expanded, in {DEEPEST} levels. Write it out plainly."
    )


def _key_lines(origin: object, root: yaml.Node | None) -> Lines:
    """The line of each key. Refuses repeated keys, of which YAML would silently keep the last."""
    lines: Lines = {}
    pending: list[tuple[tuple[str, ...], yaml.Node | None]] = [((), root)]
    for keys, node in pending:
        if len(pending) > MOST_VALUES or len(keys) > DEEPEST:
            raise _too_large(origin)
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


def _anchored(key: str, value: Any, base: Path) -> Any:
    """The value of a dotted key, with every path in it made absolute."""
    nested = key.partition(".")[0] in ("source", "calibration", "validation", "targets")
    if nested and isinstance(value, dict) and key.count(".") < DEEPEST:
        return {inner: _anchored(f"{key}.{inner}", item, base) for inner, item in value.items()}
    if key in ("calibration", "validation", "publish") and value is None:
        return {}
    if key == "validation.tasks" and isinstance(value, list | tuple | str | PathLike):
        tasks = value if isinstance(value, list | tuple) else [value]
        return [_anchored("validation.task", task, base) for task in tasks]
    if not isinstance(value, str | PathLike) or not (text := os.fspath(value)):
        return value
    path = os.path.abspath(base / os.path.expanduser(text))
    match key:
        case "source":
            return {"path": locate(text, base)}
        case "source.path" | "source.adapter":
            return locate(text, base)
        case _ if key.startswith("targets.") and key.rpartition(".")[2] in companion_keys():
            return locate(text, base)
        case "calibration.text" | "validation.text" if not text.startswith("hf://"):
            return path
        case "validation.task" if text.endswith((".yaml", ".yml")):
            return path
        case "source.chat_template" if os.path.isfile(path):
            return path
    return value


def _assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    """Set a.b.c. A target's name may have dots in it."""
    for key in sorted(map(str, values), key=len, reverse=True):
        if dotted.startswith(f"{key}.") and isinstance(values.get(key), dict):
            # Copied, since YAML's aliases make several keys share one value.
            values[key] = dict(values[key])
            return _assign(values[key], dotted.removeprefix(f"{key}."), value)
    first, *rest = dotted.split(".")
    for key in reversed(rest):
        value = {key: value}
    values[first] = value


def _explain(
    root: type[Section], problem: ErrorDetails, values: Any, origin: str, lines: Lines
) -> str:
    place = [str(part) for part in problem["loc"]]
    match problem["type"]:
        case "extra_forbidden":
            keys = list(_section_of(root, place, values).model_fields)
            near = difflib.get_close_matches(place[-1].lower(), keys, n=1)
            advice = f"Did you mean {near[0]}?" if near else f"Valid keys: {', '.join(keys)}."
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
    known = (lines.get(tuple(place[:depth])) for depth in range(len(place), 0, -1))
    line = next(filter(None, known), None)
    return f"{origin}{f', line {line}' if line else ''}: {'.'.join(place)}: {message}"


def _section_of(root: type[Section], place: list[str], values: Any) -> type[Section]:
    """That in which the key at this place stands."""
    if len(place) == 1:
        return root
    if place[0] != "targets":
        return cast(type[Section], Recipe.model_fields[place[0]].annotation)
    target = next(t for name, t in values["targets"].items() if str(name) == place[1])
    return FORMATS[target["format"].lower()].target

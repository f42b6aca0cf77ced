"""Quantkiln from Python: the commands' work, as docs/usage.md describes it.

Each raises `InputError` where its command would exit with 2. Imports wait inside the functions, so
that importing this package, as `--help` does, costs nothing.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from converters.errors import InputError

__all__ = ["InputError", "build", "harness_model", "plan", "publish", "validate"]

Place = str | PathLike[str]


def build(
    recipe: Place | Mapping[str, Any],
    output: Place | None = None,
    *,
    to: Sequence[str] = (),
    name: str | None = None,
    source: Place | None = None,
    only: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    validate: bool = True,
    cache: Place | None = None,
    device: str = "auto",
    baseline: Place | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Build a recipe and return its manifest, in which a target that failed has `passed: False`.

    `recipe` is a path, the name of a shipped recipe, or a recipe's content; with `to`, it is the
    model. `overrides` maps dotted keys, such as `calibration.samples`, to values.
    """
    from pipelines.planning.recipes import plans_of
    from pipelines.planning.request import Request

    changes = overrides or {}
    request = Request(
        output, source, to, name, only, changes, validate, cache, device, baseline, ray
    )
    plans = plans_of([recipe], request)
    from pipelines.run import run_builds

    ((_, manifest),) = run_builds(plans, ray)
    return manifest.plain()


def plan(
    recipe: Place | Mapping[str, Any], output: Place | None = None, **options: Any
) -> dict[str, Any]:
    """What `build` would make and take, with the same arguments. Downloads no weights."""
    from pipelines.planning.recipes import plans_of
    from pipelines.planning.request import Request

    options["overrides"] = options.get("overrides") or {}
    (found,) = plans_of([recipe], Request(output, **options, only_planned=True)).values()
    from pipelines.planning.summary import plan_json

    return plan_json(found)


def validate(
    artifacts: Place | Sequence[Place],
    source: Place,
    *,
    adapter: Place | None = None,
    chat_template: str | None = None,
    cache: Place | None = None,
    **validation: Any,
) -> dict[str, Any]:
    """Score artifacts made by any tool. `validation` are that section's keys in a recipe."""
    from pipelines.validation.command import run_validation

    paths = [artifacts] if isinstance(artifacts, str | PathLike) else artifacts
    places = {"path": source, "adapter": adapter, "chat_template": chat_template}
    return run_validation(paths, places, validation, cache).plain()


def publish(
    build_dir: Place,
    repo: str | None = None,
    *,
    only: Sequence[str] = (),
    private: bool = False,
    split_size: int | str | None = None,
    replace: bool = False,
    dry_run: bool = False,
) -> dict[str, list[str]]:
    """Put a build on the Hub. Returns each repository's id, and the build's files in it."""
    from pipelines.publishing.command import run_publish

    keys = {"repo": repo, "private": private, "split_size": split_size}
    return run_publish(build_dir, [only] if isinstance(only, str) else only, keys, replace, dry_run)


def harness_model(
    artifact: Place,
    *,
    max_length: int = 2048,
    device: str | None = None,
    gpu_layers: int | None = None,
) -> Any:
    """A target's folder or a .gguf file, as the `model` of `lm_eval.simple_evaluate`."""
    from pathlib import Path

    from converters.extras import require
    from converters.registry import find_artifact
    from converters.running.engine import EngineOptions

    require("lm-evaluation-harness", "tasks")
    from pipelines.validation.tasks.models import ArtifactModel

    options = EngineOptions(max_length, device, gpu_layers, scoring=True)
    return ArtifactModel(find_artifact(Path(artifact).expanduser()), options)

"""This package decides what happens, and in which order. It also defines the Python API.

Users reach these functions as `quantkiln.build` and so on; docs/usage.md describes them. Each
imports what it needs when it is called, so that `import quantkiln` and `--help` stay fast.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from converters.errors import InputError
from converters.threads import respect_cpu_quota

__all__ = ["InputError", "build", "harness_model", "plan", "publish", "validate"]

StrPath = str | PathLike[str]


def build(
    recipe: StrPath | Mapping[str, Any],
    output: StrPath | None = None,
    *,
    to: Sequence[str] = (),
    name: str | None = None,
    source: StrPath | None = None,
    only: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    validate: bool = True,
    cache: StrPath | None = None,
    device: str = "auto",
    baseline: StrPath | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Build and validate a recipe's targets, and return the manifest.

    `recipe` is a path, the name of a shipped recipe, or a recipe as a mapping. With `to`, such as
    `["gguf:Q4_K_M"]`, it is the model's Hub id or folder instead. `overrides` maps dotted recipe
    keys, such as `calibration.samples`, to values. The other arguments are the options of
    `quantkiln build`.

    A target that fails raises nothing: its record in the manifest has `"passed": False`.
    """
    respect_cpu_quota()
    from pipelines.planning.recipes import plan_recipes
    from pipelines.planning.request import Request

    request = Request(
        output, source, to, name, only, overrides or {}, validate, cache, device, baseline, ray
    )
    plans = plan_recipes([recipe], request)
    from pipelines.run import run_builds

    ((_, manifest),) = run_builds(plans, ray)
    return manifest.plain()


def plan(
    recipe: StrPath | Mapping[str, Any], output: StrPath | None = None, **options: Any
) -> dict[str, Any]:
    """Return what `build` would write, and the memory, disk and time that it would take.

    It takes the same arguments as `build`, and downloads no weights.
    """
    respect_cpu_quota()
    from pipelines.planning.recipes import plan_recipes
    from pipelines.planning.request import Request

    options["overrides"] = options.get("overrides") or {}
    (build_plan,) = plan_recipes([recipe], Request(output, **options, plan_only=True)).values()
    from pipelines.planning.summary import plan_json

    return plan_json(build_plan)


def validate(
    artifacts: StrPath | Sequence[StrPath],
    source: StrPath,
    *,
    adapter: StrPath | None = None,
    chat_template: str | None = None,
    cache: StrPath | None = None,
    **validation: Any,
) -> dict[str, Any]:
    """Compare artifacts made by any tool with their source model, and return the scores and checks.

    An artifact is a target's folder or a .gguf file. `validation` takes the keys of a recipe's
    `validation` section, such as `samples` and `max_kld`.
    """
    respect_cpu_quota()
    from pipelines.validation.command import run_validation

    paths = [artifacts] if isinstance(artifacts, str | PathLike) else artifacts
    source_settings = {"path": source, "adapter": adapter, "chat_template": chat_template}
    return run_validation(paths, source_settings, validation, cache).plain()


def publish(
    build_dir: StrPath,
    repo: str | None = None,
    *,
    only: Sequence[str] = (),
    private: bool = False,
    split_size: int | str | None = None,
    replace: bool = False,
    dry_run: bool = False,
) -> dict[str, list[str]]:
    """Upload a build to the Hugging Face Hub, and return the build's files by repository id.

    The arguments are the options of `quantkiln publish`. Every target that is published must have
    passed validation.
    """
    from pipelines.publishing.command import run_publish

    options = {"repo": repo, "private": private, "split_size": split_size}
    names = [only] if isinstance(only, str) else only
    return run_publish(build_dir, names, options, replace, dry_run)


def harness_model(
    artifact: StrPath,
    *,
    max_length: int = 2048,
    device: str | None = None,
    gpu_layers: int | None = None,
) -> Any:
    """Load a target's folder or a .gguf file as a `model` for `lm_eval.simple_evaluate`."""
    from converters.extras import require
    from converters.registry import find_artifact
    from converters.runtime.engine import EngineOptions

    require("lm-evaluation-harness", "tasks")
    from pipelines.validation.tasks.models import ArtifactModel

    options = EngineOptions(max_length, device, gpu_layers, scoring=True)
    return ArtifactModel(find_artifact(Path(artifact).expanduser()), options)

"""This module runs the harness in a child process, since it is slow to import and prints a lot."""

import hashlib
import inspect
import json
import linecache
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from converters.checkpoint.shards import Folder
from converters.checkpoint.source import read_source
from converters.registry import Artifact
from converters.runtime.engine import EngineOptions
from pipelines.store.manifest import TaskScores
from pipelines.validation.tasks.models import ArtifactModel, HarnessModel, SourceModel

BOOTSTRAPS = 1000
# These keys of a task say where its files are, which changes no score.
LOCATION_KEYS = ("dataset_path", "dataset_kwargs", "metadata")


def content_hash(names: Sequence[str]) -> Iterator[str]:
    """Hash the tasks as the harness has loaded them, with all that they include, and their data."""
    sha256, loaded = hashlib.sha256(), _task_manager(names).load(list(names))

    def add(value: object) -> None:
        sha256.update(json.dumps(value, default=_to_json).encode())

    for name, group in loaded["groups"].items():
        add([name, group.child_names, group.aggregate_metric_list])
    for name, task in loaded["tasks"].items():
        config = {k: v for k, v in vars(task.config).items() if k not in LOCATION_KEYS}
        add([name, config])
        examples = task.fewshot_docs() if task.config.num_fewshot else None
        for document in chain(task.eval_docs, examples or ()):
            add(document)
    yield sha256.hexdigest()


def _to_json(value: Any) -> object:
    """Convert a value for JSON. A function becomes its whole file, which has its helpers too."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        return [value.__name__, linecache.getlines(value.__code__.co_filename)]
    return vars(value) if is_dataclass(value) else str(value)


def evaluate_artifact(
    names: Sequence[str], samples: int | None, artifact: Artifact, options: EngineOptions
) -> Iterator[TaskScores]:
    yield _evaluate(ArtifactModel(artifact, options), names, samples)


def evaluate_source(
    names: Sequence[str], samples: int | None, base: Folder, adapter: Folder | None, context: int
) -> Iterator[TaskScores]:
    source = read_source(base, adapter, "source", None)
    yield _evaluate(SourceModel(source, context), names, samples)


def _task_manager(names: Sequence[str]) -> Any:
    """Return a task manager. Listing the built-in tasks is slow, so it is done only if needed."""
    return TaskManager(include_defaults=not all(map(os.path.isfile, names)))


def _evaluate(model: HarnessModel, names: Sequence[str], samples: int | None) -> TaskScores:
    """Return the metrics of each task. A group that has its own metrics replaces its tasks."""
    output = lm_eval.simple_evaluate(
        model,
        tasks=list(names),
        limit=samples,
        task_manager=_task_manager(names),
        bootstrap_iters=BOOTSTRAPS,
        log_samples=False,
    )
    scores = {name: _metrics(values) for name, values in output["results"].items()}
    members = output.get("group_subtasks", {})
    grouped = {member for group in members if scores.get(group) for member in members[group]}
    return {name: metrics for name, metrics in scores.items() if metrics and name not in grouped}


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """Return a task's finite metrics. The harness names each one METRIC,FILTER."""
    numbers = {k: v for k, v in values.items() if "," in k and isinstance(v, int | float)}
    return {k.removesuffix(",none"): float(v) for k, v in numbers.items() if math.isfinite(v)}

"""What runs in a child process, since the harness is slow to import and prints much."""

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
from converters.running.engine import EngineOptions
from pipelines.store.manifest import TaskScores
from pipelines.validation.tasks.models import ArtifactModel, Harnessed, SourceModel

BOOTSTRAPS = 1000
# These keys of a task say where its files lie, which changes no score.
PLACES = ("dataset_path", "dataset_kwargs", "metadata")


def content_hash(names: Sequence[str]) -> Iterator[str]:
    """Hash the tasks as the harness has loaded them, with all that they include, and their data."""
    found, loaded = hashlib.sha256(), _manager(names).load(list(names))

    def add(value: object) -> None:
        found.update(json.dumps(value, default=_content).encode())

    for name, group in loaded["groups"].items():
        add([name, group.child_names, group.aggregate_metric_list])
    for name, task in loaded["tasks"].items():
        add([name, {key: value for key, value in vars(task.config).items() if key not in PLACES}])
        examples = task.fewshot_docs() if task.config.num_fewshot else None
        for document in chain(task.eval_docs, examples or ()):
            add(document)
    yield found.hexdigest()


def _content(value: Any) -> object:
    """Return a JSON value for any other. A function stands for its whole file, with its helpers."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        return [value.__name__, linecache.getlines(value.__code__.co_filename)]
    return vars(value) if is_dataclass(value) else str(value)


def of_artifact(
    names: Sequence[str], samples: int | None, artifact: Artifact, options: EngineOptions
) -> Iterator[TaskScores]:
    yield _evaluate(ArtifactModel(artifact, options), names, samples)


def of_source(
    names: Sequence[str], samples: int | None, base: Folder, adapter: Folder | None, context: int
) -> Iterator[TaskScores]:
    yield _evaluate(
        SourceModel(read_source(base, adapter, "source", None), context), names, samples
    )


def _manager(names: Sequence[str]) -> Any:
    """Listing the harness's own thousands of tasks takes many seconds."""
    return TaskManager(include_defaults=not all(map(os.path.isfile, names)))


def _evaluate(model: Harnessed, names: Sequence[str], samples: int | None) -> TaskScores:
    """A group stands for its tasks, if it has figures of its own."""
    found = lm_eval.simple_evaluate(
        model,
        tasks=list(names),
        limit=samples,
        task_manager=_manager(names),
        bootstrap_iters=BOOTSTRAPS,
        log_samples=False,
    )
    scores = {name: _figures(values) for name, values in found["results"].items()}
    members = found.get("group_subtasks", {})
    within = {member for group in members if scores.get(group) for member in members[group]}
    return {name: figures for name, figures in scores.items() if figures and name not in within}


def _figures(values: dict[str, Any]) -> dict[str, float]:
    """The harness names each METRIC,FILTER."""
    numbers = {k: v for k, v in values.items() if "," in k and isinstance(v, int | float)}
    return {k.removesuffix(",none"): float(v) for k, v in numbers.items() if math.isfinite(v)}

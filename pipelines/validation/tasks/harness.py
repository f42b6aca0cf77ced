"""What runs in a child process, since the harness is slow to import and prints much."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from converters.checkpoint.shards import Folder
from converters.checkpoint.source import read_source
from converters.files import read_text
from converters.registry import Artifact
from converters.running.engine import EngineOptions
from pipelines.store.manifest import TaskScores
from pipelines.validation.tasks.models import ArtifactModel, Harnessed, SourceModel

BOOTSTRAPS = 1000


def content_hash(names: Sequence[str]) -> Iterator[str]:
    """Of the tasks' own files and their data, which it fetches."""
    found = hashlib.sha256()
    for path in filter(os.path.isfile, names):
        found.update(read_text(Path(path)).encode())
    for name, task in _manager(names).load(list(names))["tasks"].items():
        found.update(name.encode())
        for document in task.eval_docs:
            found.update(json.dumps(document, default=str).encode())
    yield found.hexdigest()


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

"""`validation.tasks` scores the source and each artifact on the same tasks."""

from dataclasses import dataclass, replace

from converters import child
from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.registry import Artifact
from converters.runtime.engine import EngineOptions
from pipelines.inputs.model import Model
from pipelines.progress import step
from pipelines.recipe.sections import Validation
from pipelines.store.cache import cached_json
from pipelines.store.hashes import versions
from pipelines.store.manifest import TaskScores

HARNESS = "pipelines.validation.tasks.harness"
# This fits the shortest context that any artifact declares, which is Phi-3's sliding window.
MAX_CONTEXT = 2040


@dataclass(frozen=True)
class Tasks:
    """These are the tasks of a recipe, and the source's scores on them."""

    names: tuple[str, ...]
    samples: int | None
    content: str  # of the tasks' definitions and data
    of_source: TaskScores


def source_tasks(model: Model, settings: Validation) -> Tasks | None:
    if not (names := settings.tasks):
        return None
    folders = (model.base.folder, model.adapter and model.adapter.folder)

    def score() -> TaskScores:
        with step("Scoring the source on the tasks"):
            arguments = (names, settings.task_samples, *folders, _context(model.source))
            (scores,) = child.iterate(f"{HARNESS}:evaluate_source", *arguments)
        return dict(scores)

    try:
        with step("Loading the tasks"):
            (content,) = child.iterate(f"{HARNESS}:content_hash", names)
        source = (model.fingerprint, model.tokenizer_digest)
        inputs = (source, content, settings.task_samples, versions().get("lm-eval"))
        scores = cached_json(model.cache, "reference", inputs, score)
        return Tasks(names, settings.task_samples, content, scores)
    except child.KilledError as error:
        raise RuntimeError(f"The tasks were not scored: {error}") from None
    except child.ChildError as error:
        raise InputError(
            f"validation.tasks: {str(error).rstrip('.')}. Name tasks that `lm-eval ls tasks` "
            "lists, or their YAML files, and check that their data can be reached."
        ) from None


def artifact_tasks(
    name: str, artifact: Artifact, tasks: Tasks, source: Source, options: EngineOptions
) -> TaskScores:
    """Score an artifact on the tasks. It raises ChildError if the engine or the harness fails."""
    options = replace(options, max_length=_context(source))
    with step(f"Scoring {name} on the tasks"):
        arguments = (tasks.names, tasks.samples, artifact, options)
        (scores,) = child.iterate(f"{HARNESS}:evaluate_artifact", *arguments)
    return dict(scores)


def _context(source: Source) -> int:
    return min(MAX_CONTEXT, source.decoder.context)

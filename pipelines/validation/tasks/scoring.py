"""`validation.tasks`: the source's scores and each artifact's, on the same questions."""

from dataclasses import dataclass, replace

from converters import child
from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.registry import Artifact
from converters.running.engine import EngineOptions
from pipelines.inputs.model import Model
from pipelines.progress import step
from pipelines.recipe.sections import Validation
from pipelines.store.cache import cached_json
from pipelines.store.hashes import versions
from pipelines.store.manifest import TaskScores

HARNESS = "pipelines.validation.tasks.harness"
# Within the shortest context that an artifact declares, Phi-3's window.
CONTEXT = 2040


@dataclass(frozen=True)
class Tasks:
    names: tuple[str, ...]
    samples: int | None
    content: str  # a hash
    of_source: TaskScores


def source_tasks(model: Model, wanted: Validation) -> Tasks | None:
    if not (names := wanted.tasks):
        return None
    folders = (model.base.folder, model.adapter and model.adapter.folder)

    def score() -> TaskScores:
        with step("Scoring the source on the tasks"):
            arguments = (names, wanted.task_samples, *folders, _context(model.source))
            (scores,) = child.stream(f"{HARNESS}:of_source", *arguments)
        return dict(scores)

    try:
        with step("Loading the tasks"):
            (content,) = child.stream(f"{HARNESS}:content_hash", names)
        source = (model.fingerprint, model.tokenizer_digest)
        inputs = (source, content, wanted.task_samples, versions().get("lm-eval"))
        return Tasks(
            names,
            wanted.task_samples,
            content,
            cached_json(model.cache, "reference", inputs, score),
        )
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
    """Raises ChildError."""
    options = replace(options, max_length=_context(source))
    with step(f"Scoring {name} on the tasks"):
        (scores,) = child.stream(
            f"{HARNESS}:of_artifact", tasks.names, tasks.samples, artifact, options
        )
    return dict(scores)


def _context(source: Source) -> int:
    return min(CONTEXT, source.decoder.context)

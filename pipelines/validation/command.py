"""This module implements `quantkiln validate`, which scores existing artifacts from any tool."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from converters.errors import InputError
from converters.extras import require
from converters.registry import Artifact, find_artifact
from pipelines.inputs.model import download_weights, open_model
from pipelines.inputs.texts import check_text_exists
from pipelines.recipe.reading import section_from_options
from pipelines.recipe.sections import SourceSettings, Validation
from pipelines.store.cache import cache_folder
from pipelines.store.manifest import MANIFEST, Entry, Measured, ScoredOrigin, read_manifest
from pipelines.validation.artifact import (
    check_prompts,
    prompts_for,
    validate_artifact,
    whole_reference,
)
from pipelines.validation.reference import scoring_text


class ValidationResult(Entry):
    source: ScoredOrigin
    targets: dict[str, Measured]  # by their paths as given


def run_validation(
    paths: Sequence[str | os.PathLike[str]],
    source_keys: Mapping[str, Any],
    validation_keys: Mapping[str, Any],
    cache: str | os.PathLike[str] | None,
) -> ValidationResult:
    """Validate each path. The keys are those of a recipe's `source` and `validation` sections."""
    source = section_from_options(SourceSettings, "source", source_keys, "validate")
    settings = section_from_options(Validation, "validation", validation_keys, "validate")
    artifacts = {os.fspath(path): find_artifact(Path(path).expanduser()) for path in paths}
    extras = [extra for artifact in artifacts.values() for extra in artifact.format.extras]
    if settings.tasks:
        extras.append("tasks")
    require("Validating these", *dict.fromkeys(extras))
    root = cache_folder(cache)
    check_text_exists(settings.text)
    for artifact in artifacts.values():
        artifact.format.converter.engine_inputs()  # refuses a wrong engine setting early
    templates = {_template_of_build(artifact) for artifact in artifacts.values()}
    if source.chat_template is None and len(templates) == 1:
        source = source.model_copy(update={"chat_template": templates.pop()})
    model = download_weights(open_model(source, "auto", root))
    check_prompts(model.source, settings)
    reference = whole_reference(model, scoring_text(model.source, settings), settings)
    prompts = prompts_for(reference) if settings.prompts else ()
    measured = {
        name: Measured(
            format=artifact.format_name,
            path=str(artifact.path),
            weight_bytes=artifact.weight_bytes(),
            **dict(validate_artifact(name, artifact, reference, settings, prompts)),
        )
        for name, artifact in artifacts.items()
    }
    scores = reference.tasks.of_source if reference.tasks else {}
    origin = ScoredOrigin(**dict(model.origin), perplexity=reference.perplexity, tasks=scores)
    return ValidationResult(source=origin, targets=measured)


def _template_of_build(artifact: Artifact) -> str | None:
    """Return the `source.chat_template` of the build that made the artifact, if there is one."""
    with suppress(InputError):  # the artifact is not in one of our output folders
        path = artifact.folder.absolute().parent / MANIFEST
        return read_manifest(path, cure="").recipe.source.chat_template
    return None

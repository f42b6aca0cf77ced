"""`quantkiln validate`: scoring artifacts that already exist, whoever made them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from converters.errors import InputError
from converters.extras import require
from converters.registry import Artifact, find_artifact
from pipelines.inputs.model import downloaded, open_model
from pipelines.inputs.texts import check_text_exists
from pipelines.recipe.reading import checked_section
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

Place = str | PathLike[str]


class Validated(Entry):
    source: ScoredOrigin
    targets: dict[str, Measured]  # under their paths as given


def run_validation(
    paths: Sequence[Place], places: Mapping[str, Any], keys: Mapping[str, Any], cache: Place | None
) -> Validated:
    """`places` and `keys` are a recipe's `source` and `validation`."""
    source = checked_section(SourceSettings, "source", places, "validate")
    wanted = checked_section(Validation, "validation", keys, "validate")
    artifacts = {os.fspath(path): find_artifact(Path(path).expanduser()) for path in paths}
    extras = [extra for artifact in artifacts.values() for extra in artifact.format.extras]
    require("Validating these", *dict.fromkeys(extras), *["tasks"] * bool(wanted.tasks))
    root = cache_folder(cache)
    check_text_exists(wanted.text)
    for artifact in artifacts.values():
        artifact.format.converter.engine_inputs()
    built_with = {_template_of_build(artifact) for artifact in artifacts.values()}
    if source.chat_template is None and len(built_with) == 1:
        source = source.model_copy(update={"chat_template": built_with.pop()})
    model = downloaded(open_model(source, cache=root))
    check_prompts(model.source, wanted)
    reference = whole_reference(model, scoring_text(model.source, wanted), wanted)
    prompts = prompts_for(reference) if wanted.prompts else ()
    measured = {
        name: Measured(
            format=artifact.format_name,
            path=str(artifact.path),
            weight_bytes=artifact.weight_bytes(),
            **dict(validate_artifact(name, artifact, reference, wanted, prompts)),
        )
        for name, artifact in artifacts.items()
    }
    scores = reference.tasks.of_source if reference.tasks else {}
    origin = ScoredOrigin(**dict(model.origin), perplexity=reference.perplexity, tasks=scores)
    return Validated(source=origin, targets=measured)


def _template_of_build(artifact: Artifact) -> str | None:
    with suppress(InputError):  # it lies in no build of ours
        path = artifact.folder.absolute().parent / MANIFEST
        return read_manifest(path, cure="").recipe.source.chat_template
    return None

"""`quantkiln validate`: scoring artifacts that already exist, whoever made them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from converters.errors import InputError
from converters.registry import Artifact, find_artifact
from pipelines.inputs.model import downloaded, open_model
from pipelines.inputs.texts import check_text_exists
from pipelines.recipe.sections import SourceSettings, Validation
from pipelines.store.cache import cache_folder
from pipelines.store.manifest import MANIFEST, Measured, Origin, read_manifest
from pipelines.validation.artifact import validate_artifact
from pipelines.validation.reference import scoring_text, source_reference


def run_validation(
    paths: Sequence[str], source: SourceSettings, wanted: Validation, cache_path: str | None
) -> tuple[Origin, float, dict[str, Measured]]:
    """The source, its perplexity, and each artifact's scores under its path as given."""
    artifacts = {path: find_artifact(Path(path).expanduser()) for path in paths}
    cache = cache_folder(cache_path)
    check_text_exists(wanted.text)
    for artifact in artifacts.values():
        artifact.format.converter.engine_inputs()
    built_with = {_template_of_build(artifact) for artifact in artifacts.values()}
    if source.chat_template is None and len(built_with) == 1:
        source = source.model_copy(update={"chat_template": built_with.pop()})
    model = downloaded(open_model(source, cache=cache))
    reference = source_reference(model, scoring_text(model.source, wanted))
    measured = {
        name: Measured(
            format=artifact.format_name,
            path=str(artifact.path),
            weight_bytes=artifact.weight_bytes(),
            **dict(validate_artifact(name, artifact, reference, wanted)),
        )
        for name, artifact in artifacts.items()
    }
    return model.origin, reference.perplexity, measured


def _template_of_build(artifact: Artifact) -> str | None:
    with suppress(InputError):  # it lies in no build of ours
        path = artifact.folder.absolute().parent / MANIFEST
        return read_manifest(path, cure="").recipe.source.chat_template
    return None

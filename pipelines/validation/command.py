"""`quantkiln validate`: scoring artifacts that already exist, whoever made them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from converters.checkpoint.files import read_json
from pipelines.artifacts import Artifact, engine_inputs, find_artifact
from pipelines.cache import cache_folder
from pipelines.model import download_weights, open_model
from pipelines.output import MANIFEST
from pipelines.recipe import Source, Validation
from pipelines.texts import check_text_exists
from pipelines.validation.artifact import validate_artifact
from pipelines.validation.reference import scoring_text, source_reference


def run_validation(
    paths: Sequence[str], source: Source, wanted: Validation, cache_path: str | None
) -> dict[str, Any]:
    """Results in the manifest's shape, under the paths as given."""
    artifacts = {path: find_artifact(Path(path).expanduser()) for path in paths}
    cache = cache_folder(cache_path)
    check_text_exists(wanted.text)
    for artifact in artifacts.values():
        engine_inputs(artifact.format)
    built_with = {_template_of_build(artifact) for artifact in artifacts.values()}
    if source.chat_template is None and len(built_with) == 1:
        source = source.model_copy(update={"chat_template": built_with.pop()})
    while download_weights(model := open_model(source, cache=cache)):
        pass
    reference = source_reference(model, scoring_text(model.source, wanted))
    return {
        "source": model.origin | {"perplexity": reference.perplexity},
        "targets": {
            name: {
                "format": artifact.format,
                "path": str(artifact.path),
                "weight_bytes": artifact.weight_bytes(),
                **validate_artifact(name, artifact, model.source, reference, wanted),
            }
            for name, artifact in artifacts.items()
        },
    }


def _template_of_build(artifact: Artifact) -> str | None:
    match read_json(artifact.folder.absolute().parent / MANIFEST):
        case {"recipe": {"source": {"chat_template": str(template)}}}:
            return template
    return None

"""Run validation's checks of a file's weights, without its engine."""

from converters.registry import find_artifact
from pipelines.inputs.model import open_model
from pipelines.recipe.sections import SourceSettings
from pipelines.validation.fidelity.checks import readable_contents, weight_checks
from pipelines.validation.fidelity.inspection import inspect


def weight_results(artifact, checkpoint):
    source = open_model(SourceSettings(path=str(checkpoint))).source
    contents = readable_contents(find_artifact(artifact), source)
    checks = weight_checks(source, contents, inspect(source, contents, [], lambda: None))
    return {check.name: check for check in checks}


def weight_failures(artifact, checkpoint):
    results = weight_results(artifact, checkpoint).values()
    return {check.name: check.detail for check in results if not check.passed}

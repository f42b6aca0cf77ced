"""The text on which the trials for a `max_kld`, and the rounds of tuning, are scored."""

from torch import Tensor

from converters.checkpoint.source import Source
from pipelines.inputs.texts import sequence_length
from pipelines.recipe.sections import Recipe, Validation
from pipelines.validation.reference import SHIPPED, ScoringText, scoring_text

SAMPLES, CONTEXT = 8, 512
MOST_TRIALS = 5


def trial_samples(recipe: Recipe) -> int:
    """How many windows of the calibration text the trials take. They are scored on text as like
    the validation text as can be had, yet neither scored nor calibrated on."""
    both_given = recipe.calibration.text and recipe.validation.text
    return min(SAMPLES, recipe.validation.samples) if both_given else 0


def search_text(source: Source, recipe: Recipe, spare: Tensor | None) -> ScoringText:
    if spare is not None and len(spare):
        return ScoringText(str(recipe.calibration.text), spare)
    context = min(CONTEXT, sequence_length(recipe.validation, source.decoder.context))
    wanted = Validation(samples=min(SAMPLES, recipe.validation.samples), context=context)
    return scoring_text(source, wanted, SHIPPED / "search")

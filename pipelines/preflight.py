"""All that can be checked from headers and small files. Every problem is listed at once."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from torch import Tensor

from converters.errors import InputError, Noting, gathering
from converters.plan import Plan
from converters.powerinfer.library import THRESHOLD_VARIABLE, library_path, threshold_override
from pipelines.baseline import Bar, read_baseline
from pipelines.cache import cache_folder
from pipelines.calibration import own_windows
from pipelines.identity import check_same_model
from pipelines.model import Model, open_model
from pipelines.output import check_free
from pipelines.overlap import unscored_windows
from pipelines.paths import writable_folder
from pipelines.predictor_files import Imported, open_predictors
from pipelines.recipe import PowerInferTarget, Recipe, Target
from pipelines.search import search_text, trial_samples
from pipelines.targets import Job, needs_text, plan_target, target_ladder
from pipelines.texts import check_text_exists, window_length
from pipelines.validation.reference import ScoringText, scoring_text
from quantizers.predictors import LEAST_TOKENS_A_CHANNEL


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    output: str | PathLike[str]
    only: Sequence[str] = ()
    validate: bool = True
    cache: str | PathLike[str] | None = None
    device: str = "cpu"
    baseline: str | PathLike[str] | None = None
    ray: str | None = None  # a cluster's address


@dataclass(frozen=True)
class Checked:
    recipe: Recipe
    output: Path
    model: Model
    jobs: list[Job]
    given_windows: Tensor | None  # for calibration, where the recipe names a text
    scoring_text: ScoringText | None
    trial_text: ScoringText | None  # for max_kld's search
    limit_text: ScoringText | None  # on which max_kld must hold, validated or not
    baseline: dict[str, Bar]
    warnings: list[str]


def preflight(request: Request) -> Checked:
    recipe = request.recipe
    with gathering() as noting:
        names = _wanted(request, noting)
        with noting():
            output = writable_folder(request.output, "--output")
            check_free(output, names)
        for address in (recipe.calibration.text, recipe.validation.text):
            with noting():
                check_text_exists(address)
        cache = cache_folder(request.cache)
        with noting():
            if request.ray is not None and not find_spec("ray"):
                raise InputError("--ray needs Ray. Run `pip install '.[ray]'` in a clone.")
        # A cluster's cards are on its nodes.
        device = "cpu" if request.ray is not None and request.device == "cuda" else request.device
        model = open_model(recipe.source, device, cache, noting)
        source, warnings = model.source, list(model.source.warnings)
        with noting():
            _check_model(request, model)

        # Read even if it is not scored now, so that --no-validate changes no artifact.
        scored = None
        with noting() if request.validate else suppress(InputError):
            scored = scoring_text(source, recipe.validation)

        baseline: dict[str, Bar] = {}
        with noting():
            if request.baseline and not request.validate:
                raise InputError("--baseline compares scores. Leave out --no-validate.")
            if request.baseline and scored:
                baseline = read_baseline(request.baseline, names, scored, warnings)

        targets = {name: recipe.targets[name] for name in names}
        text_given = recipe.calibration.text is not None
        calibrated = {name for name, target in targets.items() if needs_text(target, text_given)}
        searching = any(target.max_kld for target in targets.values())
        given = trial_text = calibration = None
        with noting():
            spare = None
            if calibrated and text_given:
                extra = trial_samples(recipe) * searching
                given, spare = unscored_windows(source, recipe.calibration, extra, scored, warnings)
            if calibrated:
                calibration = _calibration(model, recipe, given)
            if searching:
                trial_text = search_text(source, recipe, spare)

        jobs = []
        for name, target in targets.items():
            with noting():
                plan, ladder = plan_target(source, target), target_ladder(source, name, target)
                if request.validate or target.max_kld:
                    _check_window(name, plan, scored)
                text = calibration if name in calibrated else None
                imported = _predictors(request, model, target, warnings)
                jobs.append(Job(name, target, plan, ladder, text, imported))
    texts = (given, scored if request.validate else None, trial_text, scored)
    return Checked(recipe, output, model, jobs, *texts, baseline, warnings)


def _wanted(request: Request, noting: Noting) -> list[str]:
    names = request.recipe.targets
    only = [request.only] if isinstance(request.only, str) else request.only
    for name in only:
        with noting():
            if name not in names:
                raise InputError(
                    f"The recipe has no target {name}. Its targets are: {', '.join(names)}."
                )
    return [name for name in names if name in only or not only]


def _check_model(request: Request, model: Model) -> None:
    """Weights that are still on the Hub, or faulty, cannot show that a model has only moved."""
    places = filter(None, (model.base, model.adapter))
    readable = model.source.files and not any(place.folder.headers for place in places)
    source = model.origin | {"parameters": model.source.decoder.parameters}
    output = writable_folder(request.output, "--output")
    check_same_model(output, source, lambda: model.fingerprint if readable else None)


def _check_window(name: str, plan: Plan, scored: ScoringText | None) -> None:
    if scored and plan.context and scored.windows.shape[1] > plan.context:
        raise InputError(
            f"{name} declares {plan.context:,} tokens, which is all that its engine gets right. "
            f"Set validation.context to at most {plan.context}."
        )


def _predictors(
    request: Request, model: Model, target: Target, warnings: list[str]
) -> Imported | None:
    if not isinstance(target, PowerInferTarget):
        return None
    if request.validate:
        library_path()
        if threshold_override() is not None:
            raise InputError(
                f"{THRESHOLD_VARIABLE} is set, and a build is judged by its files' own threshold. "
                "Unset it; `quantkiln validate` takes it."
            )
    decoder, wanted = model.source.decoder, request.recipe.calibration
    if target.predictors:
        return open_predictors(target.predictors, decoder)
    least = LEAST_TOKENS_A_CHANNEL * decoder.hidden
    few = f"Under {least:,} tokens, predictors may miss the recall. Raise calibration.samples."
    if wanted.samples * window_length(wanted, decoder.context) < least and few not in warnings:
        warnings.append(few)
    return None


def _calibration(model: Model, recipe: Recipe, given: Tensor | None) -> Callable[[], Tensor]:
    """The model's own text is written when it is first needed."""
    if given is not None:
        return lambda: given
    context = window_length(recipe.calibration, model.source.decoder.context)
    return functools.cache(lambda: own_windows(model, recipe.calibration.samples, context))

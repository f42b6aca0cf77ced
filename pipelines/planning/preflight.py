"""All that can be checked from headers and small files. Every problem is listed at once."""

import os
from collections.abc import Sequence
from contextlib import suppress

from converters.errors import InputError, Noting, gathering
from converters.extras import require
from converters.registry import FORMATS
from pipelines.inputs.built_in_text import built_in_ids
from pipelines.inputs.device import DEVICES
from pipelines.inputs.model import Model, open_model
from pipelines.inputs.texts import check_text_exists, sequence_length
from pipelines.planning.jobs import Job, needs_text, plan_job
from pipelines.planning.overlap import sequences_for
from pipelines.planning.plan import Plan
from pipelines.planning.request import Place, Request
from pipelines.planning.trials import search_text
from pipelines.recipe.sections import Recipe
from pipelines.store.cache import cache_folder
from pipelines.store.output import check_free, check_same_model
from pipelines.store.paths import writable_folder
from pipelines.validation.artifact import check_prompts
from pipelines.validation.baseline import read_baseline
from pipelines.validation.reference import ScoringText, scoring_text


def preflight(recipe: Recipe, request: Request) -> Plan:
    assert request.output
    with gathering() as noting:
        names = _wanted(recipe, request.only, noting)
        with noting():
            output = writable_folder(request.output, "--output")
            check_free(output, names)
        for address in (recipe.calibration.text, recipe.validation.text):
            with noting():
                check_text_exists(address)
        cache = cache_folder(request.cache)
        with noting():
            require("--ray", *["ray"] * (request.ray is not None))
        with noting():
            _check_installed(recipe, names, request.validate)
        # A cluster's cards are on its nodes, and are taken only when asked for.
        on_nodes = request.ray is not None and request.device in DEVICES
        device = "cpu" if on_nodes else request.device
        model = open_model(recipe.source, device, cache, noting, request.only_planned)
        source, warnings = model.source, list[str]()
        with noting():
            _check_model(request.output, model)

        # Read even if it is not scored now, so that --no-validate changes no artifact.
        scored = None
        with noting() if request.validate else suppress(InputError):
            scored = scoring_text(source, recipe.validation)
            check_prompts(source, recipe.validation)

        baseline = None
        with noting():
            if request.baseline and not request.validate:
                raise InputError("--baseline compares scores. Leave out --no-validate.")
            if request.baseline and scored:
                baseline = read_baseline(request.baseline, recipe.targets, names, scored)
                warnings += baseline.warnings

        targets = {name: recipe.targets[name] for name in names}
        text_given = recipe.calibration.text is not None
        calibrated = any(needs_text(target, text_given) for target in targets.values())
        searching = any(target.tuned or target.max_kld for target in targets.values())
        given = further = trial_text = None
        tokens = sampled = 0
        with noting():
            spare = None
            if calibrated and text_given:
                given, spare, further = sequences_for(
                    targets.values(), source, recipe, scored, warnings
                )
            if calibrated:
                context = sequence_length(recipe.calibration, source.decoder.context)
                tokens = recipe.calibration.samples * context
                sampled = 0 if text_given else tokens - len(built_in_ids(source.tokenizer, tokens))
            if searching:
                trial_text = search_text(source, recipe, spare)

        jobs = []
        for name, target in targets.items():
            with noting():
                jobs.append(job := plan_job(source, name, target, text_given))
                if request.validate:
                    job.converter.engine_inputs(building=True)
                if request.validate or target.max_kld:
                    _check_window(job, scored)
                if tokens < (least := job.file.least_tokens):
                    warnings.append(
                        f"Under {least:,} tokens, {name} may be poorly fitted. Raise "
                        "calibration.samples."
                    )
    return Plan(
        recipe=recipe,
        output=output,
        model=model,
        device=model.device.type if request.device == "auto" else request.device,
        jobs=jobs,
        keeps_others=bool(request.only),
        given_sequences=given,
        further_sequences=further,
        sampled_tokens=sampled,
        scoring_text=scored if request.validate else None,
        trial_text=trial_text,
        limit_text=scored,
        baseline=baseline,
        own_warnings=warnings,
    )


def _check_installed(recipe: Recipe, names: Sequence[str], validates: bool) -> None:
    """One command for them all."""
    targets, tasks = map(recipe.targets.__getitem__, names), recipe.validation.tasks * validates
    extras = (each for t in targets for each in (*FORMATS[t.format].extras, *t.extras))
    require("This recipe", *dict.fromkeys(extras), *["tasks"] * bool(tasks))
    if absent := [task for task in tasks if os.path.isabs(task) and not os.path.isfile(task)]:
        raise InputError(f"validation.tasks: there is no {absent[0]}. Check the path.")


def _wanted(recipe: Recipe, only: Sequence[str], noting: Noting) -> list[str]:
    names = recipe.targets
    for name in only:
        with noting():
            if name not in names:
                raise InputError(
                    f"The recipe has no target {name}. Its targets are: {', '.join(names)}."
                )
    return [name for name in names if name in only or not only]


def _check_model(wanted: Place, model: Model) -> None:
    """Weights that are still on the Hub, or faulty, cannot show that a model has only moved."""
    readable = model.source.saved.files and not model.awaited
    output = writable_folder(wanted, "--output")
    check_same_model(output, model.origin, lambda: model.fingerprint if readable else None)


def _check_window(job: Job, scored: ScoringText | None) -> None:
    if scored and (context := job.file.context) and scored.sequences.shape[1] > context:
        raise InputError(
            f"{job.name} declares {context:,} tokens, which is all that its engine gets right. "
            f"Set validation.context to at most {context}."
        )

"""This module checks all that headers and small files can show, and makes the Plan."""

import os
from collections.abc import Sequence
from contextlib import suppress

from converters.errors import InputError, collect_errors
from converters.extras import require
from converters.registry import FORMATS
from pipelines.inputs.built_in_text import built_in_ids
from pipelines.inputs.device import DEVICES
from pipelines.inputs.model import open_model
from pipelines.inputs.texts import check_text_exists, sequence_length
from pipelines.planning.jobs import Job, needs_text, plan_job
from pipelines.planning.plan import Plan
from pipelines.planning.request import Request
from pipelines.planning.text_split import extra_samples, held_out_text, split_text
from pipelines.recipe.sections import Recipe
from pipelines.store.cache import cache_folder
from pipelines.store.output import check_free, check_same_model
from pipelines.store.paths import writable_folder
from pipelines.validation.artifact import check_prompts
from pipelines.validation.baseline import read_baseline
from pipelines.validation.reference import ScoringText, scoring_text


def preflight(recipe: Recipe, request: Request) -> Plan:
    """Plan a recipe without reading any weights. One `InputError` lists every problem."""
    assert request.output
    with collect_errors() as defer_error:
        names = [name for name in recipe.targets if name in request.only or not request.only]
        with defer_error():
            if unknown := ", ".join(name for name in request.only if name not in recipe.targets):
                known = ", ".join(recipe.targets)
                raise InputError(f"The recipe has no target {unknown}. Its targets are: {known}.")
        with defer_error():
            output = writable_folder(request.output, "--output")
            check_free(output, names)
        for address in (recipe.calibration.text, recipe.validation.text):
            with defer_error():
                check_text_exists(address)
        cache = cache_folder(request.cache)
        if request.ray is not None:
            with defer_error():
                require("--ray", "ray")
        with defer_error():
            _check_installed(recipe, names, request.validate)
        # A cluster's GPUs are on its nodes, and are used only if --device names them.
        on_nodes = request.ray is not None and request.device in DEVICES
        device = "cpu" if on_nodes else request.device
        model = open_model(recipe.source, device, cache, defer_error, request.plan_only)
        source, warnings = model.source, list[str]()
        with defer_error():
            # Weights that are still on the Hub, or faulty, cannot show that a model has only moved.
            readable = source.saved.files and not model.pending_headers
            output = writable_folder(request.output, "--output")
            check_same_model(output, model.origin, lambda: model.fingerprint if readable else None)

        # The text is read even with --no-validate, so that the flag changes no artifact.
        scored = None
        with defer_error() if request.validate else suppress(InputError):
            scored = scoring_text(source, recipe.validation)
            check_prompts(source, recipe.validation)

        baseline = None
        with defer_error():
            if request.baseline and not request.validate:
                raise InputError("--baseline compares scores. Leave out --no-validate.")
            if request.baseline and scored:
                baseline = read_baseline(request.baseline, recipe.targets, names, scored)
                warnings += baseline.warnings

        targets = {name: recipe.targets[name] for name in names}
        text_given = recipe.calibration.text is not None
        jobs = {}
        for name, target in targets.items():
            with defer_error():
                jobs[name] = job = plan_job(source, name, target, text_given)
                if request.validate:
                    job.converter.engine_inputs(building=True)
                if request.validate or target.max_kld:
                    _check_context(job, scored)

        refused = (target for name, target in targets.items() if name not in jobs)
        calibrated = any(job.calibrated for job in jobs.values())
        calibrated |= any(needs_text(target, text_given) for target in refused)
        split = held_out = None
        tokens = sampled = 0
        with defer_error():
            if calibrated and text_given:
                extra = extra_samples(recipe, targets.values())
                split = split_text(source, recipe, extra, scored, warnings)
            if calibrated:
                context = sequence_length(recipe.calibration, source.decoder.context)
                tokens = recipe.calibration.samples * context
                sampled = 0 if text_given else tokens - len(built_in_ids(source.tokenizer, tokens))
            if any(target.distilled or target.max_kld for target in targets.values()):
                held_out = held_out_text(source, recipe, split)
    warnings += [
        f"Under {minimum:,} tokens, {name} may be poorly fitted. Raise calibration.samples."
        for name, job in jobs.items()
        if tokens < (minimum := job.file.min_tokens)
    ]
    return Plan(
        recipe=recipe,
        output=output,
        model=model,
        device=model.device.type if request.device == "auto" else request.device,
        jobs=list(jobs.values()),
        keeps_others=bool(request.only),
        text_split=split,
        sampled_tokens=sampled,
        validation_text=scored,
        scoring_text=scored if request.validate else None,
        held_out_set=held_out,
        baseline=baseline,
        recipe_warnings=warnings,
    )


def _check_installed(recipe: Recipe, names: Sequence[str], validates: bool) -> None:
    """Require all of the recipe's extras at once, so that the error gives one `pip` command."""
    targets = [recipe.targets[name] for name in names]
    tasks = recipe.validation.tasks if validates else ()
    extras = [each for t in targets for each in (*FORMATS[t.format].extras, *t.extras)]
    require("This recipe", *dict.fromkeys([*extras, "tasks"] if tasks else extras))
    if absent := [task for task in tasks if os.path.isabs(task) and not os.path.isfile(task)]:
        raise InputError(f"validation.tasks: there is no {absent[0]}. Check the path.")


def _check_context(job: Job, scored: ScoringText | None) -> None:
    if scored and (context := job.file.context) and scored.sequences.shape[1] > context:
        raise InputError(
            f"{job.name} declares {context:,} tokens, which is all that its engine gets right. "
            f"Set validation.context to at most {context}."
        )

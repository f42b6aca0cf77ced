"""This module tells whether a target from an earlier build still matches its inputs.

Inputs are compared by content, since a file can change while the recipe that names it does not.
A record has two hashes. `inputs_sha256` also covers the code, and decides whether the target is
built again. `content_sha256` does not, and decides whether the target may still be published.
"""

from collections.abc import Mapping

from converters.errors import InputError
from converters.target import Target
from pipelines.building.scan import float_model
from pipelines.inputs.extra_inputs import extra_input_hashes, open_extra_inputs
from pipelines.planning.jobs import Job, plan_job
from pipelines.planning.plan import Plan
from pipelines.planning.text_split import extra_samples, split_text
from pipelines.store.hashes import build_version, digest
from pipelines.store.manifest import Manifest, Record, SourceRecord

# The text is compared by its tokens, and a baseline judges only the build that is given one.
_NOT_COMPARED = {"text", "baseline_tolerance"}


def is_current(plan: Plan, job: Job, earlier: Record | None) -> bool:
    """Return whether building the target again would give the earlier record's files."""
    return bool(earlier and earlier.inputs_sha256 == inputs_hash(plan, job))


def inputs_hash(plan: Plan, job: Job) -> str:
    """Hash all that decides the target's bytes."""
    model = float_model(plan.model)
    recipe, source, held_out = plan.recipe, plan.model.source, plan.held_out_set
    target = job.target.model_copy(update={"kld_limit": None})
    inputs: list[object] = [plan.source_hash, source.name, source.card, target, build_version()]
    inputs.append(extra_input_hashes(job.extra_inputs, model.cache))
    inputs += plan.model.draft_hashes
    if job.file.vision:
        inputs.append(plan.model.vision_digest)
    if job.calibrated:
        built_in = (recipe.calibration.samples, recipe.calibration.context)
        inputs += [model.cache_key, plan.text_split.calibration if plan.text_split else built_in]
    if held_out and target.max_kld:
        inputs += [held_out.sequences, plan.validation_text and plan.validation_text.sequences]
        inputs += [job.kld_limit(recipe.validation), recipe.validation.engine_precision]
    return digest(inputs + distillation_inputs(plan, job))


def distillation_inputs(plan: Plan, job: Job) -> list[object]:
    """List what a distilled target's tensors depend on, besides what any target's do."""
    if not (job.target.distilled and plan.held_out_set):
        return []
    own_text = plan.text_split and plan.text_split.distillation
    return [plan.held_out_set.sequences, own_text, plan.distillation_shape]


def content_hashes(
    plan: Plan, source: SourceRecord, targets: Mapping[str, Target]
) -> dict[str, str | None]:
    """Hash what each target is made from. The hash is None if one of its inputs cannot be read."""
    model, recipe = plan.model, plan.recipe
    text_given = recipe.calibration.text is not None
    # A target's hash is of the split that it would get alone. That is usually the plan's split.
    splits = {extra_samples(recipe, [job.target for job in plan.jobs]): plan.text_split}
    planned = {job.name: job for job in plan.jobs if job.target == targets.get(job.name)}

    def content_hash(name: str, target: Target) -> str | None:
        extra = extra_samples(recipe, [target])
        try:
            job = planned.get(name) or plan_job(model.source, name, target, text_given)
            calibrated, files = job.calibrated, open_extra_inputs(target, model.source.decoder)
            if calibrated and text_given and not splits.get(extra):
                splits[extra] = split_text(model.source, recipe, extra, plan.validation_text, [])
        except InputError:
            return None
        built_in = (recipe.calibration.samples, plan.calibration_context)
        text = (splits[extra] if text_given else built_in) if calibrated else None
        extra_inputs = files and (files.revision or extra_input_hashes(files, model.cache))
        inputs: list[object] = [source.content_sha256, source.name, text, extra_inputs]
        if job.file.vision:
            inputs.append(source.vision_sha256)
        if target.distilled and recipe.calibration.distillation_tokens:
            inputs.append(recipe.calibration.distillation_tokens)
        return digest(*inputs)

    return {name: content_hash(name, target) for name, target in targets.items()}


def is_stale(
    plan: Plan, name: str, earlier: Manifest, source: SourceRecord, content_hash: str | None
) -> bool:
    """Return whether this build would make or validate the earlier target differently.

    A record without a content hash counts as stale, since nothing shows that it is current.
    Validating its target again clears the mark.
    """
    record, recipe = earlier.targets[name], plan.recipe
    old, new = (r.validation.model_dump(exclude=_NOT_COMPARED) for r in (earlier.recipe, recipe))
    tokens = plan.validation_text and digest(plan.validation_text.sequences)
    return (
        dict(recipe.targets.get(name, record.settings)) != dict(record.settings)
        or record.content_sha256 is None
        or record.content_sha256 != content_hash
        or old != new
        or (record.validation is not None and record.validation.ids_sha256 != tokens)
        # A build that does not validate loads no tasks, and keeps the source's earlier scores.
        or (plan.scoring_text is not None and source.tasks_sha256 != earlier.source.tasks_sha256)
    )

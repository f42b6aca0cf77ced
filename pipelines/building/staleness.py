"""Telling whether a target that an earlier build left still matches its inputs.

Inputs are compared by their content, since a file can change while the recipe that names it does
not. The hashes leave out Quantkiln's own version.
"""

from dataclasses import replace

from converters.checkpoint.licence import licence_files
from converters.errors import InputError
from converters.target import Target
from pipelines.inputs.companions import companion_hashes, open_companion
from pipelines.inputs.model import Model
from pipelines.planning.jobs import needs_text
from pipelines.planning.overlap import sequences_for
from pipelines.planning.plan import Plan
from pipelines.store.hashes import digest, file_hash
from pipelines.store.manifest import Manifest, Record, SourceRecord

# The text is compared by its tokens, and a baseline judges only the build that is given one.
_NOT_COMPARED = {"text", "baseline_tolerance"}


def source_hash(model: Model) -> str:
    """Hash all of the source that reaches the files, apart from its name and address."""
    source = model.source
    licences = {name: file_hash(path) for name, path in licence_files(model.folders).items()}
    copied = [source.config.values.get(key) for key in source.family.own_keys]
    card = replace(source.card, description="", repository=None)
    return digest(
        model.fingerprint, model.tokenizer_digest, source.sampling, copied, licences, card
    )


def content_hash(plan: Plan, source: SourceRecord, target: Target) -> str | None:
    """Hash what a target is made from. Return None if one of its inputs cannot be read."""
    model, recipe = plan.model, plan.recipe
    text_given = recipe.calibration.text is not None
    texts: object = None
    try:
        companion = open_companion(target, model.source.decoder)
        if needs_text(target, text_given):
            texts = (recipe.calibration.samples, plan.calibration_context)
            if text_given:
                texts = sequences_for([target], model.source, recipe, plan.limit_text, [])
    except InputError:
        return None
    further = companion and (companion.revision or companion_hashes(companion, model.cache))
    return digest(source.content_sha256, source.name, texts, further)


def is_stale(plan: Plan, name: str, earlier: Manifest, source: SourceRecord) -> bool:
    """Whether this build would make or judge the earlier target differently.

    A record without a content hash counts as stale, since nothing shows that it is current.
    Validating its target again clears the mark.
    """
    record = earlier.targets[name]
    wanted = plan.recipe.targets.get(name, record.settings)
    return (
        dict(wanted) != dict(record.settings)
        or record.content_sha256 is None
        or record.content_sha256 != content_hash(plan, source, wanted)
        or _judged_otherwise(plan, record, earlier, source)
    )


def _judged_otherwise(plan: Plan, record: Record, earlier: Manifest, source: SourceRecord) -> bool:
    recipes = (earlier.recipe, plan.recipe)
    before, now = (recipe.validation.model_dump(exclude=_NOT_COMPARED) for recipe in recipes)
    tokens = plan.limit_text and digest(plan.limit_text.sequences)
    other_text = record.validation is not None and record.validation.ids_sha256 != tokens
    # A build that does not validate loads no tasks, and keeps the earlier scores of the source.
    other_tasks = plan.scoring_text is not None and (
        source.tasks_sha256 != earlier.source.tasks_sha256
    )
    return before != now or other_text or other_tasks

"""How a manifest's files were made and measured, as its report and its card tell it."""

from collections import defaultdict
from collections.abc import Iterator

from converters.target import Target
from pipelines.recipe.sections import Recipe
from pipelines.store.manifest import Manifest, Record

FIGURES = (
    "KLD is the mean KL divergence of the file's next-token probabilities from those of the source "
    "in float32: lower is better, and 0 is no loss. Top-1 is how often both have the same "
    "likeliest token. The second half of each window is scored, and ± is one standard error, "
    "taken over the windows. Speeds are a guide, from the machine that built the files."
)


def tasks_sentence(recipe: Recipe) -> str:
    count = recipe.validation.task_samples
    questions = f"the first {count} questions" if count else "all questions"
    return (
        f"Task scores are by lm-evaluation-harness, on {questions} of each task, without the chat "
        "template. A difference within the standard error means little."
    )


def recipe_text(manifest: Manifest) -> str:
    """With the targets as they were built, and the source held to its commit."""
    source, recipe = manifest.source, manifest.recipe
    adapter = source.adapter.pinned if source.adapter else None
    pinned = {"path": source.path, "revision": source.revision, "adapter": adapter}
    targets = {name: _pinned(record) for name, record in manifest.targets.items()}
    recipe = recipe.model_copy(
        update={"source": recipe.source.model_copy(update=pinned), "targets": targets}
    )
    return recipe.as_yaml(exclude={"publish"})


def _pinned(record: Record) -> Target:
    key = record.settings.companion_key
    origin = getattr(record, key, {}) if key else {}
    held = {key: "{path}@{revision}".format(**origin)} if key and origin.get("revision") else {}
    return record.settings.model_copy(update=held)


def conditions(manifest: Manifest) -> list[str]:
    """A sentence for each way in which some of the targets were calibrated or scored."""
    names = defaultdict(list)
    for name, record in manifest.targets.items():
        for sentence in _conditions(record):
            names[sentence].append(name)
    return [f"{', '.join(names[sentence])}: {sentence}" for sentence in sorted(names)]


def _conditions(record: Record) -> Iterator[str]:
    if record.earlier_recipe:
        yield "built before the recipe changed, which may not reproduce it."
    for used, verb in ((record.calibration, "calibrated"), (record.validation, "scored")):
        if used:
            yield f"{verb} on {used.samples} windows of {used.context} tokens; text: {used.text}."
    if record.search and len(record.search.steps) > 1:
        yield "its size was raised until it met max_kld on the scored text."
    if engine := record.engine:
        settings = "".join(f", {key} {value}" for key, value in engine.settings.items())
        yield f"run by {engine.name} {engine.version} on {engine.device}{settings}."

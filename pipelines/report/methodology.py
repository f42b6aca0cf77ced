"""These texts tell how the files were built and measured, in the report and the model card."""

from collections import defaultdict
from collections.abc import Iterator

from converters.target import Target
from pipelines.recipe.sections import Recipe
from pipelines.store.manifest import Manifest, Record

METRICS_NOTE = (
    "KLD is the mean KL divergence of the file's next-token probabilities from those of the source "
    "model in float32: lower is better, and 0 means no loss. Top-1 is how often the two agree on "
    "the most likely token. The second half of each sequence is scored, and ± is one standard "
    "error over the sequences. Speeds are only a guide, from the machine that built the files."
)


def tasks_note(recipe: Recipe) -> str:
    count = recipe.validation.task_samples
    questions = f"the first {count} questions" if count else "all questions"
    return (
        f"Task scores come from lm-evaluation-harness, on {questions} of each task, without the "
        "chat template. A difference within the standard error is not significant."
    )


def pinned_recipe(manifest: Manifest) -> str:
    """Return the recipe as YAML, with the targets as built and each Hub id pinned to its commit."""
    source, recipe = manifest.source, manifest.recipe
    adapter = source.adapter.pinned if source.adapter else None
    pinned = {"path": source.path, "revision": source.revision, "adapter": adapter}
    targets = {name: _pinned_target(record) for name, record in manifest.targets.items()}
    update = {"source": recipe.source.model_copy(update=pinned), "targets": targets}
    return recipe.model_copy(update=update).as_yaml(exclude={"publish"})


def _pinned_target(record: Record) -> Target:
    """Return the target's settings, with its extra input files pinned if they are on the Hub."""
    key = record.settings.companion_key
    if not key or not (location := getattr(record, key, {})).get("revision"):
        return record.settings
    return record.settings.model_copy(update={key: "{path}@{revision}".format(**location)})


def describe_conditions(manifest: Manifest) -> list[str]:
    """Return a sentence for each way in which some of the targets were calibrated or scored."""
    names = defaultdict(list)
    for name, record in manifest.targets.items():
        for sentence in _conditions(record):
            names[sentence].append(name)
    return [f"{', '.join(names[sentence])}: {sentence}" for sentence in sorted(names)]


def _conditions(record: Record) -> Iterator[str]:
    if record.earlier_recipe:
        yield "built before the recipe changed, so the recipe may not reproduce it."
    for data, verb in ((record.calibration, "calibrated"), (record.validation, "scored")):
        if data:
            yield f"{verb} on {data.samples} sequences of {data.context} tokens; text: {data.text}."
    if record.search and len(record.search.steps) > 1:
        yield "its size was increased until it met max_kld on the validation text."
    if engine := record.engine:
        settings = "".join(f", {key} {value}" for key, value in engine.settings.items())
        yield f"run by {engine.name} {engine.version} on {engine.device}{settings}."

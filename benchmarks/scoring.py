"""These steps score any tool's file on its stock engine, by the methods of `quantkiln validate`."""

import json
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from benchmarks import last_word
from benchmarks.comparison import Comparison, Entry, once
from benchmarks.running import run, score
from converters.registry import find_artifact
from converters.runtime.engine import EngineOptions
from pipelines.inputs.model import Model, open_model
from pipelines.recipe.sections import SourceSettings, Validation
from pipelines.validation import reference
from pipelines.validation.artifact import measured_scores
from pipelines.validation.tasks.scoring import Tasks, artifact_tasks, source_tasks

KINDS = ("wikipedia", *reference.KINDS)
LONG_CONTEXT, QUESTIONS = 4096, 200


@cache
def source_model(setup: Comparison) -> Model:
    return open_model(SourceSettings(path=str(setup.checkpoint)), "cpu", setup.work / "cache")


def text_scores(setup: Comparison, entry: Entry, name: str, settings: Validation) -> Entry:
    """Return a file's perplexity and KLD on one text."""

    def step(_: Path) -> Entry:
        model = source_model(setup)
        expected = reference.source_reference(model, reference.scoring_text(model.source, settings))
        return measured_scores(find_artifact(Path(entry["path"])), expected, settings)

    return once(setup, f"{entry['name']}/{name}", step)


def with_klds(setup: Comparison, entry: Entry) -> Entry:
    """Add a file's size, its KLD on each kind of text, and its KLD far into a long sequence."""
    text = str(setup.scoring_text)
    wikipedia = text_scores(setup, entry, "wikipedia", Validation(text=text))
    others = text_scores(setup, entry, "built-in", Validation())["kld_by_kind"]
    long = text_scores(setup, entry, "long", Validation(text=text, samples=1, context=LONG_CONTEXT))
    return entry | {
        "bytes": find_artifact(Path(entry["path"])).weight_bytes(),
        "klds": {"wikipedia": wikipedia["kld"], **others},
        "long_kld": long["kld"],
    }


@cache
def task(setup: Comparison) -> Tasks:
    path = last_word.write_task(setup.scoring_text, setup.work / "task")
    tasks = source_tasks(
        source_model(setup), Validation(tasks=(str(path),), task_samples=QUESTIONS)
    )
    assert tasks
    return tasks


def with_accuracy(setup: Comparison, entry: Entry) -> Entry:
    """Add the share of the task's questions that the file answers, and that the source does."""

    def step(_: Path) -> Entry:
        artifact, options = find_artifact(Path(entry["path"])), EngineOptions(scoring=True)
        tasks, source = task(setup), source_model(setup).source
        own = artifact_tasks(entry["name"], artifact, tasks, source, options)
        scores = {"accuracy": own, "source_accuracy": tasks.of_source}
        return {key: each[last_word.NAME]["acc"] for key, each in scores.items()}

    return entry | once(setup, f"{entry['name']}/task", step)


def passes_checks(setup: Comparison, entry: Entry) -> bool:
    """Run all of validation's checks, with one sample of each kind of text."""

    def step(_: Path) -> Entry:
        flags = "--samples", len(reference.KINDS)
        return dict(score(setup.work, setup.source, {"": entry["path"]}, *flags)[""])

    return bool(once(setup, f"{entry['name']}/checks", step)["passed"])


def decoding_speeds(setup: Comparison, entries: Sequence[Entry]) -> list[float]:
    """Return each file's speed, as a multiple of the first one's."""

    def step(_: Path) -> Entry:
        paths = (entry["path"] for entry in entries)
        printed = run(sys.executable, "-m", "benchmarks.decoding", *paths).output
        return {"speeds": json.loads(printed.splitlines()[-1])}

    speeds = once(setup, f"{entries[0]['name']}/decoding", step)["speeds"]
    return [speed / speeds[0] for speed in speeds]

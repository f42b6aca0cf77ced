"""The table of a build or a validation: for a terminal, a page, or Markdown."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from converters.registry import FORMATS
from pipelines.progress import table
from pipelines.store.manifest import Measured, Record, ScoredOrigin, Scores
from pipelines.validation.uncertainty import stated_error

HEADINGS = ("target", "format", "MB", "perplexity", "KLD", "top-1", "tokens/s", "verdict")
SIDES = "<<>>>>><"
VERDICTS = {True: "passed", False: "FAILED", None: "not validated"}
FORMS = {"perplexity": ".3f", "kld": ".4f", "top1": ".1%", "tokens_per_second": ".1f"}
SPARSITIES = ("sparsity", "predicted_sparsity")


def scorecard(source: ScoredOrigin, targets: Mapping[str, Measured]) -> str:
    shown = table([HEADINGS, *rows(source.perplexity, targets, errors=False)], SIDES)
    tasks = task_rows(source, targets)
    further = table(tasks, _task_sides(tasks)) if tasks else ""
    return "\n\n".join(filter(None, (shown, further, "\n".join(all_notes(targets)))))


def markdown_scorecard(source: ScoredOrigin, targets: Mapping[str, Measured]) -> str:
    shown = markdown_table([HEADINGS, *rows(source.perplexity, targets, errors=True)], SIDES)
    if tasks := task_rows(source, targets):
        shown += "\n" + markdown_table(tasks, _task_sides(tasks))
    return shown + "".join(f"\n- {as_markdown(note)}" for note in all_notes(targets))


def markdown_table(cells: Sequence[Sequence[str]], sides: str) -> str:
    headings, *body = (map(as_markdown, row) for row in cells)
    rule = (":--" if side == "<" else "--:" for side in sides)
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *body))


def task_rows(source: ScoredOrigin, targets: Mapping[str, Measured]) -> list[Sequence[str]]:
    """With their headings first, or none at all."""
    scores = {"(source)": source.tasks} | {name: record.tasks for name, record in targets.items()}
    columns = [(t, m) for t, metrics in source.tasks.items() for m in metrics if "_stderr" not in m]

    def cell(found: Mapping[str, float], metric: str) -> str:
        name, comma, rest = metric.partition(",")
        values = (found.get(metric), found.get(f"{name}_stderr{comma}{rest}"))
        return " ± ".join(f"{value:.3f}" for value in values if value is not None) or "-"

    body = [[name, *(cell(own.get(t, {}), m) for t, m in columns)] for name, own in scores.items()]
    return [["target", *map(" ".join, columns)], *body] if columns else []


def _task_sides(tasks: Sequence[Sequence[str]]) -> str:
    return "<".ljust(len(tasks[0]), ">")


def as_markdown(text: str) -> str:
    """On one line, with no character that makes markup or a link."""
    marks = r"[\\`*\[\]<>|~#&!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(marks, r"\\\g<0>", " ".join(text.split()))


def rows(
    perplexity: float | None, targets: Mapping[str, Measured], errors: bool
) -> list[Sequence[str]]:
    """`errors` adds the standard errors."""
    found: list[Sequence[str]] = []
    if perplexity:
        shown = figure(Scores(perplexity=perplexity), "perplexity")
        found.append(("(source)", "float32", "", shown, "", "", "", ""))
    for name, record in targets.items():
        size = f"{record.weight_bytes / 1e6:.1f}" if record.weight_bytes else "-"
        figures = (figure(record, key, errors) for key in FORMS)
        found.append((name, record.format, size, *figures, verdict(record)))
    return found


def verdict(record: Measured) -> str:
    return VERDICTS[record.passed] + " (engine not run)" * (not record.engine_ran)


def figure(record: Scores, key: str, error: bool = True) -> str:
    values = (getattr(record, key), stated_error(record, key) if error else None)
    shown = (format(v, ".3g" if v > 1e6 else FORMS[key]) for v in values if v is not None)
    return " ± ".join(shown) or "-"


def all_notes(targets: Mapping[str, Measured]) -> list[str]:
    return [f"{name}: {note}" for name, record in targets.items() for note in _notes(name, record)]


def _notes(name: str, record: Measured) -> Iterator[str]:
    yield from FORMATS[record.format].converter.notes(record.plain())
    if layers := record.sparsity:
        firing, picked = (1 - fmean(layer[key] for layer in layers) for key in SPARSITIES)
        least = min(layer["recall"] for layer in layers)
        yield f"{firing:.1%} of neurons fire, {picked:.1%} are computed; least recall {least:.1%}"
    if record.engine and record.engine.note:
        yield record.engine.note
    if record.earlier_recipe:
        yield "built or judged before the recipe or one of its files changed"
    if record.passed is False and record.path is None and record.weight_bytes:
        yield "these files were not kept, and its folder has the earlier ones"
    for check in record.checks:
        if not check.passed:
            yield f"failed the {check.name} check: {check.detail}"
    failures = {check.name for check in record.checks if not check.passed}
    if "kld" in failures and failures <= {"kld", "perplexity"}:
        yield from _cure(name, record)


def _cure(name: str, record: Measured) -> Iterator[str]:
    """Name the way to accept a file that is faithful to the source, and only loses too much."""
    source = record.validation and record.validation.source_perplexity
    if not (record.kld and record.perplexity and source):
        return
    built = isinstance(record, Record)
    if isinstance(record, Record) and record.settings.max_kld:
        return
    # The default limit on perplexity follows the limit on KLD.
    limit = f"{1.1 * max(record.kld, math.log(record.perplexity / source)):.2g}"
    option = f"--set targets.{name}.kld_limit={limit}" if built else f"--max-kld {limit}"
    yield f"it passed every check for damage. Use more bits, or accept this loss with {option}"

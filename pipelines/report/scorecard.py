"""The scorecard is the table of a build's or a validation's scores, with notes on its failures."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from converters.registry import FORMATS
from pipelines.progress import table
from pipelines.store.manifest import Measured, Record, ScoredOrigin, Scores, TaskScores
from pipelines.validation.uncertainty import recorded_error

HEADINGS = ("target", "format", "MB", "perplexity", "KLD", "top-1", "tokens/s", "verdict")
ALIGNMENT = "<<>>>>><"
VERDICTS = {True: "passed", False: "FAILED", None: "not validated"}
METRIC_FORMATS = {"perplexity": ".3f", "kld": ".4f", "top1": ".1%", "tokens_per_second": ".1f"}

Rows = list[Sequence[str]]  # the headings come first
Table = tuple[Rows, str]  # with the alignment of each column
Targets = Mapping[str, Measured]


def scorecard(source: ScoredOrigin, targets: Targets) -> str:
    """Return the scorecard for a terminal: the scores, any task scores, and the notes."""
    parts = [table(*rows) for rows in _tables(source, targets, with_errors=False)]
    return "\n\n".join(filter(None, [*parts, "\n".join(all_notes(targets))]))


def markdown_scorecard(source: ScoredOrigin, targets: Targets) -> str:
    tables = (markdown_table(*rows) for rows in _tables(source, targets, with_errors=True))
    return "\n".join(tables) + markdown_list(all_notes(targets))


def _tables(source: ScoredOrigin, targets: Targets, with_errors: bool) -> Iterator[Table]:
    yield score_rows(source, targets, with_errors), ALIGNMENT
    if rows := task_rows(source, targets):
        yield rows, "<".ljust(len(rows[0]), ">")


def score_rows(source: ScoredOrigin, targets: Targets, with_errors: bool) -> Rows:
    rows: Rows = [HEADINGS]
    if source.perplexity:
        perplexity = format_metric(Scores(perplexity=source.perplexity), "perplexity", False)
        rows.append(("(source)", "float32", "", perplexity, "", "", "", ""))
    for name, record in targets.items():
        size = f"{record.weight_bytes / 1e6:.1f}" if record.weight_bytes else "-"
        metrics = (format_metric(record, key, with_errors) for key in METRIC_FORMATS)
        rows.append((name, record.format, size, *metrics, verdict(record)))
    return rows


def task_rows(source: ScoredOrigin, targets: Targets) -> Rows:
    """Return the table of task scores, which is empty if no task was run."""
    scores = {"(source)": source.tasks} | {name: record.tasks for name, record in targets.items()}
    columns = [(t, m) for t, metrics in source.tasks.items() for m in metrics if "_stderr" not in m]

    def cell(tasks: TaskScores, task: str, metric: str) -> str:
        name, comma, rest = metric.partition(",")  # the harness appends a filter, as in "acc,none"
        values = (tasks.get(task, {}).get(key) for key in (metric, f"{name}_stderr{comma}{rest}"))
        return " ± ".join(f"{value:.3f}" for value in values if value is not None) or "-"

    body = [[name, *(cell(tasks, *column) for column in columns)] for name, tasks in scores.items()]
    return [["target", *map(" ".join, columns)], *body] if columns else []


def verdict(record: Measured) -> str:
    return VERDICTS[record.passed] + ("" if record.engine_ran else " (engine not run)")


def format_metric(record: Scores, key: str, with_error: bool) -> str:
    values = (getattr(record, key), recorded_error(record, key) if with_error else None)
    texts = (format(v, ".3g" if v > 1e6 else METRIC_FORMATS[key]) for v in values if v is not None)
    return " ± ".join(texts) or "-"


def all_notes(targets: Targets) -> list[str]:
    return [f"{name}: {note}" for name, record in targets.items() for note in _notes(name, record)]


def _notes(name: str, record: Measured) -> Iterator[str]:
    yield from FORMATS[record.format].converter.notes(record.plain())
    if record.engine and record.engine.note:
        yield record.engine.note
    if record.earlier_recipe:
        yield "built or validated before the recipe or one of its files changed"
    if record.passed is False and record.path is None and record.weight_bytes:
        yield "these files were not kept, so its folder still has the earlier ones"
    failures = [check for check in record.checks if not check.passed]
    yield from (f"failed the {check.name} check: {check.detail}" for check in failures)
    if {check.name for check in failures} - {"perplexity"} == {"kld"}:
        yield from _suggest_limit(name, record)


def _suggest_limit(name: str, record: Measured) -> Iterator[str]:
    """Name the option that accepts a file which is correct, and only loses too much accuracy."""
    source_perplexity = record.validation and record.validation.source_perplexity
    is_build = isinstance(record, Record)  # and not a result of `quantkiln validate`
    has_max_kld = isinstance(record, Record) and record.settings.max_kld
    if has_max_kld or not (record.kld and record.perplexity and source_perplexity):
        return
    # The default limit on perplexity follows from the limit on KLD, so this one must cover both.
    limit = f"{1.1 * max(record.kld, math.log(record.perplexity / source_perplexity)):.2g}"
    option = f"--set targets.{name}.kld_limit={limit}" if is_build else f"--max-kld {limit}"
    yield f"it passed all other checks. Use more bits, or accept this loss with {option}"


def markdown_table(rows: Rows, alignment: str) -> str:
    headings, *body = (map(escape_markdown, row) for row in rows)
    rule = (":--" if side == "<" else "--:" for side in alignment)
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *body))


def markdown_list(items: Sequence[str]) -> str:
    return "".join(f"\n- {escape_markdown(item)}" for item in items)


def escape_markdown(text: str) -> str:
    """Return the text on one line, escaping each character that could make markup or a link."""
    special = r"[\\`*\[\]<>|~#&!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))

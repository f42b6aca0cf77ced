"""This module formats the result of a recipe's build for the terminal, as Markdown or as JSON."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from converters.crash_log import redact_secrets
from pipelines.progress import table
from pipelines.report import scorecard
from pipelines.report.privacy import redact_manifest, redact_text
from pipelines.store.manifest import Manifest, Record
from pipelines.validation.baseline import Baseline

BASELINE_HEADINGS = ("target", "MB", "was", "perplexity", "was", "KLD", "was", "baseline")
BASELINE_ALIGNMENT = "<>>>>>><"
# Each metric has its key in the record, its unit and its format.
BASELINE_METRICS = (("weight_bytes", 1e6, ".1f"), ("perplexity", 1, ".3f"), ("kld", 1, ".4f"))


def summary_text(name: str, output: Path, built: Manifest, baseline: Baseline | None) -> str:
    parts = [f"\n{name}, in {output}", scorecard.scorecard(built.source, built.targets)]
    if baseline:
        parts.append(table(_baseline_rows(built.targets), BASELINE_ALIGNMENT))
        parts.append("\n".join(_baseline_notes(built.targets, baseline)))
    return "\n\n".join(filter(None, parts))


def summary_markdown(name: str, built: Manifest, baseline: Baseline | None) -> str:
    public = redact_manifest(built)
    scores = scorecard.markdown_scorecard(public.source, public.targets)
    parts = [f"## {scorecard.escape_markdown(name)}", scores]
    if baseline:
        rows = scorecard.markdown_table(_baseline_rows(public.targets), BASELINE_ALIGNMENT)
        notes = scorecard.markdown_list(_baseline_notes(public.targets, baseline))
        parts += ["### Compared with the baseline", rows, notes]
    else:
        parts.append("No baseline was given, so nothing was compared with an earlier build.")
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def failure_markdown(error: Exception, paths: Collection[str]) -> str:
    """Say why a build stopped, with no secret and no local path. `paths` are those that it knew."""
    text = redact_text(redact_secrets(str(error) or type(error).__name__), paths)
    return f"## The build stopped\n{scorecard.markdown_list(text.splitlines())}\n"


def summary_json(
    name: str, output: Path, built: Manifest, baseline: Baseline | None
) -> dict[str, Any]:
    targets = built.targets
    verdicts = {target: _baseline_verdict(record) for target, record in targets.items()}
    return {
        "recipe": name,
        "output": str(output),
        "failed": [target for target, record in targets.items() if record.passed is False],
        "source": built.source.plain(),
        "targets": {target: record.plain() for target, record in targets.items()},
        "baseline": {"targets": verdicts, "dropped": baseline.dropped} if baseline else None,
        "notes": scorecard.all_notes(targets) + _baseline_notes(targets, baseline),
    }


def _baseline_rows(targets: Mapping[str, Record]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [BASELINE_HEADINGS]
    for name, record in targets.items():
        cells = []
        for key, unit, spec in BASELINE_METRICS:
            for value in (getattr(record, key), getattr(record, f"baseline_{key}")):
                cells.append("-" if value is None else format(value / unit, spec))
        rows.append((name, *cells, _baseline_verdict(record)))
    return rows


def _baseline_verdict(record: Record) -> str:
    passed = next((check.passed for check in record.checks if check.name == "baseline"), None)
    return {True: "held", False: "worse", None: "not compared"}[passed]


def _baseline_notes(targets: Mapping[str, Record], baseline: Baseline | None) -> list[str]:
    if not baseline:
        return []
    notes = []
    for name, record in targets.items():
        if record.baseline_note:
            notes.append(f"{name}: {record.baseline_note}")
        if record.kld is None and record.baseline_kld is not None:
            notes.append(f"{name}: not compared: it failed before it was scored")
        # The scorecard already has the detail of a check that failed.
        notes += [f"{name}: {c.detail}" for c in record.checks if c.name == "baseline" and c.passed]
    notes += [f"{name}: the baseline has it, and the recipe does not" for name in baseline.dropped]
    return notes

"""What `build` says of one recipe when it ends: on the terminal, in Markdown and as JSON."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from converters.crash_log import without_secrets
from pipelines.progress import table
from pipelines.report import scorecard
from pipelines.report.privacy import shortened, without_paths
from pipelines.store.manifest import Manifest, Record
from pipelines.validation.baseline import Baseline

HEADINGS = ("target", "MB", "was", "perplexity", "was", "KLD", "was", "baseline")
SIDES = "<>>>>>><"
COMPARED = (("weight_bytes", 1e6, ".1f"), ("perplexity", 1, ".3f"), ("kld", 1, ".4f"))


def outcome_text(name: str, output: Path, built: Manifest, baseline: Baseline | None) -> str:
    parts = [f"\n{name}, in {output}", scorecard.scorecard(built.source, built.targets)]
    if baseline:
        parts += [table(_rows(built.targets), SIDES), "\n".join(_notes(built.targets, baseline))]
    return "\n\n".join(filter(None, parts))


def outcome_markdown(name: str, built: Manifest, baseline: Baseline | None) -> str:
    public = without_paths(built)
    card = scorecard.markdown_scorecard(public.source, public.targets)
    parts = [f"## {scorecard.as_markdown(name)}", card]
    if baseline:
        notes = (f"- {scorecard.as_markdown(note)}" for note in _notes(public.targets, baseline))
        rows = scorecard.markdown_table(_rows(public.targets), SIDES)
        parts += ["### Beside the baseline", rows, "\n".join(notes)]
    else:
        parts.append("No baseline was given, so nothing was compared with an earlier build.")
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def failure_markdown(error: Exception) -> str:
    lines = without_secrets(str(error) or type(error).__name__).splitlines()
    public = (shortened(line, {}) for line in lines)
    return "## The build stopped\n\n" + "".join(
        f"- {scorecard.as_markdown(line)}\n" for line in public
    )


def outcome_json(
    name: str, output: Path, built: Manifest, baseline: Baseline | None
) -> dict[str, Any]:
    targets = built.targets
    return {
        "recipe": name,
        "output": str(output),
        "failed": [each for each, record in targets.items() if record.passed is False],
        "source": built.source.plain(),
        "targets": {each: record.plain() for each, record in targets.items()},
        "baseline": baseline
        and {
            "targets": {each: _verdict(record) for each, record in targets.items()},
            "dropped": baseline.dropped,
        },
        "notes": scorecard.all_notes(targets) + (_notes(targets, baseline) if baseline else []),
    }


def _rows(targets: Mapping[str, Record]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [HEADINGS]
    for name, record in targets.items():
        figures = (
            "-" if (value := getattr(record, when + key)) is None else format(value / unit, form)
            for key, unit, form in COMPARED
            for when in ("", "baseline_")
        )
        rows.append((name, *figures, _verdict(record)))
    return rows


def _verdict(record: Record) -> str:
    held = [check.passed for check in record.checks if check.name == "baseline"]
    return ("held" if held[0] else "worse") if held else "not compared"


def _notes(targets: Mapping[str, Record], baseline: Baseline) -> list[str]:
    notes = []
    for name, record in targets.items():
        if record.baseline_note:
            notes.append(f"{name}: {record.baseline_note}")
        if record.kld is None and record.baseline_kld is not None:
            notes.append(f"{name}: not compared: it failed before it was scored")
        # The scorecard has the detail of a check that failed.
        notes += [f"{name}: {c.detail}" for c in record.checks if c.name == "baseline" and c.passed]
    return notes + [
        f"{name}: the baseline has it, and the recipe does not" for name in baseline.dropped
    ]

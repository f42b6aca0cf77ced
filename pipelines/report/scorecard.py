"""The table of a build or a validation: for a terminal, a page, or Markdown."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from pipelines.progress import table
from pipelines.validation.uncertainty import stated_error

HEADINGS = ("target", "format", "MB", "perplexity", "KLD", "top-1", "tokens/s", "verdict")
SIDES = "<<>>>>><"
VERDICTS = {True: "passed", False: "FAILED", None: "not validated"}
FORMS = {"perplexity": ".3f", "kld": ".4f", "top1": ".1%", "tokens_per_second": ".1f"}
SPARSITIES = ("sparsity", "predicted_sparsity")

Values = Mapping[str, Any]


def scorecard(source: Values, targets: Mapping[str, Values]) -> str:
    lines = all_notes(targets)
    shown = table([HEADINGS, *rows(source, targets, errors=False)], SIDES)
    return "\n".join([shown, *([""] if lines else []), *lines])


def markdown_scorecard(source: Values, targets: Mapping[str, Values]) -> str:
    lines = "".join(f"\n- {as_markdown(note)}" for note in all_notes(targets))
    body = [map(as_markdown, row) for row in rows(source, targets, errors=True)]
    rule = (":--" if side == "<" else "--:" for side in SIDES)
    return "".join(f"| {' | '.join(row)} |\n" for row in (HEADINGS, rule, *body)) + lines


def as_markdown(text: str) -> str:
    """On one line, with no character that makes markup or a link."""
    marks = r"[\\`*\[\]<>|~#&!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(marks, r"\\\g<0>", " ".join(text.split()))


def rows(source: Values, targets: Mapping[str, Values], errors: bool) -> list[Sequence[str]]:
    """`errors` adds the standard errors."""
    found: list[Sequence[str]] = []
    if source["perplexity"]:
        found.append(("(source)", "float32", "", figure(source, "perplexity"), "", "", "", ""))
    for name, record in targets.items():
        size = f"{record['weight_bytes'] / 1e6:.1f}" if record["weight_bytes"] else "-"
        figures = (figure(record, key, errors) for key in FORMS)
        found.append((name, record["format"], size, *figures, verdict(record)))
    return found


def engine_ran(record: Values) -> bool:
    return bool(record.get("engine", {}).get("ran", True))


def verdict(record: Values) -> str:
    return VERDICTS[record["passed"]] + " (engine not run)" * (not engine_ran(record))


def figure(record: Values, key: str, error: bool = True) -> str:
    values = (record[key], stated_error(record, key) if error else None)
    shown = (format(v, ".3g" if v > 1e6 else FORMS[key]) for v in values if v is not None)
    return " ± ".join(shown) or "-"


def all_notes(targets: Mapping[str, Values]) -> list[str]:
    return [f"{name}: {note}" for name, record in targets.items() for note in _notes(record)]


def _notes(record: Values) -> Iterator[str]:
    if shares := record.get("shares"):
        every, defining = (
            f"{shares[of]['int4']:.0%} INT4, {shares[of]['int8']:.0%} INT8"
            for of in ("all", "ratio_defining")
        )
        yield f"{every} of all parameters; {defining} of the ratio-defining ones"
    if layers := record.get("sparsity"):
        firing, picked = (1 - fmean(layer[key] for layer in layers) for key in SPARSITIES)
        least = min(layer["recall"] for layer in layers)
        yield f"{firing:.1%} of neurons fire, {picked:.1%} are computed; least recall {least:.1%}"
    if note := record.get("engine", {}).get("note"):
        yield note
    if record.get("earlier_recipe"):
        yield "built or judged before the recipe changed"
    if record["passed"] is False and record.get("path", "") is None and record["weight_bytes"]:
        yield "these files were not kept, and its folder has the earlier ones"
    for check in record["checks"]:
        if not check["passed"]:
            yield f"failed the {check['name']} check: {check['detail']}"

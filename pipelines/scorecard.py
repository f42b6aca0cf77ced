"""The table that ends a build or a validation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipelines.progress import table

HEADINGS = ("target", "format", "MB", "perplexity", "KLD", "top-1", "tokens/s", "verdict")
VERDICTS = {True: "passed", False: "FAILED", None: "not validated"}


def scorecard(source: Mapping[str, Any], targets: Mapping[str, Mapping[str, Any]]) -> str:
    rows: list[Sequence[str]] = [HEADINGS]
    if source["perplexity"]:
        rows.append(("(source)", "float32", "", f"{source['perplexity']:.3f}", "", "", "", ""))
    rows += [_row(name, record) for name, record in targets.items()]
    notes = [f"{name}: {note}" for name, record in targets.items() for note in _notes(record)]
    return "\n".join([table(rows, "<<>>>>><"), *([""] if notes else []), *notes])


def _row(name: str, record: Mapping[str, Any]) -> list[str]:
    size = record["weight_bytes"]
    figures = (
        (size and size / 1e6, ".1f"),
        (record["perplexity"], ".3f"),
        (record["kld"], ".4f"),
        (record["top1"], ".1%"),
        (record["tokens_per_second"], ".1f"),
    )
    cells = [
        "-" if value is None else format(value, ".3g" if value > 1e6 else how)
        for value, how in figures
    ]
    return [name, record["format"], *cells, VERDICTS[record["passed"]]]


def _notes(record: Mapping[str, Any]) -> Iterator[str]:
    if shares := record.get("shares"):
        every, defining = (
            f"{shares[of]['int4']:.0%} INT4, {shares[of]['int8']:.0%} INT8"
            for of in ("all", "ratio_defining")
        )
        yield f"{every} of all parameters; {defining} of the ratio-defining ones"
    if note := record.get("engine", {}).get("note"):
        yield note
    for check in record["checks"]:
        if not check["passed"]:
            yield f"failed the {check['name']} check: {check['detail']}"

"""`--baseline`: failing a target that scores worse than in an earlier manifest."""

import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from converters.checkpoint.files import read_json
from converters.errors import InputError
from pipelines.hashes import digest
from pipelines.output import MANIFEST
from pipelines.validation.checks import check
from pipelines.validation.reference import ScoringText
from pipelines.validation.uncertainty import difference_error

# A float artifact's KLD has next to no error, yet moves by this much from one CPU to another.
LEAST_ERROR = 1e-4
KEYS = ("kld", "kld_stderr", "kld_by_window")

Bar = dict[str, Any]  # what a target is held to, under KEYS


class _Scores(BaseModel):
    kld: FiniteFloat | None = None
    kld_stderr: FiniteFloat | None = None
    kld_by_window: list[FiniteFloat] | None = None
    baseline_kld: FiniteFloat | None = None
    baseline_kld_stderr: FiniteFloat | None = None
    baseline_kld_by_window: list[FiniteFloat] | None = None
    passed: bool | None = None
    validation: dict[str, Any] = {}


class _Manifest(BaseModel):
    targets: dict[str, _Scores]


def read_baseline(
    given: str | PathLike[str], names: list[str], text: ScoringText, warnings: list[str]
) -> dict[str, Bar]:
    path = Path(os.path.expanduser(given))
    path = path / MANIFEST if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"--baseline: there is no {path}. Correct the path.")
    try:
        earlier = _Manifest.model_validate(read_json(path)).targets
    except ValidationError:
        raise InputError(f"--baseline: {path} is not a build's {MANIFEST}. Name one.") from None
    bars, scored = {}, digest(text.windows)
    for name in names:
        scores = earlier.get(name, _Scores())
        # A failed build must not lower the bar for the next one.
        inherited = scores.passed is False and scores.baseline_kld is not None
        bar = {key: getattr(scores, "baseline_" * inherited + key) for key in KEYS}
        if bar["kld"] is None:
            warnings.append(f"The baseline has no score for {name}, which is not compared.")
        elif scores.validation.get("ids_sha256", scored) != scored:
            raise InputError(
                f"--baseline: {name} was scored on other tokens in {path}. Use the same validation "
                "text, samples and context, or leave out --baseline."
            )
        else:
            bars[name] = bar
    return bars


def compared(record: Mapping[str, Any], before: Bar | None) -> dict[str, Any]:
    """The record, with the baseline's check."""
    if before is None:
        return dict(record)
    kept = {f"baseline_{key}": value for key, value in before.items()}
    if record["kld"] is None:
        return {**record, **kept}
    error = max(difference_error(record, before), LEAST_ERROR)
    held = record["kld"] - before["kld"] <= error
    detail = f"KLD {record['kld']:.4f}; it was {before['kld']:.4f}, and may rise by {error:.4f}"
    return {
        **record,
        "passed": record["passed"] and held,
        "checks": [*record["checks"], check("baseline", held, detail)],
        **kept,
    }

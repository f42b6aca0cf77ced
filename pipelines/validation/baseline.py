"""`--baseline`: failing a target that scores worse than in an earlier manifest."""

import os
from os import PathLike
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from converters.errors import InputError
from converters.files import read_json
from pipelines.store.hashes import digest
from pipelines.store.manifest import MANIFEST, Record, Scores
from pipelines.validation.checks import check
from pipelines.validation.reference import ScoringText
from pipelines.validation.uncertainty import difference_error

# A float artifact's KLD has next to no error, yet moves by this much from one CPU to another.
LEAST_ERROR = 1e-4
KEYS = ("kld", "kld_stderr", "kld_by_window")


def read_baseline(
    given: str | PathLike[str], names: list[str], text: ScoringText, warnings: list[str]
) -> dict[str, Scores]:
    """What each of the targets is held to."""
    path = Path(os.path.expanduser(given))
    path = path / MANIFEST if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"--baseline: there is no {path}. Correct the path.")
    try:
        earlier = TypeAdapter(dict[str, Scores]).validate_python(read_json(path).get("targets"))
    except ValidationError:
        raise InputError(f"--baseline: {path} has no scores. Name a build's {MANIFEST}.") from None
    bars = {}
    for name in names:
        scores = earlier.get(name, Scores())
        # A failed build must not lower the bar for the next one.
        inherited = scores.passed is False and scores.baseline_kld is not None
        bar = Scores(**{key: getattr(scores, "baseline_" * inherited + key) for key in KEYS})
        if bar.kld is None:
            warnings.append(f"The baseline has no score for {name}, which is not compared.")
        elif scores.validation and scores.validation.ids_sha256 != digest(text.windows):
            raise InputError(
                f"--baseline: {name} was scored on other tokens in {path}. Use the same validation "
                "text, samples and context, or leave out --baseline."
            )
        else:
            bars[name] = bar
    return bars


def compared(record: Record, before: Scores | None) -> Record:
    """The record, with the baseline's check."""
    if before is None or before.kld is None:
        return record
    record = record.changed(**{f"baseline_{key}": getattr(before, key) for key in KEYS})
    if record.kld is None:
        return record
    error = max(difference_error(record, before), LEAST_ERROR)
    held = record.kld - before.kld <= error
    detail = f"KLD {record.kld:.4f}; it was {before.kld:.4f}, and may rise by {error:.4f}"
    checks = [*record.checks, check("baseline", held, detail)]
    return record.changed(passed=record.passed and held, checks=checks)

"""`--baseline` fails a target that is clearly worse than in an earlier build."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from converters.errors import InputError
from converters.files import read_json
from converters.sizes import format_size
from converters.target import Target
from pipelines.recipe.sections import AnyTarget
from pipelines.store.hashes import digest
from pipelines.store.manifest import MANIFEST, Record, Scores
from pipelines.validation.checks import check
from pipelines.validation.reference import ScoringText
from pipelines.validation.uncertainty import difference_error

# By default the KLD may rise by this fraction, which covers what differs between two equally good
# builds on any text, plus three standard errors, which cover the sampling noise of this text.
KLD_TOLERANCE, STANDARD_ERRORS = 0.05, 3
# Damage to a few sequences inflates the standard error, so that is capped at this part of the KLD.
MAX_STDERR = 0.1
MIN_SEQUENCES = 4  # a standard error from fewer is not trusted
# A float artifact's KLD, and the logarithm of a perplexity, move this much between CPUs.
MIN_RISE = 1e-4
OTHER_TOLERANCE = 0.1  # for the size and the source's perplexity


class BaselineScores(Scores):
    """These are a target's scores, as any release or `validate --json` may have written them."""

    settings: AnyTarget | None = None
    weight_bytes: int | None = None
    source_perplexity: float | None = None


# A record keeps each of these figures of its baseline, as `baseline_<key>`.
BASELINE_KEYS = [k for k in BaselineScores.model_fields if f"baseline_{k}" in Scores.model_fields]


@dataclass(frozen=True)
class Baseline:
    """A baseline holds the earlier scores, matched with the targets of this build."""

    scores: dict[str, BaselineScores]  # what each target is compared with
    notes: dict[str, str]  # why a target is not compared, or is compared with another
    dropped: list[str]  # the baseline's targets that the recipe no longer has

    @property
    def warnings(self) -> list[str]:
        missing = [name for name in self.notes if name not in self.scores]
        return [f"The baseline has no score for {name}, which is not compared." for name in missing]


def read_baseline(
    location: str | os.PathLike[str],
    targets: Mapping[str, Target],
    names: Sequence[str],
    text: ScoringText,
) -> Baseline:
    """Match each name with the baseline's target of that name, or else of the same settings."""
    path = Path(os.path.expanduser(location))
    path = path / MANIFEST if path.is_dir() else path
    earlier = _read_targets(path)
    dropped = [name for name in earlier if name not in targets]
    scores, notes = {}, {}
    for name in names:
        settings = dict(targets[name])
        renamed = (old for old in dropped if dict(earlier[old].settings or {}) == settings)
        old = name if name in earlier else next(renamed, None)
        if old is None:
            notes[name] = "not compared: the baseline has no target of this name or these settings"
            continue
        if old != name:
            dropped.remove(old)
            notes[name] = f"compared with the baseline's {old}, which has the same settings"
        record = earlier[old]
        if (previous := _accepted_scores(record)).kld is None:
            why = "failed" if record.passed is False else "was not validated"
            notes[name] = f"not compared: it {why} in the baseline"
        elif record.validation and record.validation.ids_sha256 != digest(text.sequences):
            raise InputError(
                f"--baseline: {old} was scored on other tokens in {path}. Use the same validation "
                "text, samples and context, or leave out --baseline."
            )
        else:
            scores[name] = previous
    return Baseline(scores, notes, dropped)


def _read_targets(path: Path) -> dict[str, BaselineScores]:
    if not path.is_file():
        raise InputError(f"--baseline: there is no {path}. Correct the path.")
    try:
        targets = read_json(path).get("targets")
        return TypeAdapter(dict[str, BaselineScores]).validate_python(targets)
    except ValidationError:
        raise InputError(f"--baseline: {path} has no scores. Name a build's {MANIFEST}.") from None


def _accepted_scores(record: BaselineScores) -> BaselineScores:
    """Return the record's scores or, if it failed, those of its own baseline.

    Otherwise building a second time would accept a regression.
    """
    if record.passed is False:
        return BaselineScores(**{key: getattr(record, f"baseline_{key}") for key in BASELINE_KEYS})
    return record.changed(source_perplexity=_source_perplexity(record))


def _source_perplexity(record: Scores) -> float | None:
    return record.validation.source_perplexity if record.validation else None


def compared(name: str, record: Record, baseline: Baseline, tolerance: float | None) -> Record:
    """Return the record with the baseline's figures and check, or the reason that it has none."""
    record = record.changed(baseline_note=baseline.notes.get(name))
    if (before := baseline.scores.get(name)) is None:
        return record
    record = record.changed(**{f"baseline_{key}": getattr(before, key) for key in BASELINE_KEYS})
    if record.kld is None or before.kld is None:
        return record

    limit = before.kld + allowed_rise(record, before, tolerance, bool(record.settings.max_kld))
    change = f"KLD {record.kld:.4f}; it was {before.kld:.4f}"
    findings = {f"{change}, and may be {limit:.4f}": record.kld <= limit}
    rise = OTHER_TOLERANCE if tolerance is None else tolerance
    if (size := record.weight_bytes) and (old_size := before.weight_bytes):
        sizes = f"{format_size(size)}; it was {format_size(old_size)}"
        findings[f"Size {sizes}, and may rise by {rise:.0%}"] = size <= old_size * (1 + rise)
    # Each KLD is measured against its own source, and so cannot show that new weights are worse.
    now, then = _source_perplexity(record), before.source_perplexity
    if now and then and abs(now / then - 1) > MIN_RISE:
        change = f"The weights differ: the source's perplexity is {now:.2f}; it was {then:.2f}"
        findings[f"{change}, and may rise by {rise:.0%}"] = now <= then * (1 + rise)
    passed = all(findings.values())
    detail = ". ".join(finding for finding, ok in findings.items() if ok == passed)
    checks = [*record.checks, check("baseline", passed, detail)]
    return record.changed(passed=record.passed and passed, checks=checks)


def allowed_rise(now: Scores, before: Scores, tolerance: float | None, searched: bool) -> float:
    """Return how much higher than before the KLD may be.

    A file whose size was `searched` for `max_kld` lands anywhere a little under its limit, and so
    gets the widest default.
    """
    kld = before.kld or 0.0
    if tolerance is not None:
        return max(tolerance * kld, MIN_RISE)
    error = MAX_STDERR * kld
    if not searched and len(now.kld_by_window or ()) >= MIN_SEQUENCES:
        error = min(error, difference_error(now, before))
    return max(KLD_TOLERANCE * kld + STANDARD_ERRORS * error, MIN_RISE)

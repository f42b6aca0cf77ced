"""This module ranks targets by size and KLD, to tell the reader which file to use."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from converters.registry import FORMATS
from pipelines.store.manifest import Record
from pipelines.validation.uncertainty import difference_error

# Each label applies up to its KLD.
QUALITY_LABELS = {
    0.005: "near lossless",
    0.02: "excellent",
    0.06: "very good",
    0.15: "good",
    0.4: "fair",
}


@dataclass(frozen=True)
class Ranking:
    recommended: list[str]  # the Pareto front, from the largest and best to the smallest
    dominated: dict[str, str]  # each other target, with one that is no larger and no worse


def rank(targets: Mapping[str, Record]) -> Ranking:
    """Rank the targets that passed validation.

    A larger file is recommended only if its KLD is lower by more than the standard error.
    """
    passed = [name for name, record in targets.items() if record.passed]
    ranking = Ranking([], {})
    for name in sorted(passed, key=lambda n: (targets[n].weight_bytes, targets[n].kld)):
        best = targets[ranking.recommended[0]] if ranking.recommended else None
        record = targets[name]
        if best and (best.kld or 0) - (record.kld or 0) <= difference_error(best, record):
            ranking.dominated[name] = ranking.recommended[0]
        else:
            ranking.recommended.insert(0, name)
    return ranking


def quality_label(kld: float) -> str:
    return next((label for max_kld, label in QUALITY_LABELS.items() if kld <= max_kld), "poor")


def rank_by_engine(targets: Mapping[str, Record]) -> dict[str, Ranking]:
    """Rank only files that can replace each other: those for one engine on one device."""
    groups: dict[str, dict[str, Record]] = defaultdict(dict)
    for name, record in targets.items():
        if record.passed:
            groups[engine_label(record)][name] = record
    return {engine: rank(group) for engine, group in groups.items()}


def engine_label(record: Record) -> str:
    """Name the target's engine, and its device unless that is the CPU."""
    settings, engine = dict(record.settings), FORMATS[record.format].runs_on
    device = settings.get("provider") or settings.get("device") or "cpu"
    return engine if device == "cpu" else f"{engine} ({device.upper()})"

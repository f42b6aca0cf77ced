"""Which file to take."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipelines.store.manifest import Record
from pipelines.validation.uncertainty import difference_error

Targets = Mapping[str, Record]
# Each up to this KLD.
QUALITIES = {
    0.005: "near lossless",
    0.02: "excellent",
    0.06: "very good",
    0.15: "good",
    0.4: "fair",
}


@dataclass(frozen=True)
class Advice:
    worthwhile: list[str]  # the best first; each is smaller than the one before it
    outdone: dict[str, str]  # the others, each with a file that is no larger and no worse


def choice(targets: Targets) -> Advice:
    """Among those that passed. A larger file must gain more than the gain's standard error."""
    passed = [name for name, record in targets.items() if record.passed]
    worthwhile: list[str] = []
    outdone = {}
    for name in sorted(passed, key=lambda n: (targets[n].weight_bytes, targets[n].kld)):
        record, best = targets[name], targets[worthwhile[0]] if worthwhile else None
        if best and (best.kld or 0) - (record.kld or 0) <= difference_error(best, record):
            outdone[name] = worthwhile[0]
        else:
            worthwhile.insert(0, name)
    return Advice(worthwhile, outdone)


def quality(kld: float) -> str:
    return next((word for most, word in QUALITIES.items() if kld <= most), "poor")


def choices_by_format(targets: Targets) -> dict[str, Advice]:
    formats = dict.fromkeys(record.format for record in targets.values() if record.passed)
    return {
        kind: choice({name: record for name, record in targets.items() if record.format == kind})
        for kind in formats
    }

"""Which file to take."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from converters.registry import FORMATS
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


def choices_by_engine(targets: Targets) -> dict[str, Advice]:
    """Compare only files that can replace each other: those for one engine on one device."""
    groups: dict[str, dict[str, Record]] = defaultdict(dict)
    for name, record in targets.items():
        if record.passed:
            groups[runs_on(record)][name] = record
    return {engine: choice(group) for engine, group in groups.items()}


def runs_on(record: Record) -> str:
    """Name the engine, and the device if the file was built for another than the CPU."""
    keys, engine = dict(record.settings), FORMATS[record.format].runs_on
    device = keys.get("provider") or keys.get("device") or "cpu"
    return engine if device == "cpu" else f"{engine} ({device.upper()})"

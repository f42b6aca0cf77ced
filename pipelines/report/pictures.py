"""The geometry of the report's pictures. Places are in percent, so text keeps its size."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, floor, log10

from pipelines.store.manifest import Record
from pipelines.validation.uncertainty import stated_error

# A logarithmic axis has no zero.
LEAST_KLD = 1e-4
LINE_HEIGHT = 5.5


@dataclass(frozen=True)
class Point:
    name: str
    x: float
    y: float
    error: tuple[float, float]  # the ends of its bar
    label_y: float


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]


def kld_against_size(targets: Mapping[str, Record]) -> Plot | None:
    scored = {name: record for name, record in targets.items() if record.kld is not None}
    if not scored:
        return None
    sizes = [(record.weight_bytes or 0) / 1e6 for record in scored.values()]
    klds = [max(record.kld or 0, LEAST_KLD) for record in scored.values()]
    margin = max(0.15 * (max(sizes) - min(sizes)), 0.03 * max(sizes))
    left, right = max(0, min(sizes) - margin), max(sizes) + margin
    bottom, top = min(klds) / 1.7, max(klds) * 1.7

    def x(size: float) -> float:
        return round(100 * (size - left) / (right - left), 2)

    def y(kld: float) -> float:
        return round(100 * log10(top / min(top, max(bottom, kld))) / log10(top / bottom), 2)

    points: list[Point] = []
    for kld, size, name in sorted(zip(klds, sizes, scored, strict=True), reverse=True):
        error = stated_error(scored[name], "kld") or 0
        label_y = max([y(kld), *(point.label_y + LINE_HEIGHT for point in points)])
        points.append(Point(name, x(size), y(kld), (y(kld + error), y(kld - error)), label_y))

    stride = _round_numbers((right - left) / 6, right - left)[0]
    x_ticks = [stride * i for i in range(ceil(left / stride), floor(right / stride) + 1)]
    y_ticks = _round_numbers(bottom, top)
    y_ticks = y_ticks[:: 3 if len(y_ticks) > 8 else 1]
    return Plot(points, {f"{t:g}": x(t) for t in x_ticks}, {f"{t:g}": y(t) for t in y_ticks})


def _round_numbers(least: float, most: float) -> list[float]:
    powers = range(floor(log10(least)), ceil(log10(most)) + 1)
    return [n for power in powers for lead in (1, 2, 5) if least <= (n := lead * 10**power) <= most]


@dataclass(frozen=True)
class Layers:
    # A matrix's type in each block, or nothing where it has none. The embedding and head have one.
    rows: dict[str, list[str]]
    legend: dict[int, Counter[str]]  # how many matrices have each type, by its bits
    blocks: int


def layers(types: Mapping[str, str]) -> Layers:
    places = {name: name.rpartition(".")[::2] for name in types}
    blocks = list(dict.fromkeys(index for index, _ in places.values() if index))
    rows = {
        part: [types.get(f"{each}.{part}", "") for each in blocks] if index else [types[part]]
        for index, part in places.values()
    }
    legend: dict[int, Counter[str]] = defaultdict(Counter)
    for kind in types.values():
        legend[bits(kind)][kind] += 1
    return Layers(rows, dict(sorted(legend.items())), len(blocks))


def bits(kind: str) -> int:
    """For each weight, scales not counted. It is the first number in every type's name."""
    return int(re.findall(r"\d+", kind)[0])

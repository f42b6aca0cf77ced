"""This module lays out the report's charts. Coordinates are in percent, so text keeps its size."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, floor, log10

from pipelines.store.manifest import Record
from pipelines.validation.uncertainty import recorded_error

# A logarithmic axis has no zero.
MIN_KLD = 1e-4
# Labels are moved down until they are this far apart.
LINE_HEIGHT = 5.5


@dataclass(frozen=True)
class ScatterPoint:
    name: str
    x: float
    y: float
    error_bar: tuple[float, float]
    label_y: float


@dataclass(frozen=True)
class ScatterPlot:
    points: list[ScatterPoint]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]


def kld_against_size(targets: Mapping[str, Record]) -> ScatterPlot | None:
    scored = {name: record for name, record in targets.items() if record.kld is not None}
    if not scored:
        return None
    sizes = [(record.weight_bytes or 0) / 1e6 for record in scored.values()]
    klds = [max(record.kld or 0, MIN_KLD) for record in scored.values()]
    margin = max(0.15 * (max(sizes) - min(sizes)), 0.03 * max(sizes))
    left, right = max(0, min(sizes) - margin), max(sizes) + margin
    bottom, top = min(klds) / 1.7, max(klds) * 1.7

    def x(size: float) -> float:
        return round(100 * (size - left) / (right - left), 2)

    def y(kld: float) -> float:
        return round(100 * log10(top / min(top, max(bottom, kld))) / log10(top / bottom), 2)

    points: list[ScatterPoint] = []
    for kld, size, name in sorted(zip(klds, sizes, scored, strict=True), reverse=True):
        error = recorded_error(scored[name], "kld") or 0
        label_y = max([y(kld), *(point.label_y + LINE_HEIGHT for point in points)])
        error_bar = y(kld + error), y(kld - error)
        points.append(ScatterPoint(name, x(size), y(kld), error_bar, label_y))

    tick_step = _nice_numbers((right - left) / 6, right - left)[0]
    x_ticks = [tick_step * i for i in range(ceil(left / tick_step), floor(right / tick_step) + 1)]
    y_ticks = _nice_numbers(bottom, top)
    y_ticks = y_ticks[::3] if len(y_ticks) > 8 else y_ticks
    return ScatterPlot(points, {f"{t:g}": x(t) for t in x_ticks}, {f"{t:g}": y(t) for t in y_ticks})


def _nice_numbers(low: float, high: float) -> list[float]:
    """Return the numbers of the series 1, 2, 5, 10, 20, ... that lie in the range."""
    powers = range(floor(log10(low)), ceil(log10(high)) + 1)
    return [n for power in powers for digit in (1, 2, 5) if low <= (n := digit * 10**power) <= high]


def types_by_role(types: Mapping[str, str]) -> dict[str, list[str]]:
    """Arrange a record's `tensors` as a heat map: a row for each role, a cell for each block.

    A cell is empty where a block lacks the role. The embedding and the head have a single cell.
    """
    names = [name.rpartition(".") for name in types]
    blocks = dict.fromkeys(block for block, _, _ in names if block)
    return {
        role: [types.get(f"{index}.{role}", "") for index in blocks] if block else [types[role]]
        for block, _, role in names
    }


def types_by_bits(types: Mapping[str, str]) -> dict[int, Counter[str]]:
    """Count the matrices of each type for the heat map's legend, grouped by bit width."""
    widths = sorted(set(map(bit_width, types.values())))
    return {bits: Counter(t for t in types.values() if bit_width(t) == bits) for bits in widths}


def bit_width(type_name: str) -> int:
    """Return the bits per weight without the scales, which is the first number in a type's name."""
    return int(re.findall(r"\d+", type_name)[0])

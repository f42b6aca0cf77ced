"""The terminal. Progress goes to standard error: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 15
RESUME = "Finished work is kept, and the same command resumes."


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides, widths, strict=True) for row in rows)
    return "\n".join("  ".join(f"{c:{s}{w}}" for c, s, w in row).rstrip() for row in cells)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.1f} min"


@contextmanager
def step(title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each of `total` equal pieces of work."""
    started = time.monotonic()
    with (_bar if sys.stderr.isatty() else _lines)(title, total) as tick:
        yield tick
    say(f"{title}: done in {duration(time.monotonic() - started)}")


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    left = (TimeRemainingColumn(), TextColumn("left")) if total else ()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), *left)
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)


@contextmanager
def _lines(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    started = shown = time.monotonic()
    done = 0

    def tick() -> None:
        nonlocal done, shown
        done, now = done + 1, time.monotonic()
        if total and done < total and now - shown >= SECONDS_BETWEEN_LINES:
            shown = now
            left = duration((now - started) * (total - done) / done)
            say(f"{title}: {done / total:.0%}, {left} left")

    say(title)
    yield tick

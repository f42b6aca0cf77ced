"""Progress and messages go to standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 15
RESUME = "Finished work is kept. Run the same command to resume."


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """Format rows as aligned columns. `alignment` has a < (left) or a > (right) for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, alignment, widths, strict=True) for row in rows)
    return "\n".join("  ".join(f"{c:{s}{w}}" for c, s, w in row).rstrip() for row in cells)


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.1f} min"


@contextmanager
def step(title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a step's progress. Call what it yields after each of `total` equal units of work."""
    started = time.monotonic()
    with (_progress_bar if sys.stderr.isatty() else _progress_lines)(title, total) as tick:
        yield tick
    say(f"{title}: done in {_format_duration(time.monotonic() - started)}")


@contextmanager
def _progress_bar(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    remaining = (TimeRemainingColumn(), TextColumn("left")) if total else ()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), *remaining)
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)


@contextmanager
def _progress_lines(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    started = last_line = time.monotonic()
    done = 0

    def tick() -> None:
        nonlocal done, last_line
        done += 1
        now = time.monotonic()
        if total and done < total and now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            left = _format_duration((now - started) * (total - done) / done)
            say(f"{title}: {done / total:.0%}, {left} left")

    say(title)
    yield tick

"""Refusing input."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

# Goes around a check whose failure need not stop the others.
Noting = Callable[[], AbstractContextManager[None]]


class InputError(Exception):
    """The input was refused. The message names the cause and the cure."""


@contextmanager
def gathering() -> Iterator[Noting]:
    """Ends with one refusal that lists every problem noted inside, a line each."""
    problems: list[str] = []

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            problems.append(str(error))

    with noting():
        yield noting
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))

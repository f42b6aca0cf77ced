"""Define the error for bad input, and a way to report several such errors at once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

# This context manager wraps one check, so that its failure does not stop the later checks.
DeferError = Callable[[], AbstractContextManager[None]]


class InputError(Exception):
    """The input was rejected. The message names the cause and how to fix it."""


@contextmanager
def collect_errors() -> Iterator[DeferError]:
    """Yield a `DeferError`, and on exit raise one `InputError` that lists the deferred errors."""
    messages: list[str] = []

    @contextmanager
    def defer_error() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            messages.append(str(error))

    with defer_error():
        yield defer_error
    if messages:
        raise InputError("\n".join(dict.fromkeys(messages)))

"""The Hub's faults: which are tried again, and what the user is told of the others."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers

from converters.errors import InputError
from pipelines.inputs.hub_client import HTTPError, Response, TransportError
from pipelines.progress import say

WAITS = (1, 2, 4, 8, 8)
LONGEST_WAIT = 300
# 412: someone else has committed since the repository was read.
PASSING = (408, 412, 429)
# The library reads an answer as JSON before it looks at the status.
BROKEN = (TransportError, json.JSONDecodeError)

Result = TypeVar("Result")


def retried(call: Callable[[], Result]) -> Result:
    """For calls that the library does not retry itself."""
    for wait in WAITS:
        try:
            return call()
        except (HTTPError, *BROKEN) as error:
            answer = _answer(error)
            status = None if answer is None else answer.status_code
            if status and status < 500 and status not in PASSING:
                raise
            seconds = wait if answer is None else min(LONGEST_WAIT, max(wait, _asked_wait(answer)))
            say(f"The Hub {_what_happened(error)}. Trying again in {seconds} s.")
            time.sleep(seconds)
    return call()


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """The library's own messages may quote headers and signed addresses, so none is passed on."""
    try:
        yield
    except (HTTPError, OfflineModeIsEnabled, RuntimeError, ValueError) as error:
        answer = _answer(error)
        if answer is not None and answer.status_code in (401, 403):
            raise InputError(
                f"The Hub {_what_happened(error)} for {repo}: the token may not write there, or "
                "its storage is full. Check the owner, and set HF_TOKEN to a token that can write."
            ) from None
        if str(error).startswith("Invalid metadata"):
            raise InputError(
                f"The Hub does not take the card for {repo}. Check that the license in the "
                "source's README.md is one of the Hub's, and build again."
            ) from None
        raise OSError(
            f"The Hub {_what_happened(error)} for {repo}, which has all of this version or none "
            "of it. Run the command again; it sends only what is missing."
        ) from None


def _answer(error: BaseException) -> Response | None:
    """A failed upload arrives wrapped."""
    answers = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((answer for answer in answers if isinstance(answer, Response)), None)


def _what_happened(error: BaseException) -> str:
    if (answer := _answer(error)) is not None:
        return f"answered {answer.status_code}"
    return f"gave no usable answer ({type(error.__cause__ or error).__name__})"


def _asked_wait(answer: Response) -> int:
    limit, after = parse_ratelimit_headers(answer.headers), answer.headers.get("Retry-After", "")
    if limit and answer.status_code == 429:
        return limit.reset_in_seconds
    return int(after) if after.isdecimal() else 0

"""Provide what downloads and uploads share: retries, Retry-After waits and error messages."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from math import ceil
from typing import TypeVar

from huggingface_hub import get_session
from huggingface_hub.errors import HTTPError, Response
from huggingface_hub.utils import hf_raise_for_status, parse_ratelimit_headers

from converters.crash_log import redact_secrets
from pipelines.progress import say

BACKOFF_SECONDS = (1, 2, 4, 8, 8)
MAX_WAIT_SECONDS, MAX_REASON_LENGTH = 300, 600

Result = TypeVar("Result")


@contextmanager
def honouring_retry_after(waiting: bool = True) -> Iterator[None]:
    """Make every huggingface_hub request wait as long as the Hub asks before it is retried.

    Nested inside that, `waiting=False` turns the wait off for a request that will not be retried.
    """
    hooks = get_session().event_hooks["response"]
    original = list(hooks)
    hooks[:] = [hook for hook in original if hook is not _wait_if_requested]
    if waiting:
        hooks.append(_wait_if_requested)
    try:
        yield
    finally:
        hooks[:] = original


def _wait_if_requested(response: Response) -> None:
    seconds = _requested_wait(response)
    if seconds > MAX_WAIT_SECONDS:
        hf_raise_for_status(response)  # raising here also ends the library's own retries
    if seconds:
        say(f"The Hub answered {response.status_code}. Waiting {seconds} s, as it asks.")
        time.sleep(seconds)
        response.extensions["waited"] = True
        for header in ("Retry-After", "RateLimit"):  # or the library would wait a second time
            response.headers.pop(header, None)


def _requested_wait(response: Response) -> int:
    """Return the seconds in a Retry-After or RateLimit header, or 0."""
    if not is_temporary(response.status_code):
        return 0
    retry_after = response.headers.get("Retry-After", "")
    seconds = 0
    with suppress(ValueError):
        date = None if retry_after.isdecimal() else parsedate_to_datetime(retry_after)
        seconds = max(1, ceil(date.timestamp() - time.time()) if date else int(retry_after))
    limit = parse_ratelimit_headers(response.headers)
    return max(seconds, limit.reset_in_seconds) if limit and not limit.remaining else seconds


def is_temporary(status: int) -> bool:
    """Return whether a request that failed with this HTTP status may succeed later."""
    # 412 means that someone else has committed since the repository was read.
    return status >= 500 or status in (408, 412, 429)


def is_transient(error: Exception) -> bool:
    """Return whether a request that raised this error is worth retrying."""
    if (response := find_response(error)) is not None:
        return is_temporary(response.status_code) and _requested_wait(response) <= MAX_WAIT_SECONDS
    # The library reads some responses as JSON before it looks at their status.
    return isinstance(error, HTTPError | json.JSONDecodeError)


def asked_to_retry(error: Exception) -> bool:
    """Return whether the Hub gave a time to retry, which has now been waited for."""
    response = find_response(error)
    return response is not None and "waited" in response.extensions


def retry(call: Callable[[], Result], when: Callable[[Exception], bool] = is_transient) -> Result:
    """Retry, with backoff, a call that the library does not retry itself."""
    for seconds in BACKOFF_SECONDS:
        try:
            return call()
        except Exception as error:
            if not when(error):
                raise
            if not asked_to_retry(error):
                say(f"The Hub {describe_failure(error)}. Trying again in {seconds} s.")
                time.sleep(seconds)
    return call()


def find_response(error: BaseException) -> Response | None:
    """Find the Hub's response. The library wraps the error of a failed upload or download."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((response for response in responses if isinstance(response, Response)), None)


def describe_failure(error: BaseException) -> str:
    """Describe a failed request in words that follow "The Hub"."""
    if (response := find_response(error)) is not None:
        return f"answered {response.status_code}"
    return f"gave no usable answer ({type(error.__cause__ or error).__name__})"


def hub_reason(error: BaseException) -> str:
    """Return what the Hub said, as sentences that each start with a space, or nothing.

    The library's own messages quote headers and signed URLs, so only the server's is shown.
    """
    messages = (getattr(cause, "server_message", None) for cause in (error, error.__cause__))
    text = redact_secrets(next(filter(None, messages), ""), mask="")
    text = "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_REASON_LENGTH]
    is_html = text.startswith("<")  # an error page from a proxy, or from the Hub's storage
    reason = f" It says: {text.rstrip('.')}." if text and not is_html else ""
    response = find_response(error)
    if response is not None and (seconds := _requested_wait(response)):
        reason += f" It asks for a wait of {seconds} s."
    return reason

"""What downloads and uploads share: retries, the waits that the Hub asks for, and its reasons."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from importlib import import_module
from math import ceil
from typing import TypeVar

from huggingface_hub import get_session
from huggingface_hub.errors import HTTPError as HTTPError
from huggingface_hub.errors import Response
from huggingface_hub.utils import hf_raise_for_status, parse_ratelimit_headers

from pipelines.progress import say

# huggingface_hub raises httpx's errors and, from its version 2, httpx2's.
TransportError: type[Exception] = import_module(HTTPError.__module__).TransportError
BACKOFF = (1, 2, 4, 8, 8)
LONGEST_WAIT, LONGEST_REASON = 300, 600

Result = TypeVar("Result")


@contextmanager
def honouring_retry_after(waiting: bool = True) -> Iterator[None]:
    """Make every request of huggingface_hub wait as long as the Hub asks, before anyone retries.

    Within that, `waiting=False` is for a request that will not be tried again.
    """
    hooks = get_session().event_hooks["response"]
    before = list(hooks)
    hooks[:] = [hook for hook in before if hook is not _wait_as_asked]
    if waiting:
        hooks.append(_wait_as_asked)
    try:
        yield
    finally:
        hooks[:] = before


def _wait_as_asked(response: Response) -> None:
    seconds = _asked_wait(response)
    if seconds > LONGEST_WAIT:
        hf_raise_for_status(response)  # which ends the library's own retries too
    if seconds:
        say(f"The Hub answered {response.status_code}. Waiting {seconds} s, as it asks.")
        time.sleep(seconds)
        response.extensions["waited"] = True
        for header in ("Retry-After", "RateLimit"):  # or the library would wait a second time
            response.headers.pop(header, None)


def _asked_wait(response: Response) -> int:
    """Return the seconds in a Retry-After or RateLimit header, or 0."""
    if not is_temporary(response.status_code):
        return 0
    after, seconds = response.headers.get("Retry-After", ""), 0
    with suppress(ValueError):
        date = None if after.isdecimal() else parsedate_to_datetime(after)
        seconds = max(1, ceil(date.timestamp() - time.time()) if date else int(after))
    limit = parse_ratelimit_headers(response.headers)
    return max(seconds, limit.reset_in_seconds) if limit and not limit.remaining else seconds


def is_temporary(status: int) -> bool:
    # 412 means that someone else has committed since the repository was read.
    return status >= 500 or status in (408, 412, 429)


def is_transient(error: Exception) -> bool:
    if (response := response_of(error)) is not None:
        return is_temporary(response.status_code) and _asked_wait(response) <= LONGEST_WAIT
    # The library reads some responses as JSON before it looks at their status.
    return isinstance(error, HTTPError | json.JSONDecodeError)


def asked_to_retry(error: Exception) -> bool:
    """Tell whether the Hub named a time to try again, which has now passed."""
    response = response_of(error)
    return response is not None and "waited" in response.extensions


def retried(call: Callable[[], Result], when: Callable[[Exception], bool] = is_transient) -> Result:
    """Repeat a call that the library does not retry itself."""
    for seconds in BACKOFF:
        try:
            return call()
        except Exception as error:
            if not when(error):
                raise
            if not asked_to_retry(error):
                say(f"The Hub {what_happened(error)}. Trying again in {seconds} s.")
                time.sleep(seconds)
    return call()


def response_of(error: BaseException) -> Response | None:
    """Find the Hub's response. The library wraps the error of a failed upload or download."""
    found = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((response for response in found if isinstance(response, Response)), None)


def what_happened(error: BaseException) -> str:
    if (response := response_of(error)) is not None:
        return f"answered {response.status_code}"
    return f"gave no usable answer ({type(error.__cause__ or error).__name__})"


def hub_reason(error: BaseException) -> str:
    """Return what the Hub said, as sentences that each start with a space, or nothing.

    The library's own messages quote headers and signed addresses, so only the server's is shown.
    """
    said = (getattr(cause, "server_message", None) for cause in (error, error.__cause__))
    text = next(filter(None, said), "")
    text = re.sub(r"(?<=\S)\?[\w%.-]+=\S+|\bhf_\w{20,}|\bBearer \S+", "", text)
    text = "".join(filter(str.isprintable, " ".join(text.split())))[:LONGEST_REASON]
    is_page = text.startswith("<")  # of a proxy, or of the storage behind the Hub
    reason = f" It says: {text.rstrip('.')}." if text and not is_page else ""
    response = response_of(error)
    if response is not None and (seconds := _asked_wait(response)):
        reason += f" It asks for a wait of {seconds} s."
    return reason

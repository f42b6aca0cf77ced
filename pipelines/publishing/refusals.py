"""What the user is told when the Hub refuses a request, or fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import OfflineModeIsEnabled

from converters.errors import InputError
from pipelines.inputs.hub_client import (
    HTTPError,
    honouring_retry_after,
    hub_reason,
    is_temporary,
    response_of,
    what_happened,
)


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        with honouring_retry_after():
            yield
    except (HTTPError, OfflineModeIsEnabled, RuntimeError, ValueError) as error:
        response = response_of(error)
        status = None if response is None else response.status_code
        happened = f"The Hub {what_happened(error)} for {repo}.{hub_reason(error)}"
        if status in (401, 403):
            raise InputError(
                f"{happened} Check the owner, that its storage is not full, and that HF_TOKEN is a "
                "token that can write there."
            ) from None
        if response is not None and status == 400 and "validate-yaml" in response.url.path:
            raise InputError(
                f"The Hub does not take the card's metadata for {repo}.{hub_reason(error)} Correct "
                "that key in the source's README.md, and build again."
            ) from None
        if status and not is_temporary(status):
            raise OSError(f"{happened} Nothing was published there.") from None
        raise OSError(
            f"{happened} The repository has all of this version or none of it. Run the command "
            "again; it sends only what is missing."
        ) from None

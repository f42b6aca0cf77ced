"""This module turns the Hub's errors into messages that say what to do next."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HTTPError, OfflineModeIsEnabled

from converters.errors import InputError
from pipelines.inputs import hub_client


@contextmanager
def explain_hub_errors(repo_id: str) -> Iterator[None]:
    """Raise `InputError` for what the user must correct, and `OSError` for other failures."""
    try:
        with hub_client.honouring_retry_after():
            yield
    except (HTTPError, OfflineModeIsEnabled, RuntimeError, ValueError) as error:
        response = hub_client.find_response(error)
        status = None if response is None else response.status_code
        reason = hub_client.hub_reason(error)
        cause = f"The Hub {hub_client.describe_failure(error)} for {repo_id}.{reason}"
        if status in (401, 403):
            raise InputError(
                f"{cause} Check the owner, that its storage is not full, and that HF_TOKEN is a "
                "token that can write there."
            ) from None
        if response is not None and status == 400 and "validate-yaml" in response.url.path:
            raise InputError(
                f"The Hub rejects the model card's metadata for {repo_id}.{reason} "
                "Correct that key in the source's README.md, and build again."
            ) from None
        if status and not hub_client.is_temporary(status):
            raise OSError(f"{cause} Nothing was published there.") from None
        raise OSError(
            f"{cause} The repository has either all of this version or none of it. Run the "
            "command again; it sends only what is missing."
        ) from None

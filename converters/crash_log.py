"""Keeping the traceback of a crash in a file, since a message has room for one line."""

import os
import re
import tempfile
from contextlib import suppress

SECRET_VARIABLE = re.compile("TOKEN|SECRET|PASSWORD|API_?KEY", re.IGNORECASE)
SHORTEST_SECRET = 8
# These match a Hub token, and the password or the signed query of an address.
SECRETS = (r"\bhf_\w{20,}", r"(?<=://)[^/\s@]+(?=@)", r"(?<=\?)[\w-]+=[^\s'\"]+")


def with_log(message: str, details: str) -> str:
    """Write the details to a temporary file, and return the message with that file's name."""
    message = without_secrets(message)
    with suppress(OSError):  # a full disk must not hide the crash itself
        with tempfile.NamedTemporaryFile(prefix="quantkiln-", suffix=".log", delete=False) as log:
            log.write(without_secrets(details).encode(errors="backslashreplace"))
        return f"{message} (the traceback is in {log.name})"
    return message


def without_secrets(text: str) -> str:
    values = (value for name, value in os.environ.items() if SECRET_VARIABLE.search(name))
    known = [re.escape(value) for value in values if len(value) >= SHORTEST_SECRET]
    return re.sub("|".join([*known, *SECRETS]), "***", text)

"""Save a crash's traceback to a file, since an error message is one line, and redact secrets."""

import os
import re
import tempfile
from contextlib import suppress

SECRET_VARIABLE = re.compile("TOKEN|SECRET|PASSWORD|API_?KEY", re.IGNORECASE)
MIN_SECRET_LENGTH = 8
_QUERY = r"\?[\w%.-]+=\S+"
# These match a Hub token, an Authorization header, a URL's (perhaps signed) query, and a URL's user
# and password. The last includes a query that starts before the @.
SECRETS = (r"\bhf_\w{20,}", r"\bBearer \S+", _QUERY, rf"(?<=://)(?=[^/\s@]+@)({_QUERY}|[^/\s@])+")


def save_crash_log(message: str, details: str) -> str:
    """Write the details to a temporary file, and return the message with that file's name."""
    message = redact_secrets(message)
    with suppress(OSError):  # a full disk must not hide the crash itself
        with tempfile.NamedTemporaryFile(prefix="quantkiln-", suffix=".log", delete=False) as log:
            log.write(redact_secrets(details).encode(errors="backslashreplace"))
        return f"{message} (the traceback is in {log.name})"
    return message


def redact_secrets(text: str, mask: str = "***") -> str:
    """Replace tokens, passwords, signed queries and secret environment variables with `mask`."""
    values = (value for name, value in os.environ.items() if SECRET_VARIABLE.search(name))
    literals = [re.escape(value) for value in values if len(value) >= MIN_SECRET_LENGTH]
    return re.sub("|".join([*literals, *SECRETS]), mask, text)

"""The server checks each request's Host and Origin headers, to keep web pages out.

Any web page can make a browser send requests to loopback. Such a request carries the page's Origin.
After DNS rebinding, which points the page's own name at loopback, it carries that name as its Host.
"""

import re
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from converters.errors import InputError
from pipelines.serving.requests import ApiError

WILDCARD = "*"
_HOST = r"(?P<name>[\w.-]+|\[[\da-f:.]+\])(?::\d+)?"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class AccessPolicy:
    hosts: Collection[str]  # allowed besides localhost and the loopback addresses
    origins: Collection[str]  # allowed besides the server's own
    allow_any_ip: bool  # an IP address, unlike a name, cannot be rebound


def make_access_policy(
    host: str, address: str, has_key: bool, hosts: Sequence[str], origins: Sequence[str]
) -> AccessPolicy:
    """Return the policy for a server whose `--host` is `host`, which resolved to `address`."""
    public = not ip_address(address).is_loopback
    names = {host.lower().rstrip("."), *map(_parse_allowed_host, hosts)}
    if public:
        # With an API key any name is safe, since a foreign page does not know the key.
        names.add(WILDCARD if has_key else socket.gethostname().lower().rstrip("."))
    return AccessPolicy(names, set(map(_parse_allowed_origin, origins)), public)


def access_error(policy: AccessPolicy, host: str, origin: str | None) -> ApiError | None:
    """Return the error for a request with these headers, or None if it is allowed."""
    if WILDCARD not in policy.hosts and not _is_allowed_host(policy, _hostname(host)):
        message = f"The Host {host!r:.80} is not this server's. Start it with --allow-host NAME."
        return ApiError(403, message, code="host_not_allowed")
    allowed = {None, *policy.origins, *(f"{scheme}://{host}" for scheme in _DEFAULT_PORTS)}
    if WILDCARD not in allowed and origin not in allowed:
        message = f"The Origin {origin!r:.80} is foreign. Start the server with --allow-origin URL."
        return ApiError(403, message, code="origin_not_allowed")
    return None


def _is_allowed_host(policy: AccessPolicy, name: str | None) -> bool:
    if name in ("localhost", *policy.hosts):
        return True
    address = _parse_ip(name or "")
    return address is not None and (policy.allow_any_ip or address.is_loopback)


def _parse_ip(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _hostname(host: str) -> str | None:
    """Return a Host header without its port, which tunnels and containers change."""
    match = re.fullmatch(_HOST, host.lower(), re.ASCII)
    return match["name"].strip("[]").rstrip(".") if match else None


def _parse_allowed_host(host: str) -> str:
    name = host.lower() if host == WILDCARD or _parse_ip(host) else _hostname(host)
    if not name:
        raise InputError(
            f"--allow-host: {host!r:.80} is not a host name. Use one like a.example.com, or '*'."
        )
    return name


def _parse_allowed_origin(origin: str) -> str:
    """Return the origin as a browser would send it.

    `null` is refused, because any page can send it from a sandboxed frame.
    """
    if origin == WILDCARD:
        return origin
    url = origin.lower().removesuffix("/")
    if not (match := re.fullmatch(rf"(?P<scheme>[a-z][a-z\d+.-]*)://{_HOST}", url, re.ASCII)):
        raise InputError(
            f"--allow-origin: {origin!r:.80} is not an origin. Use one like "
            "http://localhost:3000, or '*' for every page, local files included."
        )
    return url.removesuffix(_DEFAULT_PORTS.get(match["scheme"], ""))

"""Who may call the server.

Any web page can make a browser send requests to loopback. They bear the page's Origin, or, once
the page's own name is pointed at loopback, that name as their Host.
"""

import re
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from converters.errors import InputError
from pipelines.serving.requests import ApiError

ANY = "*"
_HOST = r"(?P<name>[\w.-]+|\[[\da-f:.]+\])(?::\d+)?"
_USUAL_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class Callers:
    hosts: Collection[str] = ()  # besides localhost and loopback's addresses
    origins: Collection[str] = ()  # besides the server's own
    any_address: bool = False  # an address, unlike a name, cannot be pointed elsewhere


def allowed_callers(
    host: str, address: str, has_key: bool, hosts: Sequence[str], origins: Sequence[str]
) -> Callers:
    """For a server that was told to listen on `host`, and so does on `address`."""
    public = not ip_address(address).is_loopback
    # A page under a foreign name does not know the key.
    own = [host, *[ANY if has_key else socket.gethostname()] * public]
    names = {*(name.lower().rstrip(".") for name in own), *map(_given_host, hosts)}
    return Callers(names, set(map(_given_origin, origins)), public)


def refusal(callers: Callers, host: str, origin: str | None) -> ApiError | None:
    """From a request's two headers."""
    if ANY not in callers.hosts and not _is_ours(callers, _name(host)):
        message = f"The Host {host!r:.80} is not this server's. Start it with --allow-host NAME."
        return ApiError(403, message, code="host_not_allowed")
    allowed = {None, *callers.origins, *(f"{scheme}://{host}" for scheme in _USUAL_PORTS)}
    if ANY not in allowed and origin not in allowed:
        message = f"The Origin {origin!r:.80} is foreign. Start the server with --allow-origin URL."
        return ApiError(403, message, code="origin_not_allowed")
    return None


def _is_ours(callers: Callers, name: str | None) -> bool:
    if name in ("localhost", *callers.hosts):
        return True
    address = _address(name or "")
    return address is not None and (callers.any_address or address.is_loopback)


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _name(host: str) -> str | None:
    """Without the port, which tunnels and containers change."""
    found = re.fullmatch(_HOST, host.lower(), re.ASCII)
    return found["name"].strip("[]").rstrip(".") if found else None


def _given_host(host: str) -> str:
    name = host.lower() if host == ANY or _address(host) else _name(host)
    if not name:
        raise InputError(
            f"--allow-host: {host!r:.80} is no host name. Give one like models.example.com, or '*'."
        )
    return name


def _given_origin(origin: str) -> str:
    """As a browser spells it. Not `null`, which any page can send from a sandboxed frame."""
    if origin == ANY:
        return origin
    spelled = origin.lower().removesuffix("/")
    if not (found := re.fullmatch(rf"(?P<scheme>[a-z][a-z\d+.-]*)://{_HOST}", spelled, re.ASCII)):
        raise InputError(
            f"--allow-origin: {origin!r:.80} is no site's origin. Give one like "
            "http://localhost:3000, or '*' for every page, local files included."
        )
    return spelled.removesuffix(_USUAL_PORTS.get(found["scheme"], ""))

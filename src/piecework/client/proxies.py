"""Which proxy, if any, the environment names for a URL. Every HTTP client of ours asks here.

The HTTP libraries can read the environment too, but they would send loopback through the proxy. aiohttp would also
start a thread for each request, and add a password from ~/.netrc.
"""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Final
from urllib.request import getproxies_environment

import aiohttp
from yarl import URL

from piecework.protocol.errors import PieceworkError

_THIS_MACHINE: Final = "localhost, 127.0.0.0/8, 0.0.0.0, ::1, ::"


class Route:
    """How a URL is reached. `via` follows the URL in a message: it names the proxy, without its password."""

    def __init__(self, proxy: URL | None = None, variable: str = "") -> None:
        self.proxy = self.for_aiohttp = proxy
        self.via = f" through the proxy {proxy.origin()} (from {variable})" if proxy else ""
        if proxy and proxy.user:
            # aiohttp encodes credentials as Latin-1. Recoded like this, they go as UTF-8, as other clients send them.
            user, password = (text.encode().decode("latin-1") for text in (proxy.user, proxy.password or ""))
            self.for_aiohttp = proxy.with_user(user).with_password(password)


def route_to(url: str) -> Route:
    """This reads the whole environment, so keep the answer rather than ask for each request."""
    settings = getproxies_environment()
    try:
        target = URL(url)
    except ValueError:
        # The request itself reports it.
        return Route()
    scheme = target.scheme if target.scheme in settings else "all"
    if scheme not in settings or _is_listed(target, f"{_THIS_MACHINE},{settings.get('no', '')}"):
        return Route()
    setting = settings[scheme].strip()
    with suppress(ValueError):
        proxy = URL(setting if "://" in setting else f"http://{setting}")
        # An unescaped / ? or # ends the host early, so that a part of the password would be shown as the host.
        if proxy.scheme in ("http", "https") and proxy.host and str(proxy.relative()) in ("", "/"):
            return Route(proxy, f"{scheme}_proxy")
    raise PieceworkError(
        f"{scheme}_proxy is not the URL of an HTTP proxy. Write it like http://user:password@proxy.example.com:3128, "
        f"with any / ? or # in the password percent-encoded, or add {target.host} to no_proxy."
    )


def _is_listed(target: URL, no_proxy: str) -> bool:
    """Whether an entry is `*`, the host or a domain above it (with or without the port), or a network that has it."""
    host = (target.raw_host or "").rstrip(".")
    names = (f".{host}", f".{host}:{target.port}", f".[{host}]:{target.port}")
    for entry in no_proxy.lower().replace(",", " ").split():
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip("[]"), strict=False):
                return True
        if entry == "*" or any(name.endswith(f".{entry.strip('*.')}") for name in names):
            return True
    return False


def cause_of(error: Exception) -> str:
    """Why a request failed. aiohttp's own text for a bad answer has the proxy's URL in it, password and all."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status} {error.message}"
    if isinstance(error, aiohttp.ClientResponseError):
        return "the answer is not HTTP"
    if isinstance(error, aiohttp.ClientConnectorError) and error.strerror:
        return error.strerror
    return str(error) or "timed out"

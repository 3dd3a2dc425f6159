"""One-time links, and the sessions that they open. Both live in memory, so a restart ends them."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Generic, Protocol, TypeVar

from msgspec import Struct

from piecework.protocol.limits import HOUR, MINUTE

# Logging in takes a token of its own. Otherwise a stolen 5-minute token for reading would buy a 12-hour session.
LOGIN_PURPOSE: Final = "dashboard"
LINK_MS: Final = 5 * MINUTE
SESSION_MS: Final = 12 * HOUR
MOST_PER_ACCOUNT: Final = 8
MOST_IN_ALL: Final = 4096


class LinkRequest(Struct, forbid_unknown_fields=True):
    """With `signs`, the browser has to offer a key. Only the client knows whether a proxy has added `https`."""

    token: str
    https: bool
    signs: bool = False


class Link(Struct):
    code: str


class OfferRequest(Struct, forbid_unknown_fields=True):
    """The maker of a link asks which key a browser has offered. With `withdraw`, the link stops working."""

    token: str
    code: str
    withdraw: bool = False


class Offer(Struct):
    """The key of the first browser to open a link. `proof` is whatever followed the code in the link that it had."""

    key: str | None = None
    proof: str = ""


@dataclass(frozen=True)
class Login:
    """A session reads as `key`, so it ends with that key's grant. `signs` says that the browser holds the key."""

    key: str
    account: str
    https: bool
    signs: bool


@dataclass
class OpenLink:
    maker: Login
    offer: Offer

    @property
    def account(self) -> str:
        return self.maker.account


class _OfAccount(Protocol):
    @property
    def account(self) -> str: ...


T = TypeVar("T", bound=_OfAccount)


class Secrets(Generic[T]):
    """Links or sessions by their secrets, each good for a limited time. An account with too many loses its oldest."""

    def __init__(self, lifetime_ms: int, now_ms: Callable[[], int]) -> None:
        self._lifetime_ms = lifetime_ms
        self._now_ms = now_ms
        self._held: dict[str, tuple[T, int]] = {}

    def issue(self, value: T) -> str:
        own = [secret for secret, (held, _) in self._held.items() if held.account == value.account]
        if len(own) >= MOST_PER_ACCOUNT:
            del self._held[own[0]]
        elif len(self._held) >= MOST_IN_ALL:
            del self._held[next(iter(self._held))]
        secret = secrets.token_urlsafe(32)
        self._held[secret] = (value, self._now_ms() + self._lifetime_ms)
        return secret

    def find(self, secret: str) -> T | None:
        value, until_ms = self._held.get(secret, (None, 0))
        return value if self._now_ms() <= until_ms else None

    def drop(self, secret: str) -> None:
        self._held.pop(secret, None)

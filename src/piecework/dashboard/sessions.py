"""One-time links, and the sessions that they open. Both live in memory, so a restart logs everyone out."""

import secrets
from collections.abc import Callable
from typing import Annotated, Final

from msgspec import Meta, Struct

from piecework.protocol.limits import HOUR, MINUTE

# Logging in takes a token of its own. Otherwise a stolen 5-minute token for reading would buy a 12-hour session.
LOGIN_PURPOSE: Final = "dashboard"
LINK_MS: Final = 5 * MINUTE
SESSION_MS: Final = 12 * HOUR
MOST_PER_KEY: Final = 8
MOST_IN_ALL: Final = 4096


class LinkRequest(Struct, forbid_unknown_fields=True):
    """`signer_port` is on the user's own machine. Only the client knows whether a proxy has added `https`."""

    token: str
    https: bool
    signer_port: Annotated[int, Meta(ge=1, le=65_535)] | None = None


class Link(Struct):
    code: str


class Login(Struct, frozen=True):
    address: str
    https: bool
    signer_port: int | None

    @property
    def signer(self) -> str | None:
        return None if self.signer_port is None else f"http://127.0.0.1:{self.signer_port}"


class LoginSecrets:
    """The secrets of links or of sessions, each good for a limited time. A key with too many loses its own oldest."""

    def __init__(self, lifetime_ms: int, now_ms: Callable[[], int]) -> None:
        self._lifetime_ms = lifetime_ms
        self._now_ms = now_ms
        self._held: dict[str, tuple[Login, int]] = {}

    def issue(self, login: Login) -> str:
        own = [secret for secret, (held, _) in self._held.items() if held.address == login.address]
        if len(own) >= MOST_PER_KEY:
            del self._held[own[0]]
        elif len(self._held) >= MOST_IN_ALL:
            del self._held[next(iter(self._held))]
        secret = secrets.token_urlsafe(32)
        self._held[secret] = (login, self._now_ms() + self._lifetime_ms)
        return secret

    def find(self, secret: str) -> Login | None:
        login, until_ms = self._held.get(secret, (None, 0))
        return login if self._now_ms() <= until_ms else None

    def take(self, secret: str) -> Login | None:
        login = self.find(secret)
        self._held.pop(secret, None)
        return login

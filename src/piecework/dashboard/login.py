"""The server's side of logging in and out.

A link that only reads opens a session at once. One that signs passes the browser's new key to the command that made
the link, and the session opens when that command has granted the key. From then on the key alone opens a session.
"""

import logging
from typing import Annotated, Final, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from piecework.dashboard.page_request import ROOT, read_form
from piecework.dashboard.rendering import redirect, security_headers
from piecework.dashboard.sessions import (
    LINK_MS,
    LOGIN_PURPOSE,
    SESSION_MS,
    Link,
    LinkRequest,
    Login,
    Offer,
    OfferRequest,
    OpenLink,
    Secrets,
)
from piecework.engine.access import member_of
from piecework.engine.node import Node
from piecework.protocol.credentials import token_holder
from piecework.protocol.errors import Refused
from piecework.protocol.limits import SECOND
from piecework.server.bodies import read_body
from piecework.server.wire import json_response

log = logging.getLogger("piecework.dashboard")

T = TypeVar("T")

_MOST_BODY_BYTES: Final = 4096
_LINK_ENDED: Final = "this link has been used or withdrawn, or is more than 5 minutes old."


class _LoginForm(Struct, forbid_unknown_fields=True):
    """A link's `code`, a `token` that the browser's key has signed, or both."""

    code: str = ""
    token: str = ""
    proof: Annotated[str, Meta(max_length=64)] = ""
    https: bool = False


async def _read_json(request: web.Request, declared: type[T]) -> T:
    try:
        return msgspec.json.decode(await read_body(request, _MOST_BODY_BYTES), type=declared)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refused("invalid", f"the request's body is malformed: {error}") from None


class Logins:
    """The links and sessions of one node, and the requests that make and end them."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._links = Secrets[OpenLink](LINK_MS, node.clock.now_ms)
        self._sessions = Secrets[Login](SESSION_MS, node.clock.now_ms)

    def of(self, request: web.Request) -> Login | None:
        """The request's session, unless its key has been revoked or replaced, or has expired."""
        login = self._sessions.find(request.cookies.get(self._cookie_name(), ""))
        return login if login and self._acts_for(login.key, login.account) else None

    async def make_link(self, request: web.Request) -> web.Response:
        asked = await _read_json(request, LinkRequest)
        maker = self._member(self._holder(asked.token), https=asked.https, signs=asked.signs)
        return json_response(Link(self._links.issue(OpenLink(maker, Offer()))))

    async def tell_offer(self, request: web.Request) -> web.Response:
        asked = await _read_json(request, OfferRequest)
        link = self._links.find(asked.code)
        if link is None or link.maker.key != self._holder(asked.token):
            raise Refused("not_found", "the link has ended: it lasts 5 minutes, and not past a restart of the server.")
        if asked.withdraw:
            self._links.drop(asked.code)
        return json_response(link.offer)

    async def log_in(self, request: web.Request) -> web.Response:
        """Answers 202 while the browser's key has yet to be granted."""
        form = await read_form(request, _LoginForm, _MOST_BODY_BYTES)
        if form.code or not form.token:
            login = self._follow_link(form)
        else:
            login = self._member(self._holder(form.token), https=form.https, signs=True)
        if login is None:
            return web.Response(status=202, headers=security_headers())
        log.info("%s opened the dashboard", login.account, extra={"event": "login", "address": login.account})
        name, response = self._cookie_name(), redirect(ROOT)
        self._sessions.drop(request.cookies.get(name, ""))
        secret, max_age = self._sessions.issue(login), SESSION_MS // SECOND
        # Lax and not Strict, so that a link in a chat opens its page. That is safe, as no GET changes anything.
        response.set_cookie(name, secret, max_age=max_age, path=ROOT, secure=login.https, httponly=True, samesite="lax")
        return response

    async def log_out(self, request: web.Request) -> web.Response:
        await read_form(request, Struct, _MOST_BODY_BYTES)
        name, response = self._cookie_name(), redirect(ROOT)
        self._sessions.drop(request.cookies.get(name, ""))
        response.del_cookie(name, path=ROOT)
        return response

    def _follow_link(self, form: _LoginForm) -> Login | None:
        if (link := self._links.find(form.code)) is None:
            raise Refused("unauthenticated", _LINK_ENDED)
        if not link.maker.signs:
            self._links.drop(form.code)
            return link.maker
        if not form.token:
            raise Refused("invalid", "this link is for a browser that can make a key.")
        key = self._holder(form.token)
        if link.offer.key is None:
            link.offer = Offer(key, form.proof)
        # A used link is kept until it expires, so that its owner can be told who came first.
        if key != link.offer.key:
            raise Refused(
                "unauthenticated",
                f"this link has been used. If that was not you, refuse it in the terminal, or if it is too late for "
                f"that, run: piecework revoke {link.offer.key}",
            )
        return Login(key, link.account, link.maker.https, signs=True) if self._acts_for(key, link.account) else None

    def _holder(self, token: str) -> str:
        market_id = self._node.service().engine.market.genesis.id
        return token_holder(token, market_id, self._node.clock.now_ms(), LOGIN_PURPOSE)

    def _member(self, key: str, *, https: bool, signs: bool) -> Login:
        market = self._node.service().engine.market
        account = market.account_of(key, self._node.clock.now_ms())
        # Anyone can make keys, so if strangers could log in they could push out every member's session.
        if not market.is_member(account):
            raise Refused("not_allowed", f"this key is not a member. Ask the operator to run: piecework invite {key}")
        return Login(key, account, https, signs)

    def _acts_for(self, key: str, account: str) -> bool:
        return member_of(self._node.service().engine.market, key, self._node.clock.now_ms()) == account

    def _cookie_name(self) -> str:
        """Cookies ignore ports, so each market on a host needs a name of its own."""
        return f"piecework-{self._node.service().engine.market.genesis.id[:12]}"

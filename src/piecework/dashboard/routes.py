"""The dashboard's URLs, and logging in and out."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final
from urllib.parse import parse_qs

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from piecework.dashboard import members, overview, review, search, work
from piecework.dashboard.page_request import ROOT, Context, PageRequest
from piecework.dashboard.rendering import assets_route, html, security_headers
from piecework.dashboard.sessions import LINK_MS, LOGIN_PURPOSE, SESSION_MS, Link, LinkRequest, Login, LoginSecrets
from piecework.engine.node import Node
from piecework.engine.service import Service
from piecework.protocol.credentials import token_holder
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.queries import GetMarket
from piecework.protocol.replies import Problem
from piecework.server.wire import STATUS, json_response, read_body

log = logging.getLogger("piecework.dashboard")

View = Callable[[PageRequest], Awaitable[Context | web.Response]]

# A page's template has its view's name.
_PAGES: Final[dict[str, View]] = {
    "": overview.overview,
    "/jobs": work.jobs,
    "/jobs/{id}": work.job,
    "/tasks": work.tasks,
    "/tasks/{id}": work.task,
    "/files/{noun}/{id}/{role}": work.download,
    "/workers": members.workers,
    "/creators": members.creators,
    "/keys/{address}": members.key,
    "/review": review.review,
    "/search": search.search,
}
# A live page sends the log position that it shows. If the log still ends there, the page has not changed.
_SHOWN_HEADER: Final = "piecework-shown"
_MOST_BODY_BYTES: Final = 4096


def _redirect(path: str) -> web.Response:
    return web.Response(status=303, headers={**security_headers(), "location": path})


def _showing_refusals(handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except (Refused, Unavailable) as error:
            refusal = error if isinstance(error, Refused) else Refused("unavailable", str(error))
            context = {"code": refusal.code, "message": refusal.message, "writer": getattr(error, "writer", None)}
            return html("problem", context, STATUS.get(refusal.code, 400))

    return handle


async def _home(_: web.Request) -> web.Response:
    return _redirect(ROOT)


async def _login_form(_: web.Request) -> web.Response:
    # The code is in the URL's fragment, so that no proxy logs it and no chat's link preview uses it up.
    return html("login", {})


def _cookie_name(service: Service) -> str:
    """Cookies ignore ports, so each market on a host needs a name of its own."""
    return f"piecework-{service.engine.market.genesis.id[:12]}"


def _require_own_form(request: web.Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise Refused("not_allowed", "another site sent this form.")


class Dashboard:
    """The pages that a node serves, and the sessions of those who read them."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._links = LoginSecrets(LINK_MS, node.clock.now_ms)
        self._sessions = LoginSecrets(SESSION_MS, node.clock.now_ms)

    def routes(self) -> list[web.RouteDef]:
        handlers: list[tuple[str, str, Handler]] = [
            ("GET", "/", _home),
            ("POST", f"{ROOT}/links", self._link),
            ("GET", f"{ROOT}/login", _login_form),
            ("POST", f"{ROOT}/login", self._log_in),
            ("POST", f"{ROOT}/logout", self._log_out),
            *(("GET", ROOT + path, partial(self._show, view)) for path, view in _PAGES.items()),
        ]
        return [assets_route(), *(web.route(method, path, _showing_refusals(each)) for method, path, each in handlers)]

    async def _link(self, request: web.Request) -> web.Response:
        try:
            return json_response(Link(self._make_link(await read_body(request, _MOST_BODY_BYTES))))
        except Refused as refusal:
            return json_response(Problem(refusal.code, refusal.message), STATUS.get(refusal.code, 400))

    def _make_link(self, body: bytes) -> str:
        try:
            asked = msgspec.json.decode(body, type=LinkRequest)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Refused("invalid", f"the request's body is malformed: {error}") from None
        service = self._node.service()
        market = service.engine.market
        address = token_holder(asked.token, market.genesis.id, self._node.clock.now_ms(), LOGIN_PURPOSE)
        # Anyone can make keys, so if strangers could log in they could push out every member's session.
        if not market.is_member(address):
            raise Refused(
                "not_allowed", f"this key is not a member. Ask the operator to run: piecework invite {address}"
            )
        return self._links.issue(Login(address, asked.https, asked.signer_port))

    async def _log_in(self, request: web.Request) -> web.Response:
        _require_own_form(request)
        code = parse_qs((await read_body(request, _MOST_BODY_BYTES)).decode("latin-1")).get("code", [""])[0]
        name = _cookie_name(self._node.service())
        if (login := self._links.take(code)) is None:
            raise Refused("unauthenticated", "this link has been used, or is more than 5 minutes old.")
        log.info("%s opened the dashboard", login.address, extra={"event": "login", "address": login.address})
        response = _redirect(ROOT)
        secret, max_age = self._sessions.issue(login), SESSION_MS // 1000
        # Lax and not Strict, since the signer links back from another site. That is safe, as no GET changes anything.
        response.set_cookie(name, secret, max_age=max_age, path=ROOT, secure=login.https, httponly=True, samesite="lax")
        return response

    async def _log_out(self, request: web.Request) -> web.Response:
        _require_own_form(request)
        name, response = _cookie_name(self._node.service()), _redirect(ROOT)
        self._sessions.take(request.cookies.get(name, ""))
        response.del_cookie(name, path=ROOT)
        return response

    async def _show(self, view: View, request: web.Request) -> web.Response:
        service = self._node.service()
        login = self._sessions.find(request.cookies.get(_cookie_name(service), ""))
        params = {name: value.strip() for name, value in request.query.items() if value.strip()}
        page_request = PageRequest(self._node, service, login.address if login else None, params | request.match_info)
        if login is None and not service.engine.settings.public:
            raise Refused("unauthenticated", "this market is for its members.")
        market = await page_request.read(GetMarket())
        if request.headers.get(_SHOWN_HEADER) == str(market.position):
            return web.Response(status=204, headers=security_headers())
        page = await view(page_request)
        if isinstance(page, web.Response):
            return page
        common = {
            "view": view.__name__,
            "genesis": market.genesis,
            "position": market.position,
            "now_ms": self._node.clock.now_ms(),
            "outage_ms": market.outage_ms,
            "me": page_request.me,
            "waiting": await review.waiting_for(page_request, page_request.me) if page_request.me else None,
            "most_counted": review.MOST_COUNTED,
            "signer": login.signer if login else None,
            "params": params,
        }
        return html(view.__name__, common | page)

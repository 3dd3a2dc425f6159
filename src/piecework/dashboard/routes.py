"""The dashboard's URLs, and logging in and out."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final
from urllib.parse import parse_qs

import msgspec
from litestar import Request, Response, Router, get, post
from litestar.handlers import HTTPRouteHandler

from piecework.dashboard import overview, people, review, search, work
from piecework.dashboard.page_request import ROOT, Context, PageRequest
from piecework.dashboard.rendering import assets, guard_headers, html
from piecework.dashboard.sessions import LINK_MS, LOGIN_PURPOSE, SESSION_MS, Link, LinkRequest, Login, Passes
from piecework.engine.node import Node
from piecework.engine.service import Service
from piecework.protocol.credentials import token_holder
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.queries import GetMarket
from piecework.protocol.replies import Problem
from piecework.server.wire import STATUS

log = logging.getLogger("piecework.dashboard")

AnyRequest = Request[Any, Any, Any]
View = Callable[[PageRequest], Awaitable[Context | Response[Any]]]

# A page's template has its view's name.
_PAGES: Final[dict[str, View]] = {
    "": overview.overview,
    "/jobs": work.jobs,
    "/jobs/{id:str}": work.job,
    "/tasks": work.tasks,
    "/tasks/{id:str}": work.task,
    "/files/{noun:str}/{id:str}/{role:str}": work.download,
    "/workers": people.workers,
    "/creators": people.creators,
    "/keys/{address:str}": people.key,
    "/review": review.review,
    "/search": search.search,
}
# The position that a live page shows. If the log still ends there, there is nothing to send.
_SHOWN_HEADER: Final = "piecework-shown"
_MOST_BODY_BYTES: Final = 4096


def _redirect(path: str) -> Response[Any]:
    return Response(b"", status_code=303, headers={**guard_headers(), "location": path})


def _problem(error: Refused | Unavailable) -> Response[Any]:
    refusal = error if isinstance(error, Refused) else Refused("unavailable", str(error))
    context = {"code": refusal.code, "message": refusal.message, "writer": getattr(error, "writer", None)}
    return html("problem", context, STATUS.get(refusal.code, 400))


def _cookie_name(service: Service) -> str:
    """Cookies ignore ports, so each market on a host needs a name of its own."""
    return f"piecework-{service.engine.market.genesis.id[:12]}"


def _require_own_form(request: AnyRequest) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise Refused("not_allowed", "another site sent this form.")


class Dashboard:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._links = Passes(LINK_MS, node.clock.now_ms)
        self._sessions = Passes(SESSION_MS, node.clock.now_ms)

    def router(self) -> Router:
        @get("/")
        async def home() -> Response[Any]:
            return _redirect(ROOT)

        @post(f"{ROOT}/links")
        async def links(request: AnyRequest) -> Response[Any]:
            try:
                return Response(Link(self._make_link(await request.body())), status_code=200)
            except Refused as refusal:
                return Response(Problem(refusal.code, refusal.message), status_code=STATUS.get(refusal.code, 400))

        @get(f"{ROOT}/login")
        async def login_form() -> Response[Any]:
            # The code is in the fragment, where no proxy logs it and no chat's preview spends it.
            return html("login", {})

        @post(f"{ROOT}/login")
        async def login(request: AnyRequest) -> Response[Any]:
            _require_own_form(request)
            return self._log_in(parse_qs((await request.body()).decode("latin-1")).get("code", [""])[0])

        @post(f"{ROOT}/logout")
        async def logout(request: AnyRequest) -> Response[Any]:
            _require_own_form(request)
            name, response = _cookie_name(self._node.service()), _redirect(ROOT)
            self._sessions.take(request.cookies.get(name, ""))
            response.delete_cookie(name, path=ROOT)
            return response

        return Router(
            "/",
            route_handlers=[home, links, login_form, login, logout, assets(), *map(self._route, _PAGES.items())],
            exception_handlers=dict.fromkeys((Refused, Unavailable), lambda _, error: _problem(error)),
            request_max_body_size=_MOST_BODY_BYTES,
        )

    def _make_link(self, body: bytes) -> str:
        try:
            asked = msgspec.json.decode(body, type=LinkRequest)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Refused("invalid", f"the request's body is malformed: {error}") from None
        service = self._node.service()
        market = service.engine.market
        address = token_holder(asked.token, market.genesis.id, self._node.clock.now_ms(), LOGIN_PURPOSE)
        # Keys cost nothing, so strangers to a public market could crowd out every session. They read it as guests.
        if not market.is_member(address):
            raise Refused(
                "not_allowed", f"this key is not a member. Ask the operator to run: piecework invite {address}"
            )
        return self._links.issue(Login(address, asked.https, asked.signer_port))

    def _log_in(self, code: str) -> Response[Any]:
        name = _cookie_name(self._node.service())
        if (login := self._links.take(code)) is None:
            raise Refused("unauthenticated", "this link has been used, or is more than 5 minutes old.")
        log.info("%s opened the dashboard", login.address, extra={"event": "login", "address": login.address})
        response = _redirect(ROOT)
        # Lax, since the way back from the signer is from another site. No GET changes anything.
        secret, max_age = self._sessions.issue(login), SESSION_MS // 1000
        response.set_cookie(name, secret, max_age, path=ROOT, secure=login.https, httponly=True, samesite="lax")
        return response

    def _route(self, page: tuple[str, View]) -> HTTPRouteHandler:
        path, view = page

        @get(ROOT + path)
        async def show(request: AnyRequest) -> Response[Any]:
            return await self._show(request, view)

        return show

    async def _show(self, request: AnyRequest, view: View) -> Response[Any]:
        service = self._node.service()
        login = self._sessions.find(request.cookies.get(_cookie_name(service), ""))
        params = {name: value.strip() for name, value in request.query_params.items() if value.strip()}
        page_request = PageRequest(self._node, service, login.address if login else None, params | request.path_params)
        if login is None and not service.engine.settings.public:
            raise Refused("unauthenticated", "this market is for its members.")
        market = await page_request.read(GetMarket())
        if request.headers.get(_SHOWN_HEADER) == str(market.position):
            return Response(b"", status_code=204, headers=guard_headers())
        page = await view(page_request)
        if isinstance(page, Response):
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

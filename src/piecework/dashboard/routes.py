"""The dashboard's URLs, and what each request for a page goes through."""

from collections.abc import Callable
from functools import partial
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler

from piecework.dashboard import confirm
from piecework.dashboard.login import Logins
from piecework.dashboard.page_request import ROOT, PageRequest
from piecework.dashboard.rendering import assets_route, html, redirect, security_headers
from piecework.dashboard.views import PAGES, View, common_context
from piecework.engine.node import Node
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.queries import GetMarket
from piecework.protocol.replies import Problem
from piecework.server.wire import STATUS, json_response

# A live page sends the log position that it shows. If the log still ends there, the page has not changed.
_SHOWN_HEADER: Final = "piecework-shown"
# Which key a reply is for, so that a page notices when another tab has logged in or out.
_KEY_HEADER: Final = "piecework-key"


def _as_page(problem: Problem, status: int) -> web.Response:
    if problem.code == "unauthenticated":
        return html("login", {"message": problem.message}, status)
    return html("problem", {"code": problem.code, "message": problem.message, "writer": problem.writer}, status)


def _as_json(problem: Problem, status: int) -> web.Response:
    return json_response(problem, status, security_headers())


def _refusing(show: Callable[[Problem, int], web.Response], handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Refused as refusal:
            problem = Problem(refusal.code, refusal.message)
        except Unavailable as error:
            problem = Problem("unavailable", str(error), error.writer)
        return show(problem, STATUS.get(problem.code, 400))

    return handle


async def _home(_: web.Request) -> web.Response:
    return redirect(ROOT)


async def _login_page(_: web.Request) -> web.Response:
    # The code is in the URL's fragment, so that no proxy logs it and no chat's link preview uses it up.
    return html("login", {"message": ""})


class Dashboard:
    """The pages that a node serves."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._logins = Logins(node)

    def routes(self) -> list[web.RouteDef]:
        for_scripts: list[tuple[str, str, Handler]] = [
            ("POST", "/links", self._logins.make_link),
            ("POST", "/links/offer", self._logins.tell_offer),
            ("POST", "/login", self._logins.log_in),
            ("POST", "/logout", self._logins.log_out),
            ("GET", "/session", self._session),
            ("POST", "/confirm", partial(self._show, confirm.confirm)),
        ]
        return [
            assets_route(),
            web.get("/", _home),
            web.get(f"{ROOT}/login", _login_page),
            *(web.route(method, ROOT + path, _refusing(_as_json, each)) for method, path, each in for_scripts),
            *(web.get(ROOT + path, _refusing(_as_page, partial(self._show, view))) for path, view in PAGES.items()),
        ]

    async def _session(self, request: web.Request) -> web.Response:
        login = self._logins.of(request)
        return web.Response(status=204, headers={**security_headers(), _KEY_HEADER: login.key if login else ""})

    async def _show(self, view: View, request: web.Request) -> web.StreamResponse:
        service, login = self._node.service(), self._logins.of(request)
        if login is None and not service.engine.settings.public:
            raise Refused("unauthenticated", "this market is for its members.")
        params = {name: value.strip() for name, value in request.query.items() if value.strip()}
        page_request = PageRequest(self._node, service, request, login, params | request.match_info)
        market = await page_request.read(GetMarket())
        if request.headers.get(_SHOWN_HEADER) == str(market.position):
            return await self._session(request)
        page = await view(page_request)
        if isinstance(page, web.StreamResponse):
            return page
        response = html(view.__name__, {"view": view.__name__} | await common_context(page_request, market) | page)
        response.headers[_KEY_HEADER] = page_request.key or ""
        return response

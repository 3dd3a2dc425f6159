"""The signer: a small site on the user's own loopback, and the only part of the dashboard that holds their key.

The market's server writes the dashboard's pages, so those can only link here. What is signed is listed on a page of
this site, and confirmed with a secret that only that page's origin has. The server never learns it, even when it runs
on the same machine.
"""

import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final
from urllib.parse import parse_qs

from aiohttp import web
from aiohttp.typedefs import Handler

from piecework.client.market import AsyncMarket
from piecework.dashboard.links import market_link
from piecework.dashboard.page_request import checked
from piecework.dashboard.proposals import Proposal, SignRequest, carry_out, propose
from piecework.dashboard.rendering import assets_route, html, security_headers
from piecework.dashboard.sessions import LINK_MS
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import SECOND
from piecework.protocol.queries import ListQueues
from piecework.server.serving import Listener, application, serve
from piecework.server.wire import bearer_token, is_secret, json_response, read_body

_MOST_BODY_BYTES: Final = 64 * 1024
_MOST_PROPOSALS: Final = 32


async def _form(request: web.Request) -> dict[str, Any]:
    fields = parse_qs((await read_body(request, _MOST_BODY_BYTES)).decode("latin-1"))
    return {name: values if name == "job" else values[0] for name, values in fields.items()}


async def _empty_page(_: web.Request) -> web.Response:
    # Any user of this machine can fetch it, so it holds nothing. Its script asks for the content, with the secret.
    return html("signer", {})


class Signer:
    """Shows what a key is asked to sign, and signs it when the one browser that opened its link confirms."""

    def __init__(
        self,
        market: AsyncMarket,
        market_url: str,
        port: int,
        log_in: Callable[[], Awaitable[str]],
        report: Callable[[str], None],
    ) -> None:
        """`log_in` gets a one-time link from the market, and `report` is told of each login and signature."""
        self._report = report
        self._market = market
        self._market_url = market_url
        self._host = f"127.0.0.1:{port}"
        self._log_in = log_in
        self._secret = secrets.token_urlsafe(32)
        self._code, self._code_until = "", 0.0
        self._proposals: dict[str, Proposal] = {}

    def new_link(self) -> str:
        """A link that works once. The browser that opens it gets the signer's secret and a dashboard session."""
        self._code, self._code_until = secrets.token_urlsafe(32), time.monotonic() + LINK_MS / SECOND
        return f"http://{self._host}/open#{self._code}"

    def app(self) -> web.Application:
        pages = [web.get("/open", _empty_page), web.get("/confirm", _empty_page), assets_route()]
        actions = [web.post("/open", self._open), web.post("/propose", self._propose), web.post("/sign", self._sign)]
        app = application([*pages, *actions])
        app.middlewares.append(self._guard)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        headers, is_read = request.headers, request.method in ("GET", "HEAD")
        try:
            # The host is checked because another site can point its own name at the loopback (DNS rebinding).
            if headers.get("host") != self._host or not (is_read or headers.get("origin") == f"http://{self._host}"):
                raise Refused("not_allowed", "the signer answers only its own pages.")
            if not (is_read or request.path == "/open" or is_secret(bearer_token(request), self._secret)):
                raise Refused("not_allowed", "this browser has not opened the signer's link. Run: piecework dashboard")
            return await handler(request)
        except PieceworkError as error:
            forbidden = isinstance(error, Refused) and error.code == "not_allowed"
            return html("signer_problem", {"message": str(error)}, 403 if forbidden else 400)

    async def _open(self, request: web.Request) -> web.Response:
        code = (await _form(request)).get("code")
        if time.monotonic() > self._code_until or not is_secret(code, self._code):
            raise Refused(
                "not_allowed",
                "this link has been used, or is more than 5 minutes old. For a new one, restart: piecework dashboard",
            )
        self._code_until = 0.0
        self._report("A browser has logged in.")
        return json_response({"secret": self._secret, "link": await self._log_in()}, headers=security_headers())

    async def _propose(self, request: web.Request) -> web.Response:
        proposal, shown = await propose(self._market, checked(SignRequest, await _form(request)))
        proposal_id = secrets.token_urlsafe(16)
        if proposal.jobs:
            self._proposals[proposal_id] = proposal
        if len(self._proposals) > _MOST_PROPOSALS:
            del self._proposals[next(iter(self._proposals))]
        return self._page("signer_proposal", proposal, {"proposal": proposal_id, **shown})

    async def _sign(self, request: web.Request) -> web.Response:
        form = await _form(request)
        if (proposal := self._proposals.pop(form.get("proposal", ""), None)) is None:
            raise Refused("not_found", "this was signed already, or is too old. Reload the page.")
        refused = await carry_out(self._market, proposal, form.get("reason", "").strip().replace("\r\n", "\n"))
        done = len(proposal.jobs) - len(refused)
        self._report(f"Signed {proposal.instructions()[0].op()}: {done:,} done, {len(refused):,} refused.")
        return self._page("signer_outcome", proposal, {"done": done, "refused": refused})

    def _page(self, template: str, proposal: Proposal, context: dict[str, Any]) -> web.Response:
        common = {
            "genesis": self._market.genesis,
            "me": self._market.address,
            "market_url": self._market_url,
            "action": proposal.action,
            "back": self._market_url + proposal.back,
        }
        return html(template, common | context)


async def run_signer(
    market: AsyncMarket, port: int, on_ready: Callable[[str], None], report: Callable[[str], None]
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` is given the link for the browser."""
    connection = market.session.connection
    # If the key is not a member, this says so in the terminal, and not later in the browser.
    await connection.read(ListQueues())
    try:
        bound = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise PieceworkError(
            f"the signer cannot listen on port {port}: {error}. Choose another --signer-port."
        ) from None
    with bound:
        port = bound.getsockname()[1]
        signer = Signer(market, str(connection.url), port, partial(market_link, connection, port), report)
        await serve(signer.app(), Listener(bound, f"http://127.0.0.1:{port}"), lambda: on_ready(signer.new_link()))

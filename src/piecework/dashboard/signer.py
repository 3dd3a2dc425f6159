"""The signer: a small site on the user's own loopback, and the only part of the dashboard that holds their key.

The market's server writes the dashboard's pages, so those can only link here. What is signed is listed on a page of
this site, and confirmed with a secret that only that page's origin has. The server never learns it, even when it runs
on the same machine.
"""

import hmac
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Final
from urllib.parse import parse_qs

from litestar import Litestar, Request, Response, get, post
from litestar.connection import ASGIConnection

from piecework.client.market import AsyncMarket
from piecework.dashboard.page_request import checked
from piecework.dashboard.proposals import Proposal, SignRequest, carry_out, propose
from piecework.dashboard.rendering import assets, guard_headers, html
from piecework.dashboard.sessions import LINK_MS
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import SECOND

AnyRequest = Request[Any, Any, Any]

_MOST_BODY_BYTES: Final = 64 * 1024
_MOST_PROPOSALS: Final = 32


async def _form(request: AnyRequest) -> dict[str, Any]:
    fields = parse_qs((await request.body()).decode("latin-1"))
    return {name: values if name == "job" else values[0] for name, values in fields.items()}


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _problem(_: AnyRequest, error: Exception) -> Response[Any]:
    forbidden = isinstance(error, Refused) and error.code == "not_allowed"
    return html("signer_problem", {"message": str(error)}, 403 if forbidden else 400)


class Signer:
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
        """The browser that opens it gets the secret and a session, once."""
        self._code, self._code_until = secrets.token_urlsafe(32), time.monotonic() + LINK_MS / SECOND
        return f"http://{self._host}/open#{self._code}"

    def app(self) -> Litestar:
        @get(["/open", "/confirm"])
        async def shell() -> Response[Any]:
            # Any user of this machine can fetch it, so it holds nothing.
            return html("signer", {})

        @post("/open")
        async def open(request: AnyRequest) -> Response[Any]:
            return await self._open((await _form(request)).get("code", ""))

        @post("/propose", guards=[self._require_secret])
        async def show(request: AnyRequest) -> Response[Any]:
            return await self._propose(checked(SignRequest, await _form(request)))

        @post("/sign", guards=[self._require_secret])
        async def sign(request: AnyRequest) -> Response[Any]:
            form = await _form(request)
            return await self._sign(form.get("proposal", ""), form.get("reason", ""))

        return Litestar(
            [shell, open, show, sign, assets()],
            guards=[self._require_own_site],
            exception_handlers={PieceworkError: _problem},
            request_max_body_size=_MOST_BODY_BYTES,
            openapi_config=None,
            logging_config=None,
        )

    async def _require_own_site(self, connection: ASGIConnection[Any, Any, Any, Any], _: object) -> None:
        # Any name can be made to resolve to the loopback, and would then be its own origin.
        headers, is_read = connection.headers, connection.scope.get("method") in ("GET", "HEAD")
        if headers.get("host") != self._host or not (is_read or headers.get("origin") == f"http://{self._host}"):
            raise Refused("not_allowed", "the signer answers only its own pages.")

    async def _require_secret(self, connection: ASGIConnection[Any, Any, Any, Any], _: object) -> None:
        if not _same(connection.headers.get("authorization", ""), f"Bearer {self._secret}"):
            raise Refused("not_allowed", "this browser has not opened the signer's link. Run: piecework dashboard")

    async def _open(self, code: str) -> Response[Any]:
        if time.monotonic() > self._code_until or not _same(code, self._code):
            raise Refused(
                "not_allowed",
                "this link has been used, or is more than 5 minutes old. For a new one, restart: piecework dashboard",
            )
        self._code_until = 0.0
        self._report("A browser has logged in.")
        return Response(
            {"secret": self._secret, "link": await self._log_in()}, status_code=200, headers=guard_headers()
        )

    async def _propose(self, asked: SignRequest) -> Response[Any]:
        proposal, shown = await propose(self._market, asked)
        ticket = secrets.token_urlsafe(16)
        if proposal.jobs:
            self._proposals[ticket] = proposal
        if len(self._proposals) > _MOST_PROPOSALS:
            del self._proposals[next(iter(self._proposals))]
        return self._page("signer_proposal", proposal, {"proposal": ticket, **shown})

    async def _sign(self, ticket: str, reason: str) -> Response[Any]:
        if (proposal := self._proposals.pop(ticket, None)) is None:
            raise Refused("not_found", "this was signed already, or is too old. Reload the page.")
        refused = await carry_out(self._market, proposal, reason.strip().replace("\r\n", "\n"))
        done = len(proposal.jobs) - len(refused)
        self._report(f"Signed {proposal.instructions()[0].op()}: {done:,} done, {len(refused):,} refused.")
        return self._page("signer_outcome", proposal, {"done": done, "refused": refused})

    def _page(self, template: str, proposal: Proposal, context: dict[str, Any]) -> Response[Any]:
        common = {
            "genesis": self._market.genesis,
            "me": self._market.address,
            "market_url": self._market_url,
            "action": proposal.action,
            "back": self._market_url + proposal.back,
        }
        return html(template, common | context)

"""The command's side of logging in: getting a one-time link, opening it, and granting the key that a browser offers."""

import asyncio
import hmac
import html
import secrets
import threading
import webbrowser
from contextlib import suppress
from ipaddress import ip_address
from typing import Final, Self, TypeVar

import aiohttp
import msgspec
from yarl import URL

from piecework.client.connection import Connection
from piecework.client.proxies import cause_of, route_to
from piecework.dashboard.page_request import ROOT
from piecework.dashboard.sessions import LOGIN_PURPOSE, Link, LinkRequest, Offer, OfferRequest
from piecework.local.home import private_folder
from piecework.protocol.credentials import issue_token
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.fields import Right
from piecework.protocol.limits import MINUTE
from piecework.protocol.queries import GetMarket, ListQueues
from piecework.protocol.replies import Identity, Problem

T = TypeVar("T")

_ASK_EVERY_S: Final = 0.25
_PATIENCE: Final = aiohttp.ClientTimeout(total=30)


def is_on_this_machine(url: str) -> bool:
    host = URL(url).host or ""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return f".{host}".endswith(".localhost")


def why_no_signing(url: str, identity: Identity) -> str | None:
    """Why a browser could get no key of its own."""
    if identity.grant is not None:
        return "this is a granted key, which cannot grant another. To sign in the browser, use the account's own key."
    if identity.removed:
        return "this account was removed from the market, so it cannot grant a key."
    if url.startswith("http://") and not is_on_this_machine(url):
        return "a browser cannot make a key on a plain http:// page. To sign there, give the market's https:// URL."
    return None


async def browser_rights(connection: Connection, account: str) -> list[Right]:
    """No cap holds a vote, and on a chain a false ruling takes real tokens, so there a browser may not rule."""
    queues = (await connection.read(ListQueues())).queues
    may_rule = connection.genesis.vault is None and any(account in queue.terms.arbiters for queue in queues)
    return ["read", "review", "rule"] if may_rule else ["read", "review"]


class LoginLink:
    """A link that logs one browser in to the account of the connection's key."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._base = str(connection.url)
        self._code = ""
        self._proof = secrets.token_urlsafe(16)

    @classmethod
    async def make(cls, connection: Connection, *, signs: bool) -> Self:
        # Besides giving the time, this read moves the connection to the writer, which is the node that has the links.
        await connection.read(GetMarket())
        link = cls(connection)
        asked = LinkRequest(link._token(), link._base.startswith("https://"), signs)
        link._code = (await link._post("/links", asked, Link)).code
        return link

    @property
    def url(self) -> str:
        return f"{self._base}{ROOT}/login#{self._code}"

    def open_browser(self) -> None:
        """Through a private file, because every user of the machine can read a browser's command line."""
        page, url = private_folder("dashboard") / "open.html", f"{self.url}.{self._proof}"
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(url)}">')
        # Some browsers keep this call waiting until they are closed.
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()

    async def offered_key(self) -> tuple[str, bool]:
        """Wait for the first browser's key. The flag says that it is the browser that `open_browser` started."""
        while (offer := await self._post("/links/offer", OfferRequest(self._token(), self._code), Offer)).key is None:
            await asyncio.sleep(_ASK_EVERY_S)
        return offer.key, hmac.compare_digest(offer.proof.encode(), self._proof.encode())

    async def withdraw(self) -> None:
        """So that a browser is not left waiting. The link opens nothing without a grant, so this may fail."""
        with suppress(PieceworkError):
            await self._post("/links/offer", OfferRequest(self._token(), self._code, withdraw=True), Offer)

    def _token(self) -> str:
        connection = self._connection
        return issue_token(connection.key, connection.genesis.id, connection.now_ms() + MINUTE, LOGIN_PURPOSE)

    async def _post(self, path: str, asked: object, reply_type: type[T]) -> T:
        url, body, route = self._base + ROOT + path, msgspec.json.encode(asked), route_to(self._base)
        try:
            async with aiohttp.request(
                "POST", url, data=body, allow_redirects=False, proxy=route.for_aiohttp, timeout=_PATIENCE
            ) as response:
                if response.status == 200:
                    return msgspec.json.decode(await response.read(), type=reply_type)
                problem = msgspec.json.decode(await response.read(), type=Problem)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise PieceworkError(
                f"{self._base} did not answer about the link{route.via} ({cause_of(error)}). "
                f"A proxy in front has to pass {ROOT} on."
            ) from None
        raise Refused(problem.code, problem.message)

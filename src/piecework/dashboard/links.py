"""Getting a one-time link from the market, and opening a link in the user's browser."""

import html
import threading
import webbrowser
from urllib.parse import quote

import aiohttp
import msgspec

from piecework.client.connection import Connection
from piecework.client.proxies import cause_of, route_to
from piecework.dashboard.page_request import ROOT
from piecework.dashboard.sessions import LOGIN_PURPOSE, Link, LinkRequest
from piecework.local.home import private_folder
from piecework.protocol.credentials import issue_token
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MINUTE
from piecework.protocol.queries import GetMarket
from piecework.protocol.replies import Problem


async def market_link(connection: Connection, signer_port: int | None) -> str:
    """A link that logs one browser in as the connection's key. Without a `signer_port`, that session cannot sign."""
    # Besides giving the time, this read moves the connection to the writer, which is the node that has the sessions.
    now_ms = (await connection.read(GetMarket())).now_ms
    base = str(connection.url)
    token = issue_token(connection.key, connection.genesis.id, now_ms + MINUTE, LOGIN_PURPOSE)
    asked = msgspec.json.encode(LinkRequest(token, base.startswith("https://"), signer_port))
    route = route_to(base)
    request = aiohttp.request("POST", f"{base}{ROOT}/links", data=asked, allow_redirects=False, proxy=route.for_aiohttp)
    try:
        async with request as response:
            reply = msgspec.json.decode(await response.read(), type=Link if response.status == 200 else Problem)
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        raise PieceworkError(
            f"{base} gave no link{route.via} ({cause_of(error)}). A proxy in front has to pass {ROOT} on."
        ) from None
    if isinstance(reply, Problem):
        raise Refused(reply.code, reply.message)
    return f"{base}{ROOT}/login#{quote(reply.code, safe='')}"


def open_browser(link: str) -> None:
    """Through a private file, because every user of the machine can read a browser's command line."""
    page = private_folder("dashboard") / "open.html"
    page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">')
    # Some browsers keep this call waiting until they are closed.
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()

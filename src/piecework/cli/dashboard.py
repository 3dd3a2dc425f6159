"""`piecework dashboard` and `piecework metrics-token`."""

import html
import socket
import threading
import webbrowser
from contextlib import suppress
from functools import partial
from typing import Annotated
from urllib.parse import quote

import aiohttp
import msgspec
import uvicorn
from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client
from piecework.cli.output import UsageError, say
from piecework.client.connection import Connection
from piecework.client.proxies import cause_of, route_to
from piecework.dashboard.page_request import ROOT
from piecework.dashboard.sessions import LOGIN_PURPOSE, Link, LinkRequest
from piecework.dashboard.signer import Signer
from piecework.local.home import load_key, private_folder
from piecework.protocol.credentials import issue_token
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MINUTE
from piecework.protocol.queries import GetMarket, ListQueues
from piecework.protocol.replies import Problem
from piecework.server.metrics import TOKEN_PURPOSE


async def dashboard(
    *, no_open: bool = False, read_only: bool = False, signer_port: int = 0, client: Client = DEFAULT_CLIENT
) -> None:
    """Open the dashboard, logged in as your key.

    It prints a link that works once, within 5 minutes, and keeps running to sign what you confirm in the browser.
    Your key stays in this process.

    Parameters
    ----------
    no_open
        Only print the link.
    read_only
        Print a link for any device, such as a phone, and exit. That session cannot sign.
    signer_port
        The loopback port of the signer, for forwarding it over SSH. 0 takes a free one.
    """
    async with client.connect_async() as market:
        connection = market.session.connection
        if connection.url is None:
            raise UsageError("the dashboard needs a server. Run `piecework serve`, and give its http:// URL.")
        if read_only:
            print(await _market_link(connection, None))
            return
        # A stranger hears so now, and not in the browser.
        await connection.read(ListQueues())
        with _listen(signer_port) as listener:
            port = listener.getsockname()[1]
            signer = Signer(market, connection.url, port, partial(_market_link, connection, port), say)
            config = uvicorn.Config(signer.app(), ws="none", lifespan="off", log_config=None, access_log=False)
            link = signer.new_link()
            print(link, flush=True)
            say(f"This link logs a browser in as {market.address}, once. Open it if it does not open by itself.")
            say("Leave this running to sign what you confirm there. Ctrl-C stops it.")
            if not no_open:
                _open_browser(link)
            with suppress(KeyboardInterrupt):
                await uvicorn.Server(config).serve([listener])


def metrics_token(*, node_key: Annotated[str, Parameter(metavar="KEY")] = "node") -> None:
    """Print the bearer token that Prometheus needs for /metrics. It is the same on every node of a market.

    Parameters
    ----------
    node_key
        The name or file of the market's node key, from which the token is derived.
    """
    print(load_key(node_key).derive(TOKEN_PURPOSE).hex())


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise PieceworkError(
            f"the signer cannot listen on port {port}: {error}. Choose another --signer-port."
        ) from None


async def _market_link(connection: Connection, signer_port: int | None) -> str:
    # This also finds the writer, if it has moved.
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


def _open_browser(link: str) -> None:
    """Through a private file, because every user of the machine can read a browser's command line."""
    page = private_folder("dashboard") / "open.html"
    page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">')
    # Some browsers keep this call waiting until they are closed.
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()

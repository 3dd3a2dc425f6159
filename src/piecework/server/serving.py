"""Serving routes over HTTP: the market's and a witness's alike."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from piecework.protocol.errors import PieceworkError
from piecework.protocol.http import DEFAULT_HOST, DEFAULT_PORT
from piecework.server.connections import MOST_HEAD_BYTES, READ_BUFFER_BYTES, STALL_S, Connection

log = logging.getLogger("piecework.server")

_BACKLOG: Final = 4096
_MALFORMED_HTTP: Final = (HttpProcessingError, web.RequestPayloadError)
_STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    url: str
    tls_cert: Path | None = None
    tls_key: Path | None = None


def listen(
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    *,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    behind_proxy: bool = False,
) -> Listener:
    """Bind the port. With port 0, the listener's URL has the one that was chosen."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or tls_cert or behind_proxy):
            raise PieceworkError(
                f"{host} is not a loopback address, and payloads would cross the network in the clear. "
                "Give --tls-cert and --tls-key, or --behind-proxy if something in front does the TLS."
            )
        bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise PieceworkError(f"cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None
    shown = socket.getfqdn() if ipaddress.ip_address(address[0]).is_unspecified else host
    url = f"{'https' if tls_cert else 'http'}://{f'[{shown}]' if ':' in shown else shown}:{bound.getsockname()[1]}"
    return Listener(bound, url, tls_cert, tls_key)


def application(routes: Iterable[web.RouteDef]) -> web.Application:
    app = web.Application(middlewares=[_handle])
    for route in routes:
        # They are tried in this order.
        for path in dict.fromkeys((route.path, route.path.rstrip("/") + "/")):
            app.add_routes([web.route(route.method, path, route.handler, **route.kwargs)])
    app.on_response_prepare.append(_hide_versions)
    return app


@asynccontextmanager
async def answering(app: web.Application, listener: Listener) -> AsyncIterator[None]:
    """Answer requests until the block ends."""
    tls = _tls_context(listener)
    runner = web.AppRunner(
        app,
        logger=_aiohttp_log,
        access_log=None,
        # A small compressed body could unpack to any size.
        auto_decompress=False,
        max_line_size=64 * 1024,
        max_field_size=MOST_HEAD_BYTES,
        read_bufsize=READ_BUFFER_BYTES,
        lingering_time=STALL_S,
        keepalive_timeout=75,
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        http = runner.server
        assert http is not None
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(http()), sock=listener.socket, ssl=tls, backlog=_BACKLOG
        )
        with closing(server):
            yield
    finally:
        await runner.cleanup()


async def serve(app: web.Application, listener: Listener, on_ready: Callable[[], None]) -> None:
    """Answer requests until SIGINT or SIGTERM. A second signal cuts the shutdown short."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    async with answering(app, listener):
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
        try:
            on_ready()
            await stop.wait()
        finally:
            for number in _STOP_SIGNALS:
                loop.remove_signal_handler(number)


def _tls_context(listener: Listener) -> ssl.SSLContext | None:
    if listener.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(listener.tls_cert, listener.tls_key)
    except OSError as error:
        raise PieceworkError(f"cannot use the TLS certificate {listener.tls_cert} and its key: {error}") from None
    return context


@web.middleware
async def _handle(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Around every request: the connection's limits, and a line in the log for a fault."""
    try:
        connection = Connection.of(request)
        try:
            connection.begin(request)
            if not request.raw_path.isascii():
                raise web.HTTPBadRequest(text="A URL is ASCII. Percent-encode the rest.")
            return await handler(request)
        finally:
            connection.end()
    except web.HTTPException:
        raise
    except Exception as error:
        client_is_gone = request.transport is None or request.transport.is_closing()
        if isinstance(error, _MALFORMED_HTTP) or (client_is_gone and isinstance(error, OSError)):
            raise web.HTTPBadRequest from None
        # The route's pattern is logged and not the URL, which can hold what a user searched for.
        resource = request.match_info.route.resource
        route = resource and resource.canonical
        log.exception("a request for %s failed", route, extra={"event": "request_failed", "route": route})
        raise web.HTTPInternalServerError from None


async def _hide_versions(_: web.Request, response: web.StreamResponse) -> None:
    del response.headers["server"]


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with a traceback that quotes the request, and so perhaps a token or a cookie."""
    if record.exc_info and isinstance(record.exc_info[1], _MALFORMED_HTTP):
        log.warning("a request was not valid HTTP")
        return False
    return True


_aiohttp_log = log.getChild("http")
_aiohttp_log.addFilter(_without_request_bytes)

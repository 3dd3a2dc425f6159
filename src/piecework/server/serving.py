"""Running a node behind uvicorn."""

import gc
import ipaddress
import resource
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
import uvloop
from litestar.types import ASGIApp

from piecework.engine.node import Node
from piecework.protocol.errors import PieceworkError
from piecework.protocol.http import DEFAULT_HOST, DEFAULT_PORT
from piecework.server.app import create_app
from piecework.server.connections import BoundedConnection


class ListenError(PieceworkError):
    """The server cannot, or must not, listen there."""


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    url: str
    tls_cert: Path | None
    tls_key: Path | None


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
            raise ListenError(
                f"{host} is not a loopback address, and payloads would cross the network in the clear. "
                "Give --tls-cert and --tls-key, or --behind-proxy if something in front does the TLS."
            )
        bound = socket.create_server(address, family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise ListenError(f"cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None
    shown = socket.getfqdn() if ipaddress.ip_address(address[0]).is_unspecified else host
    url = f"{'https' if tls_cert else 'http'}://{f'[{shown}]' if ':' in shown else shown}:{bound.getsockname()[1]}"
    return Listener(bound, url, tls_cert, tls_key)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, node: Node, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._node = node
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._node.start()
        await super().startup(sockets)
        # A commit makes thousands of short-lived containers, and each collection would walk the libraries' objects.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # This answers the requests that are waiting, which uvicorn would otherwise wait for.
        await self._node.close()
        await super().shutdown(sockets)


def serve(
    node: Node, listener: Listener, on_ready: Callable[[], None] = lambda: None, more_routes: Sequence[Any] = ()
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` runs on the event loop, once requests are being answered."""
    # Every waiting worker holds a connection, and the usual soft limit is 1,024 open files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    with listener.socket:
        config = configure(create_app(node, more_routes), listener)
        uvloop.run(_Server(config, node, on_ready).serve([listener.socket]))


def configure(app: ASGIApp, listener: Listener) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=BoundedConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=4096,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
        ssl_certfile=listener.tls_cert,
        ssl_keyfile=listener.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise ListenError(f"cannot use the TLS certificate {listener.tls_cert} and its key: {error}") from None
    return config

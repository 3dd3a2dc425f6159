"""The API's routes: one for transactions, and one for each declared query."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from litestar import asgi
from litestar.handlers import ASGIRouteHandler
from litestar.types import Receive, Scope, Send

from piecework.engine.node import Node
from piecework.engine.service import Service
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.http import SEEN_HEADER, TRANSACTIONS_PATH
from piecework.protocol.limits import MAX_REQUEST_BYTES
from piecework.protocol.queries import QUERIES, GetChanges, Query
from piecework.protocol.replies import Problem, Reply
from piecework.server.wire import SMALL_BODY_BYTES, Exchange, HungUp, Uploads, too_large

Endpoint = Callable[[Exchange, Service, str | None], Awaitable[Reply]]


def api_routes(node: Node) -> list[ASGIRouteHandler]:
    return [
        _route(node, "POST", TRANSACTIONS_PATH, partial(_submit, Uploads())),
        *(_route(node, "GET", query.path, partial(_read, query)) for query in QUERIES),
    ]


def _route(node: Node, method: str, path: str, endpoint: Endpoint) -> ASGIRouteHandler:
    seen_header = SEEN_HEADER.encode()

    @asgi(path, copy_scope=False)
    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        if exchange.method != method:
            await exchange.reply(Problem("invalid", f"{path} takes {method}."), 405, (b"allow", method.encode()))
            return
        try:
            service = node.service(exchange.number(seen_header) or 0)
            await exchange.reply(await endpoint(exchange, service, service.authenticate(exchange.token)))
        except Refused as refusal:
            await exchange.refuse(Problem(refusal.code, refusal.message))
        except Unavailable as error:
            await exchange.refuse(Problem("unavailable", str(error), error.writer))
        except HungUp:
            await exchange.refuse(Problem("invalid", "the connection was closed."))

    return handle


async def _submit(uploads: Uploads, exchange: Exchange, service: Service, reader: str | None) -> Reply:
    size = exchange.number(b"content-length") or 0
    is_member = reader is not None and service.engine.market.is_member(reader)
    if size > (MAX_REQUEST_BYTES if is_member else SMALL_BODY_BYTES):
        raise too_large(size)
    if reader is not None:
        service.engine.backlog.require_room(reader)
    if size > SMALL_BODY_BYTES:
        with uploads.holding(reader, size):
            return await service.submit(await exchange.envelope(size), reader)
    envelope = await exchange.envelope(SMALL_BODY_BYTES)
    submitting = service.submit(envelope, reader)
    return await (_unless_hung_up(exchange, submitting) if envelope.wait_ms else submitting)


async def _read(declared: type[Query[Any]], exchange: Exchange, service: Service, reader: str | None) -> Reply:
    query = exchange.query(declared)
    reading: Coroutine[Any, Any, Reply] = service.read(query, reader)
    return await (_unless_hung_up(exchange, reading) if isinstance(query, GetChanges) and query.wait_ms else reading)


async def _unless_hung_up(exchange: Exchange, waiting: Coroutine[Any, Any, Reply]) -> Reply:
    """ASGI does not cancel a handler whose client has gone, and a dead worker's claim must not take a job."""

    async def watch() -> None:
        await exchange.hang_up()
        limit.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as limit:
            return await waiting
    except TimeoutError:
        raise HungUp from None
    finally:
        watcher.cancel()

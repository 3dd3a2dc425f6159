"""The API's routes: one for transactions, and one for each declared query."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from functools import partial
from typing import Any

from litestar.types import ASGIApp, Receive, Scope, Send

from piecework.engine.node import Node
from piecework.engine.requests import STRANGERS
from piecework.engine.service import Service
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.http import SEEN_HEADER, TRANSACTIONS_PATH
from piecework.protocol.limits import MAX_REQUEST_BYTES, MIB
from piecework.protocol.queries import QUERIES, GetChanges, Query
from piecework.protocol.replies import Problem, Reply
from piecework.server.allowance import Allowance
from piecework.server.wire import PIECE_BYTES, SMALL_BODY_BYTES, Exchange, HungUp, too_large

Endpoint = Callable[[Exchange, Service, str | None], Awaitable[Reply]]


class _Allowances:
    """A body is held from its first byte to its answer. Small ones count apart, so that uploads never block them."""

    def __init__(self) -> None:
        self.requests = Allowance(4096, 65_536, "too many requests are under way")
        self.small_bodies = Allowance(32 * MIB, 128 * MIB, "too many transactions are under way")
        self.large_bodies = Allowance(96 * MIB, 384 * MIB, "too many large requests are under way")
        self.large_replies = Allowance(64 * MIB, 256 * MIB, "too many large replies are still being read")


def api_routes(node: Node) -> dict[str, ASGIApp]:
    allowances = _Allowances()
    return {
        TRANSACTIONS_PATH: _route(node, allowances, "POST", TRANSACTIONS_PATH, partial(_submit, allowances)),
        **{query.path: _route(node, allowances, "GET", query.path, partial(_read, query)) for query in QUERIES},
    }


def _route(node: Node, allowances: _Allowances, method: str, path: str, endpoint: Endpoint) -> ASGIApp:
    seen_header = SEEN_HEADER.encode()

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        if exchange.method != method:
            problem = Problem("invalid", f"{path} takes {method}.")
            await exchange.reply(exchange.encode(problem), 405, (b"allow", method.encode()))
            return
        try:
            service = node.service(exchange.number(seen_header) or 0)
            reader = service.authenticate(exchange.token)
            party = service.engine.party(reader)
            with allowances.requests.holding(party, 1):
                body = exchange.encode(await endpoint(exchange, service, reader))
                with allowances.large_replies.holding(party, len(body)) if len(body) > PIECE_BYTES else nullcontext():
                    await exchange.reply(body)
        except Refused as refusal:
            await exchange.refuse(Problem(refusal.code, refusal.message))
        except Unavailable as error:
            await exchange.refuse(Problem("unavailable", str(error), error.writer))
        except HungUp:
            await exchange.refuse(Problem("invalid", "the connection was closed."))

    return handle


async def _submit(allowances: _Allowances, exchange: Exchange, service: Service, reader: str | None) -> Reply:
    party = service.engine.party(reader)
    size = exchange.number(b"content-length") or SMALL_BODY_BYTES
    if size > (SMALL_BODY_BYTES if party == STRANGERS else MAX_REQUEST_BYTES):
        raise too_large(size)
    if party != STRANGERS:
        service.engine.backlog.require_room(party)
    with (allowances.large_bodies if size > SMALL_BODY_BYTES else allowances.small_bodies).holding(party, size):
        body = await exchange.body(size)
        await service.wait_for_turn(reader)
        envelope = exchange.envelope(body)
        del body
        submitting = service.submit(envelope, reader)
        return await (_unless_hung_up(exchange, submitting) if envelope.wait_ms else submitting)


async def _read(declared: type[Query[Any]], exchange: Exchange, service: Service, reader: str | None) -> Reply:
    await service.wait_for_turn(reader)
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

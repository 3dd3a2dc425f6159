"""The API's routes: one for transactions, and one for each declared query."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from piecework.engine.node import Node
from piecework.engine.requests import STRANGERS
from piecework.engine.service import Service
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.http import MAX_HEARTBEAT_BYTES, SEEN_HEADER, TRANSACTIONS_PATH
from piecework.protocol.limits import MAX_REQUEST_BYTES
from piecework.protocol.queries import QUERIES, Query
from piecework.protocol.replies import Problem, Reply
from piecework.server import wire
from piecework.server.allowance import Allowances
from piecework.server.bodies import read_body
from piecework.server.connections import Connection
from piecework.server.wire import PIECE_BYTES, SMALL_BODY_BYTES

Endpoint = Callable[[web.Request, Service, str | None], Awaitable[Reply]]


class Api:
    """Turns HTTP requests into calls of the node's service, within bounds on what each key has under way."""

    def __init__(self, node: Node, allowances: Allowances) -> None:
        self._node = node
        self._allowances = allowances

    def routes(self) -> list[web.RouteDef]:
        reads = [self._route(query.method, query.path, partial(self._read, query)) for query in QUERIES]
        return [self._route("POST", TRANSACTIONS_PATH, self._submit), *reads]

    def _route(self, method: str, path: str, endpoint: Endpoint) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            if request.method != method:
                return await wire.refuse(request, Problem("invalid", f"{path} takes {method}."), 405, allow=method)
            try:
                service = self._node.service(wire.number_header(request, SEEN_HEADER))
                reader = service.authenticate(wire.bearer_token(request))
                party = service.engine.share(reader)
                with self._allowances.requests.holding(party, 1):
                    body, headers = wire.encode(request, await endpoint(request, service, reader))
                    if len(body) <= PIECE_BYTES:
                        return web.Response(body=body, headers=headers)
                    with self._allowances.large_replies.holding(party, len(body)):
                        return await wire.send_in_pieces(request, body, headers)
            except (Refused, Unavailable) as error:
                problem = wire.problem_of(error)
            return await wire.refuse(request, problem)

        return web.route("*", path, handle, expect_handler=wire.defer_continue)

    async def _submit(self, request: web.Request, service: Service, reader: str | None) -> Reply:
        party = service.engine.share(reader)
        size = request.content_length or SMALL_BODY_BYTES
        if size > (SMALL_BODY_BYTES if party == STRANGERS else MAX_REQUEST_BYTES):
            # A key that was revoked is told so, and not that it lacks a token.
            service.access(reader)
            raise _too_large(size)
        if party != STRANGERS:
            service.engine.backlog.require_room(party)
        bodies = self._allowances.large_bodies if size > SMALL_BODY_BYTES else self._allowances.small_bodies
        with bodies.holding(party, size):
            # Only now, so that a client which asks first never sends a body that is refused.
            wire.send_continue(request)
            try:
                body = await read_body(request, size)
            except web.HTTPRequestEntityTooLarge:
                raise _too_large(size) from None
            await service.wait_for_turn(reader)
            envelope = wire.decode_envelope(request, body)
            del body
            _end_on_hang_up(request, envelope.wait_ms)
            return await service.submit(envelope, reader)

    async def _read(
        self, declared: type[Query[Any]], request: web.Request, service: Service, reader: str | None
    ) -> Reply:
        if declared.method == "POST":
            query = await self._posted_query(declared, request, service, reader)
        else:
            await service.wait_for_turn(reader)
            query = wire.read_query(request, declared)
        _end_on_hang_up(request, getattr(query, "wait_ms", 0))
        reply: Reply = await service.read(query, reader)
        return reply

    async def _posted_query(
        self, declared: type[Query[Any]], request: web.Request, service: Service, reader: str | None
    ) -> Query[Any]:
        size = request.content_length or MAX_HEARTBEAT_BYTES
        too_large = Refused("too_large", f"the body of {declared.path} has at most 256 KiB. Send less at a time.")
        if size > MAX_HEARTBEAT_BYTES:
            raise too_large
        with self._allowances.queries.holding(service.engine.share(reader), size):
            wire.send_continue(request)
            try:
                body = await read_body(request, size)
            except web.HTTPRequestEntityTooLarge:
                raise too_large from None
            await service.wait_for_turn(reader)
            return wire.decode_query(request, declared, body)


def _end_on_hang_up(request: web.Request, wait_ms: int) -> None:
    """A request that waits ends with its connection, since the claim of a dead worker must not take a job."""
    if wait_ms:
        Connection.of(request).cancel_on_hang_up()


def _too_large(size: int) -> Refused:
    if size > MAX_REQUEST_BYTES:
        return Refused("too_large", f"a request has at most 32 MiB, not {size:,} bytes. Send it in parts.")
    return Refused("too_large", "a request of over 256 KiB needs a Content-Length and a member's token.")

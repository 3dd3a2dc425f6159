"""The server's end of the channels. A request on one gets the answer, and meets the limits, that it would over HTTP."""

from typing import Any, Final

import msgspec
from aiohttp import WSMsgType, web

from piecework.engine.node import Node
from piecework.protocol.channel import (
    CHANNEL_PATH,
    IDLE_S,
    LAST_PIECE,
    MAX_BODY_BYTES,
    MORE_FOLLOWS,
    PROBLEM,
    ChannelRequest,
)
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.http import TRANSACTIONS_PATH
from piecework.protocol.queries import QUERIES
from piecework.protocol.transactions import MALFORMED, Envelope
from piecework.server.allowance import Allowances
from piecework.server.connections import Connection
from piecework.server.wire import problem_of

# The body, and room for the path and the token.
_MOST_MESSAGE_BYTES: Final = MAX_BODY_BYTES + 1024

_encode = msgspec.msgpack.Encoder().encode
_REQUEST: Final = msgspec.msgpack.Decoder(ChannelRequest)
_BODIES: Final[dict[str, msgspec.msgpack.Decoder[Any]]] = {
    TRANSACTIONS_PATH: msgspec.msgpack.Decoder(Envelope),
    **{query.path: msgspec.msgpack.Decoder(query) for query in QUERIES},
}


def _decoded(decoder: msgspec.msgpack.Decoder[Any], data: bytes | msgspec.Raw) -> Any:
    try:
        return decoder.decode(data)
    except MALFORMED as error:
        raise Refused("invalid", f"the request is malformed: {str(error)[:300]}") from None


class Channels:
    """Each channel answers one request at a time, so a client that hangs up ends exactly the request that it left."""

    def __init__(self, node: Node, allowances: Allowances) -> None:
        self._node = node
        self._allowances = allowances
        self._idle: set[Connection] = set()
        self._is_closed = False

    def route(self) -> web.RouteDef:
        return web.get(CHANNEL_PATH, self._serve, allow_head=False)

    async def close(self, _: web.Application) -> None:
        """Hang up on the idle channels, and on each of the others once it has its answer."""
        self._is_closed = True
        for connection in self._idle:
            connection.close()

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        connection = Connection.of(request)
        socket = web.WebSocketResponse(compress=False, max_msg_size=_MOST_MESSAGE_BYTES)
        await socket.prepare(request)
        while not self._is_closed:
            connection.end(IDLE_S)
            self._idle.add(connection)
            try:
                message = await socket.receive()
            finally:
                self._idle.discard(connection)
            if message.type is not WSMsgType.BINARY:
                break
            connection.begin_message()
            try:
                await self._answer(message.data, connection, socket)
            except (Refused, Unavailable) as error:
                await socket.send_bytes(PROBLEM + _encode(problem_of(error)))
        connection.close()
        return socket

    async def _answer(self, data: bytes, connection: Connection, socket: web.WebSocketResponse) -> None:
        call: ChannelRequest = _decoded(_REQUEST, data)
        if (decoder := _BODIES.get(call.path)) is None:
            raise Refused("not_found", f"a channel has no route {call.path!r}.")
        service, allowances = self._node.service(call.seen), self._allowances
        reader = service.authenticate(call.token)
        party, is_transaction = service.engine.share(reader), call.path == TRANSACTIONS_PATH
        bodies = allowances.small_bodies if is_transaction else allowances.queries
        with allowances.requests.holding(party, 1), bodies.holding(party, len(data)):
            await service.wait_for_turn(reader)
            request = _decoded(decoder, call.body)
            if getattr(request, "wait_ms", 0):
                connection.cancel_on_hang_up()
            body = _encode(await (service.submit(request, reader) if is_transaction else service.read(request, reader)))
            if len(body) <= MAX_BODY_BYTES:
                await socket.send_bytes(LAST_PIECE + body)
                return
            with allowances.large_replies.holding(party, len(body)):
                for start in range(0, len(body), MAX_BODY_BYTES):
                    end = start + MAX_BODY_BYTES
                    await socket.send_bytes((MORE_FOLLOWS if end < len(body) else LAST_PIECE) + body[start:end])

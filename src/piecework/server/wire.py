"""Requests and replies over ASGI, as JSON or as MessagePack."""

import asyncio
from functools import cache
from typing import Any, Final, get_origin, get_type_hints
from urllib.parse import parse_qsl

import msgspec

from piecework.protocol.errors import Code, Refused, Unavailable
from piecework.protocol.http import JSON, MSGPACK
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import MAX_INSTRUCTIONS, MAX_PAGE, MAX_REQUEST_BYTES
from piecework.protocol.queries import Query
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import MALFORMED, Envelope
from piecework.server.connections import STALL_S

STATUS: Final[dict[Code, int]] = {
    "invalid": 400,
    "wrong_market": 400,
    "bad_signature": 401,
    "unauthenticated": 401,
    "not_allowed": 403,
    "not_found": 404,
    "expired": 410,
    "too_large": 413,
    "busy": 429,
    "unavailable": 503,
}

# What may be sent without a member's token.
SMALL_BODY_BYTES: Final = 256 * 1024
PIECE_BYTES: Final = 128 * 1024
_SLOWEST_BYTES_PER_S: Final = 50_000
_MOST_QUOTES: Final = 2 * (MAX_INSTRUCTIONS + 10)

_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_msgpack_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_json_envelope = msgspec.json.Decoder(Envelope).decode


class HungUp(Exception):
    """The client has gone."""


class Exchange:
    """One request and its reply."""

    def __init__(self, scope: Any, receive: Any, send: Any) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self.method: str = scope["method"]
        self._reply_type = MSGPACK if self.header(b"accept") == MSGPACK else JSON

    def header(self, name: bytes) -> str | None:
        value = self._headers.get(name)
        return None if value is None else value.decode("latin-1")

    def number(self, name: bytes) -> int | None:
        value = self._headers.get(name)
        if value is not None and not (value.isdigit() and len(value) <= 20):
            raise Refused("invalid", f"the header {name.decode()} is a whole number.")
        return None if value is None else int(value)

    @property
    def token(self) -> str | None:
        authorization = self.header(b"authorization")
        return authorization and authorization.removeprefix("Bearer ")

    def query(self, declared: type[Query[Any]]) -> Query[Any]:
        repeatable, params = _repeatable(declared), dict[str, Any]()
        try:
            for name, value in parse_qsl(self._scope["query_string"].decode(), True, max_num_fields=2 * MAX_PAGE):
                if name in repeatable:
                    params.setdefault(name, []).append(value)
                elif params.setdefault(name, value) is not value:
                    raise ValueError(f"`{name}` is given twice")
            query: Query[Any] = msgspec.convert(params, declared, strict=False)
        except (ValueError, msgspec.ValidationError) as error:
            raise Refused("invalid", f"the query is malformed: {error}") from None
        return query

    async def body(self, most_bytes: int) -> bytes:
        parts, size, more = [], 0, True
        clock = asyncio.get_running_loop().time
        started = clock()
        while more:
            try:
                async with asyncio.timeout_at(min(clock(), started + size / _SLOWEST_BYTES_PER_S) + STALL_S):
                    message = await self._receive()
            except TimeoutError:
                raise Unavailable(f"the body stalled for {STALL_S} s or came at under 50 kB/s. Resend it.") from None
            if message["type"] == "http.disconnect":
                raise HungUp
            parts.append(message["body"])
            size += len(parts[-1])
            if size > most_bytes:
                raise too_large(size)
            more = message.get("more_body", False)
        return b"".join(parts)

    def envelope(self, body: bytes) -> Envelope:
        is_msgpack = self.header(b"content-type") == MSGPACK
        # The JSON decoder would build millions of attachments before it counted them.
        if not is_msgpack and body.count(b'"') > _MOST_QUOTES:
            raise Refused("invalid", f"the body is no envelope with at most {MAX_INSTRUCTIONS:,} attachments.")
        try:
            return (_decode_msgpack_envelope if is_msgpack else _decode_json_envelope)(body)
        except MALFORMED as error:
            raise Refused("invalid", f"the request's body is malformed: {str(error)[:300]}") from None

    async def hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    def encode(self, value: object) -> bytes:
        return _encode_msgpack(value) if self._reply_type == MSGPACK else msgspec.json.encode(to_json(value))

    async def reply(self, body: bytes, status: int = 200, *extra: tuple[bytes, bytes]) -> None:
        """Returns when all but the last piece has left, so that a slow reader's share of memory can be counted."""
        headers = [
            (b"content-type", self._reply_type.encode()),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),
            *extra,
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        for start in range(0, len(body), PIECE_BYTES):
            end = start + PIECE_BYTES
            await self._send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def refuse(self, problem: Problem) -> None:
        status = STATUS.get(problem.code, 400)
        extra = [(b"retry-after", b"1")] if status in (429, 503) else []
        if status == 413:
            # Otherwise the server would have to read the rest of the body.
            extra.append((b"connection", b"close"))
        await self.reply(self.encode(problem), status, *extra)


def too_large(size: int) -> Refused:
    if size > MAX_REQUEST_BYTES:
        return Refused("too_large", f"a request has at most 32 MiB, not {size:,} bytes. Send it in parts.")
    return Refused("too_large", "a request of over 256 KiB needs a Content-Length and a member's token.")


@cache
def _repeatable(declared: type[Query[Any]]) -> frozenset[str]:
    return frozenset(name for name, hint in get_type_hints(declared).items() if get_origin(hint) is tuple)

"""Requests and replies over ASGI, as JSON or as MessagePack."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Final, get_origin, get_type_hints
from urllib.parse import parse_qsl

import msgspec

from piecework.protocol.errors import Code, Refused
from piecework.protocol.http import JSON, MSGPACK
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import MAX_PAGE, MAX_REQUEST_BYTES, MIB
from piecework.protocol.queries import Query
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import MALFORMED, Envelope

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
_UPLOAD_BYTES_PER_KEY: Final = 96 * MIB
_UPLOAD_BYTES_IN_ALL: Final = 384 * MIB
_UPLOAD_SILENCE_S: Final = 20

_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_msgpack_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_json_envelope = msgspec.json.Decoder(Envelope).decode


class HungUp(Exception):
    """The client has gone."""


class Uploads:
    """The memory that large request bodies hold, from their first byte to their answer."""

    def __init__(self) -> None:
        self._held: Counter[str | None] = Counter()

    @contextmanager
    def holding(self, reader: str | None, size: int) -> Iterator[None]:
        held = self._held[reader]
        if held and (held + size > _UPLOAD_BYTES_PER_KEY or self._held.total() + size > _UPLOAD_BYTES_IN_ALL):
            raise Refused("busy", "too many large requests are under way. Send it again in a moment.")
        self._held[reader] += size
        try:
            yield
        finally:
            self._held[reader] -= size
            if not self._held[reader]:
                del self._held[reader]


class Exchange:
    """One request and its reply."""

    def __init__(self, scope: Any, receive: Any, send: Any) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self.method: str = scope["method"]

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

    async def envelope(self, most_bytes: int) -> Envelope:
        parts, size, more = [], 0, True
        while more:
            # The first part mostly arrives with the headers, but a client may also send nothing for ever.
            try:
                async with asyncio.timeout(_UPLOAD_SILENCE_S):
                    message = await self._receive()
            except TimeoutError:
                raise Refused("invalid", f"the request's body stalled for {_UPLOAD_SILENCE_S} s.") from None
            if message["type"] == "http.disconnect":
                raise HungUp
            parts.append(message["body"])
            size += len(parts[-1])
            if size > most_bytes:
                raise too_large(size)
            more = message.get("more_body", False)
        is_msgpack = self.header(b"content-type") == MSGPACK
        try:
            return (_decode_msgpack_envelope if is_msgpack else _decode_json_envelope)(b"".join(parts))
        except MALFORMED as error:
            raise Refused("invalid", f"the request's body is malformed: {error}") from None

    async def hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def reply(self, value: object, status: int = 200, *extra: tuple[bytes, bytes]) -> None:
        if self.header(b"accept") == MSGPACK:
            content_type, body = MSGPACK, _encode_msgpack(value)
        else:
            content_type, body = JSON, msgspec.json.encode(to_json(value))
        headers = [
            (b"content-type", content_type.encode()),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),
            *extra,
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def refuse(self, problem: Problem) -> None:
        status = STATUS.get(problem.code, 400)
        extra = [(b"retry-after", b"1")] if status in (429, 503) else []
        if status == 413:
            # Otherwise the server would have to read the rest of the body.
            extra.append((b"connection", b"close"))
        await self.reply(problem, status, *extra)


def too_large(size: int) -> Refused:
    if size > MAX_REQUEST_BYTES:
        return Refused("too_large", f"a request has at most 32 MiB, not {size:,} bytes. Send it in parts.")
    return Refused("too_large", "a request of over 256 KiB needs a Content-Length and a member's token.")


@cache
def _repeatable(declared: type[Query[Any]]) -> frozenset[str]:
    return frozenset(name for name, hint in get_type_hints(declared).items() if get_origin(hint) is tuple)

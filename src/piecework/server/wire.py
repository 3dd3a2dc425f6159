"""Requests and replies, as JSON or as MessagePack."""

import hmac
from collections.abc import Mapping
from functools import cache
from typing import Any, Final, TypeVar, get_origin, get_type_hints

import msgspec
from aiohttp import HttpVersion11, hdrs, web

from piecework.protocol.errors import Code, Refused, Unavailable
from piecework.protocol.http import JSON, MSGPACK
from piecework.protocol.json_form import from_json, to_json
from piecework.protocol.limits import MAX_INSTRUCTIONS, MAX_PAGE
from piecework.protocol.queries import Query
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import MALFORMED, Envelope
from piecework.server.connections import Connection

Q = TypeVar("Q", bound=Query[Any])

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
# Two for each string that an envelope can have.
_MOST_QUOTES: Final = 2 * (MAX_INSTRUCTIONS + 10)
_HEADERS: Final[dict[str, dict[str, str]]] = {
    form: {hdrs.CONTENT_TYPE: form, hdrs.CACHE_CONTROL: "no-store"} for form in (JSON, MSGPACK)
}

_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_msgpack_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_json_envelope = msgspec.json.Decoder(Envelope).decode


def number_header(request: web.Request, name: str) -> int:
    """0 if the header is missing."""
    value = request.headers.get(name, "0")
    if not (value.isascii() and value.isdigit() and len(value) <= 20):
        raise Refused("invalid", f"the header {name} is a whole number.")
    return int(value)


def bearer_token(request: web.Request) -> str | None:
    authorization = request.headers.get(hdrs.AUTHORIZATION)
    # aiohttp keeps bytes that are not UTF-8 as lone surrogates, which nothing further on could encode.
    return authorization and authorization.encode(errors="replace").decode().removeprefix("Bearer ")


def is_secret(given: str | None, secret: str) -> bool:
    """In constant time, so that the time of a refusal says nothing about the secret."""
    return hmac.compare_digest((given or "").encode(), secret.encode())


def read_query(request: web.Request, declared: type[Query[Any]]) -> Query[Any]:
    repeatable = _repeatable(declared)
    params: dict[str, Any] = {}
    try:
        if request.rel_url.raw_query_string.count("&") >= 2 * MAX_PAGE:
            raise ValueError("Max number of fields exceeded")
        for name, value in request.query.items():
            if name in repeatable:
                params.setdefault(name, []).append(value)
            elif params.setdefault(name, value) is not value:
                raise ValueError(f"`{name}` is given twice")
        query: Query[Any] = msgspec.convert(params, declared, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise Refused("invalid", f"the query is malformed: {error}") from None
    return query


async def defer_continue(_: web.Request) -> None:
    """As a route's `expect_handler`, this leaves it to the handler to answer `Expect: 100-continue`."""


def send_continue(request: web.Request) -> None:
    if hdrs.EXPECT in request.headers and request.version == HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def decode_query(request: web.Request, declared: type[Q], body: bytes) -> Q:
    try:
        if request.headers.get(hdrs.CONTENT_TYPE) == MSGPACK:
            query: Q = msgspec.msgpack.decode(body, type=declared)
        else:
            fields = msgspec.json.decode(body, type=dict[str, Any])
            query = msgspec.convert(from_json(declared, fields, amounts_as_text=True), declared)
    except MALFORMED as error:
        raise Refused("invalid", f"the request's body is malformed: {str(error)[:300]}") from None
    return query


def decode_envelope(request: web.Request, body: bytes) -> Envelope:
    is_msgpack = request.headers.get(hdrs.CONTENT_TYPE) == MSGPACK
    # The JSON decoder would build millions of attachments before it counted them.
    if not is_msgpack and body.count(b'"') > _MOST_QUOTES:
        raise Refused("invalid", f"the body is no envelope with at most {MAX_INSTRUCTIONS:,} attachments.")
    try:
        return (_decode_msgpack_envelope if is_msgpack else _decode_json_envelope)(body)
    except MALFORMED as error:
        raise Refused("invalid", f"the request's body is malformed: {str(error)[:300]}") from None


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, headers=headers, content_type=JSON)


def encode(request: web.Request, value: object) -> tuple[bytes, Mapping[str, str]]:
    """The body and the headers of an API reply, in the form that the client accepts."""
    if request.headers.get(hdrs.ACCEPT) == MSGPACK:
        return _encode_msgpack(value), _HEADERS[MSGPACK]
    return msgspec.json.encode(to_json(value)), _HEADERS[JSON]


async def send_in_pieces(request: web.Request, body: bytes, headers: Mapping[str, str]) -> web.StreamResponse:
    """Returns only when the reply has all but left, so that the caller can count what a slow reader holds in memory."""
    response = web.StreamResponse(headers=headers)
    response.content_length = len(body)
    await response.prepare(request)
    for start in range(0, len(body), PIECE_BYTES):
        await response.write(memoryview(body)[start : start + PIECE_BYTES])
    return response


def problem_of(error: Refused | Unavailable) -> Problem:
    if isinstance(error, Refused):
        return Problem(error.code, error.message)
    return Problem("unavailable", str(error), error.writer)


async def refuse(request: web.Request, problem: Problem, status: int | None = None, **more: str) -> web.Response:
    body, headers = encode(request, problem)
    response = web.Response(body=body, status=status or STATUS.get(problem.code, 400), headers={**headers, **more})
    if response.status in (429, 503):
        response.headers[hdrs.RETRY_AFTER] = "1"
    if response.status == 413:
        # Hang up after the reply, or aiohttp would read the rest of the oversized body.
        response.force_close()
        await response.prepare(request)
        await response.write_eof()
        Connection.of(request).close()
    return response


@cache
def _repeatable(declared: type[Query[Any]]) -> frozenset[str]:
    return frozenset(name for name, hint in get_type_hints(declared).items() if get_origin(hint) is tuple)

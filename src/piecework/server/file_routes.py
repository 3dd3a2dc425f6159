"""The route that uploads and downloads a file's content."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Annotated, Final, TypeVar

import msgspec
from aiohttp import hdrs, web
from msgspec import Meta, Struct

from piecework.engine.node import Node
from piecework.engine.requests import STRANGERS
from piecework.protocol.attachments import FileRef, Role
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.file_requests import FILES_PATH, OCTETS
from piecework.protocol.http import SEEN_HEADER
from piecework.protocol.limits import MAX_REQUEST_BYTES
from piecework.protocol.replies import Problem
from piecework.server import wire
from piecework.server.allowance import Allowance
from piecework.server.bodies import stream_body
from piecework.server.connections import Connection

Count = Annotated[int, Meta(ge=0, le=2**53)]

FILE_PATH: Final = FILES_PATH + "/{sha256}"
_HEADERS: Final = {hdrs.CONTENT_TYPE: OCTETS, hdrs.CACHE_CONTROL: "no-store", "x-content-type-options": "nosniff"}


class PutParameters(Struct, forbid_unknown_fields=True):
    """Add the body to a file at `offset`. With no body, it only asks how much of the file the market has."""

    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$(?!\n)")]
    size: Count
    offset: Count = 0


class GetParameters(PutParameters, kw_only=True):
    """The content, from `offset`, of a file that is named by the attachment of job or task `id` in `role`."""

    role: Role
    id: Count


P = TypeVar("P", bound=PutParameters)


class FileRoutes:
    def __init__(self, node: Node) -> None:
        self._node = node
        # Each holds a piece of its file in memory.
        self._transfers = Allowance(64, 256, "too many files are being transferred")

    def routes(self) -> list[web.RouteDef]:
        return [web.route("*", FILE_PATH, self._handle, expect_handler=wire.defer_continue)]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.method not in ("GET", "POST"):
            return await wire.refuse(request, Problem("invalid", "a file takes GET or POST."), 405, allow="GET, POST")
        try:
            service = self._node.service(wire.number_header(request, SEEN_HEADER))
            reader = service.authenticate(wire.bearer_token(request))
            party = service.engine.party(reader)
            with self._transfers.holding(party, 1):
                await service.wait_for_turn(reader)
                if request.method == "GET":
                    return await self._download(request, reader)
                return await self._upload(request, reader, is_member=party != STRANGERS)
        except Refused as refusal:
            problem = Problem(refusal.code, refusal.message)
        except Unavailable as error:
            problem = Problem("unavailable", str(error), error.writer)
        return await wire.refuse(request, problem)

    async def _upload(self, request: web.Request, reader: str | None, *, is_member: bool) -> web.Response:
        given, ref = _parameters(request, PutParameters)
        if request.body_exists and (request.content_length or MAX_REQUEST_BYTES + 1) > MAX_REQUEST_BYTES:
            raise Refused("too_large", "send a file in pieces of at most 32 MiB, each with a Content-Length.")
        if is_member:
            wire.send_continue(request)
        async with aclosing(stream_body(request)) as body:
            try:
                state = await self._node.files().upload(reader, ref, given.offset, body)
            except Refused:
                if is_member:
                    await _skip(body)
                raise
            await _skip(body)
        reply, headers = wire.encode(request, state)
        return web.Response(body=reply, headers=headers)

    async def _download(self, request: web.Request, reader: str | None) -> web.StreamResponse:
        given, ref = _parameters(request, GetParameters)
        pieces = self._node.files().download(reader, ref, given.role, given.id, given.offset)
        return await send_file(request, pieces, ref.size - given.offset, _HEADERS)


async def send_file(
    request: web.Request, pieces: AsyncGenerator[bytes], size: int, headers: Mapping[str, str]
) -> web.StreamResponse:
    """Stream a download. A refusal is raised while it can still be the reply."""
    async with aclosing(pieces):
        piece = await anext(pieces, b"")
        response = web.StreamResponse(headers=headers)
        response.content_length = size
        await response.prepare(request)
        try:
            while piece:
                await response.write(piece)
                piece = await anext(pieces, b"")
        except PieceworkError:
            # The client sees a short reply, asks for the rest, and is then told why.
            Connection.of(request).close()
    return response


async def _skip(body: AsyncIterator[bytes]) -> None:
    """A client that is still sending when the connection closes would lose the reply."""
    async for _ in body:
        pass


def _parameters(request: web.Request, declared: type[P]) -> tuple[P, FileRef]:
    try:
        given = msgspec.convert({**request.query, **request.match_info}, declared, strict=False)
    except msgspec.ValidationError as error:
        raise Refused("invalid", f"the query is malformed: {error}") from None
    if given.offset > given.size:
        raise Refused("invalid", "the offset is past the file's size.")
    return given, FileRef(bytes.fromhex(given.sha256), given.size)

"""One piece of an attachment: to read to its end, or as a file."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Final
from urllib.parse import quote

from aiohttp import hdrs, web
from msgspec import Meta, Struct

from piecework.dashboard.evidence.display import npy_header
from piecework.dashboard.evidence.items import TITLES, excerpt
from piecework.dashboard.evidence.pieces import Content, Holder, Piece, pieces_of
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.dashboard.rendering import security_headers
from piecework.protocol.attachments import Role
from piecework.protocol.errors import Refused
from piecework.protocol.formats import Format
from piecework.protocol.limits import MIB
from piecework.protocol.parts import ArrayPart, FilePart
from piecework.protocol.queries import ListJobs, ListTasks, Number
from piecework.protocol.text import visible
from piecework.server.allowance import Allowance
from piecework.server.file_routes import send_file

# A page has this many times as much as a preview.
_PAGE_SCALE: Final = 16
# A player asks for all that is left, and then reads only as it plays. It asks again when it has used up a short reply.
_MOST_RANGE_BYTES: Final = 4 * MIB
# Each holds an attachment, or a piece of a file, in memory.
_transfers: Final = Allowance(32, 64, "too many files are being downloaded")


class _Asked(Struct):
    noun: str
    id: Number
    role: Role
    piece: Annotated[int, Meta(ge=0, le=2**31)] = 0
    at: Annotated[int, Meta(ge=0, le=2**53)] = 0


async def _find(request: PageRequest) -> tuple[_Asked, Piece, int]:
    if request.params["noun"] not in ("jobs", "tasks"):
        raise Refused("not_found", "only jobs and tasks have attachments.")
    asked = checked(_Asked, request.given("noun", "id", "role", "piece", "at"))
    query = (ListTasks if asked.noun == "tasks" else ListJobs)(ids=(asked.id,), include=(asked.role,))
    for id, attachment in getattr(await request.read(query), asked.role).items():
        wanted = slice(asked.piece, asked.piece + 1)
        pieces, count = await pieces_of(request, Holder(asked.role, id), attachment, wanted)
        if pieces:
            return asked, pieces[0], count
    raise Refused("not_found", "there is no such attachment that your key may read. Its job may have been closed.")


async def attachment(request: PageRequest) -> Context:
    asked, piece, count = await _find(request)
    shown = await excerpt(piece, asked.at, _PAGE_SCALE)
    return {"asked": asked, "title": TITLES[asked.role], "shown": shown, "pieces": count}


async def download(request: PageRequest) -> web.StreamResponse:
    """The exact bytes, in a form that no browser opens as a page."""
    with _transfers.holding(request.me or "", 1):
        asked, piece, _ = await _find(request)
        format, content = await piece.format(), piece.content
        headers = security_headers() | {
            "content-security-policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
            "content-type": format.content_type,
            "content-disposition": f"attachment; filename*=UTF-8''{quote(_file_name(asked, piece, format), safe='')}",
        }
        if isinstance(piece.part, ArrayPart):
            header = npy_header(piece.part.dtype, piece.part.shape)
            return await send_file(request.http, _after(header, content), len(header) + content.size, headers)
        if format.shown_as in ("audio", "video"):
            headers["accept-ranges"] = "bytes"
            # A range that is malformed, or is several, may be answered with the whole.
            with suppress(ValueError):
                if hdrs.RANGE in request.http.headers:
                    return await _range_of(content, request.http.http_range, headers)
        return await send_file(request.http, content.stream(), content.size, headers)


async def _range_of(content: Content, wanted: slice, headers: dict[str, str]) -> web.Response:
    if not (span := range(content.size)[wanted][:_MOST_RANGE_BYTES]):
        return web.Response(status=416, headers=headers | {"content-range": f"bytes */{content.size}"})
    headers["content-range"] = f"bytes {span[0]}-{span[-1]}/{content.size}"
    return web.Response(status=206, body=await content.read(span[0], len(span)), headers=headers)


async def _after(header: bytes, content: Content) -> AsyncGenerator[bytes]:
    yield header
    async with aclosing(content.stream()) as stream:
        async for data in stream:
            yield data


def _file_name(asked: _Asked, piece: Piece, format: Format) -> str:
    if isinstance(piece.part, FilePart):
        return visible(piece.part.name, lines=False)
    what = asked.role.removeprefix("task_").removesuffix("s") + (f"-{asked.piece}" if asked.piece else "")
    return f"{asked.noun.removesuffix('s')}-{asked.id}-{what}.{format.extension}"

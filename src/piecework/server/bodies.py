"""Reading a request's body for as long as it keeps coming."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Final

from aiohttp import StreamReader, web

from piecework.protocol.errors import Unavailable
from piecework.server.connections import STALL_S

# Far below any link that works, even one shared by many requests. It only stops a body that drips for ever.
_SLOWEST_BYTES_PER_S: Final = 1000


async def read_body(request: web.Request, most_bytes: int) -> bytes:
    content, size = request.content, 0
    parts: list[bytes] = []
    started = asyncio.get_running_loop().time()
    while not content.at_eof():
        parts.append(part := content.read_nowait() or await _next_part(content, started, size))
        size += len(part)
        if size > most_bytes:
            raise web.HTTPRequestEntityTooLarge(most_bytes, size)
    return b"".join(parts)


async def stream_body(request: web.Request) -> AsyncGenerator[bytes]:
    content, size, waited_s = request.content, 0, 0.0
    clock = asyncio.get_running_loop().time
    while not content.at_eof():
        # Only the time spent waiting counts against the sender, and not that of the server's disk.
        asked_at = clock()
        part = await _next_part(content, asked_at - waited_s, size)
        size, waited_s = size + len(part), waited_s + clock() - asked_at
        yield part


async def _next_part(content: StreamReader, started: float, size: int) -> bytes:
    now = asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout_at(min(now, started + size / _SLOWEST_BYTES_PER_S) + STALL_S):
            return await content.readany()
    except TimeoutError:
        # The server itself may have stalled, with the bytes waiting all along.
        if part := content.read_nowait():
            return part
        raise Unavailable(f"the body stalled for {STALL_S} s or came at under 1 kB/s. Resend it.") from None

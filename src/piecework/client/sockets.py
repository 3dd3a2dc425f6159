"""The HTTP connections of one client, and noticing when they have died."""

import asyncio
import socket
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

import aiohttp

from piecework.client.background import Background
from piecework.protocol.errors import PieceworkError
from piecework.protocol.http import MSGPACK

PIECE_BYTES: Final = 64 * 1024
# Buffers on the way hide the progress of about this much of an upload.
HIDDEN_BYTES: Final = 512 * 1024


def _new_socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    # Otherwise the kernel takes megabytes at once, and a slow upload shows no progress while it sends them.
    with suppress(OSError, AttributeError):
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * PIECE_BYTES)
    return made


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60, socket_factory=_new_socket),
        headers={"accept": MSGPACK, "content-type": MSGPACK, "accept-encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None),
        read_bufsize=1 << 20,
    )


class Exchange:
    """One request and its reply. It may take any time, so long as it is never silent for more than `silence_s`."""

    def __init__(self, session: aiohttp.ClientSession, silence_s: float) -> None:
        self.session, self._silence_s = session, silence_s
        self._clock = asyncio.get_running_loop().time
        self.started_at = self._clock()
        self.limit = asyncio.timeout_at(self.started_at + silence_s)
        # Whether sending it again would lose progress.
        self.has_moved = False
        self.is_cut_off = self.is_over = False

    def _moved(self, more_s: float = 0) -> None:
        self.has_moved = True
        if not (self.is_over or self.limit.expired()):
            self.limit.reschedule(self._clock() + self._silence_s + more_s)

    def cut_off(self) -> None:
        if not self.limit.expired():
            self.is_cut_off = True
            self.limit.reschedule(0)

    async def sending(self, body: bytes | AsyncIterable[bytes]) -> AsyncIterator[memoryview]:
        sent = 0
        async for part in _once(body) if isinstance(body, bytes) else body:
            for start in range(0, len(part), PIECE_BYTES):
                sent += PIECE_BYTES
                # The slower it has gone so far, the longer what is in the buffers will take.
                self._moved((self._clock() - self.started_at) * min(1, 2 * HIDDEN_BYTES / sent))
                yield memoryview(part)[start : start + PIECE_BYTES]

    async def receive(self, response: aiohttp.ClientResponse, take: Callable[[bytes], Awaitable[None]]) -> None:
        """The time that `take` needs, as for a slow disk, does not count as silence."""
        self._moved()
        async for piece in response.content.iter_any():
            if not self.limit.expired():
                self.limit.reschedule(None)
            await take(piece)
            self._moved()

    async def read(self, response: aiohttp.ClientResponse, most_bytes: int | None) -> bytes:
        pieces, size, content = [], 0, response.content
        while not content.at_eof():
            if not content.is_eof():
                self._moved()
            pieces.append(await content.readany())
            if most_bytes is not None and (size := size + len(pieces[-1])) > most_bytes:
                raise PieceworkError(f"{response.url.origin()} sent a reply of over {most_bytes:,} bytes.")
        return b"".join(pieces)


async def _once(body: bytes) -> AsyncIterator[bytes]:
    yield body


class Sockets:
    """A pool of connections. When one has gone silent, as after a change of network, the rest probably have too."""

    def __init__(self) -> None:
        self.session = _new_session()
        self._under_way: set[Exchange] = set()
        # Earlier pools, which still carry a transfer.
        self._retired: set[aiohttp.ClientSession] = set()
        self._closing = Background(lambda _: None)

    def begin(self, silence_s: float) -> Exchange:
        self._under_way.add(exchange := Exchange(self.session, silence_s))
        return exchange

    def end(self, exchange: Exchange) -> None:
        exchange.is_over = True
        self._under_way.discard(exchange)
        if self._retired:
            self._close_unused()

    def replace(self, silent_s: float) -> None:
        """Use new connections from now on, and end the requests that have heard nothing for `silent_s`."""
        self._retired.add(self.session)
        self.session = _new_session()
        before = asyncio.get_running_loop().time() - silent_s
        for exchange in self._under_way:
            if not exchange.has_moved and exchange.started_at <= before:
                exchange.cut_off()
        self._close_unused()

    def _close_unused(self) -> None:
        for session in self._retired - {exchange.session for exchange in self._under_way}:
            self._retired.remove(session)
            self._closing.start(session.close())

    async def close(self) -> None:
        sessions, self._retired = (self.session, *self._retired), set()
        for session in sessions:
            await session.close()
        await self._closing.finish()

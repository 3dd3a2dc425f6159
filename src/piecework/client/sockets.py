"""The HTTP connections of one client, and noticing when they have died."""

import asyncio
import math
import socket
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

import aiohttp

from piecework.client.background import Background
from piecework.client.channels import Channels
from piecework.client.proxies import Route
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


class Pool:
    """Connections that are given up together: those for HTTP, and the channels to each node."""

    def __init__(self) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60, socket_factory=_new_socket),
            headers={"accept": MSGPACK, "content-type": MSGPACK, "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=1 << 20,
        )
        self._channels: dict[str, Channels] = {}

    def channels(self, base: str, route: Route) -> Channels:
        if base not in self._channels:
            self._channels[base] = Channels(self.session, base, route.for_aiohttp)
        return self._channels[base]

    async def close(self) -> None:
        for channels in list(self._channels.values()):
            await channels.close()
        await self.session.close()


class Exchange:
    """One request and its reply. It may take any time, so long as it is never silent for more than `silence_s`."""

    def __init__(self, pool: Pool, silence_s: float, clock: Callable[[], float]) -> None:
        self.pool, self.silence_s, self._clock = pool, silence_s, clock
        self.started_at = clock()
        # `Sockets` ends it at this time, with one timer for all, since a timer for each request is slow.
        self.due_at = self.started_at + silence_s
        self.limit = asyncio.timeout(None)
        # Whether sending it again would lose progress.
        self.has_moved = False
        self.is_cut_off = False

    def moved(self, more_s: float = 0) -> None:
        self.has_moved = True
        self.due_at = self._clock() + self.silence_s + more_s

    def time_out(self) -> None:
        if not self.limit.expired():
            self.limit.reschedule(0)

    def cut_off(self) -> None:
        self.is_cut_off = not self.limit.expired()
        self.time_out()

    async def sending(self, body: bytes | AsyncIterable[bytes]) -> AsyncIterator[memoryview]:
        sent = 0
        async for part in _once(body) if isinstance(body, bytes) else body:
            for start in range(0, len(part), PIECE_BYTES):
                sent += PIECE_BYTES
                # The slower it has gone so far, the longer what is in the buffers will take.
                self.moved((self._clock() - self.started_at) * min(1, 2 * HIDDEN_BYTES / sent))
                yield memoryview(part)[start : start + PIECE_BYTES]

    async def receive(self, response: aiohttp.ClientResponse, take: Callable[[bytes], Awaitable[None]]) -> None:
        """The time that `take` needs, as for a slow disk, does not count as silence."""
        self.moved()
        async for piece in response.content.iter_any():
            self.due_at = math.inf
            await take(piece)
            self.moved()

    async def read(self, response: aiohttp.ClientResponse, most_bytes: int | None) -> bytes:
        pieces, size, content = [], 0, response.content
        while not content.at_eof():
            if not content.is_eof():
                self.moved()
            pieces.append(await content.readany())
            if most_bytes is not None and (size := size + len(pieces[-1])) > most_bytes:
                raise PieceworkError(f"{response.url.origin()} sent a reply of over {most_bytes:,} bytes.")
        return b"".join(pieces)


async def _once(body: bytes) -> AsyncIterator[bytes]:
    yield body


class Sockets:
    """A client's connections. When one has gone silent, as after a change of network, the rest probably have too."""

    def __init__(self) -> None:
        self.pool = Pool()
        self._loop = asyncio.get_running_loop()
        self._under_way: set[Exchange] = set()
        # Earlier pools, which still carry a transfer.
        self._retired: set[Pool] = set()
        self._closing = Background(lambda _: None)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def begin(self, silence_s: float) -> Exchange:
        self._under_way.add(exchange := Exchange(self.pool, silence_s, self._loop.time))
        self._check_by(exchange.due_at)
        return exchange

    def end(self, exchange: Exchange) -> None:
        self._under_way.discard(exchange)
        if self._retired:
            self._close_unused()

    def _check_by(self, at: float) -> None:
        if at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(at, self._end_the_silent), at

    def _end_the_silent(self) -> None:
        self._timer, self._timer_at, now = None, math.inf, self._loop.time()
        for exchange in self._under_way:
            if exchange.due_at <= now:
                exchange.time_out()
            else:
                # Progress can bring its time forward, but no nearer than a whole silence.
                self._check_by(min(exchange.due_at, now + exchange.silence_s))

    def replace(self, silent_s: float) -> None:
        """Use new connections from now on, and end the requests that have heard nothing for `silent_s`."""
        self._retired.add(self.pool)
        self.pool = Pool()
        before = self._loop.time() - silent_s
        for exchange in self._under_way:
            if not exchange.has_moved and exchange.started_at <= before:
                exchange.cut_off()
        self._close_unused()

    def _close_unused(self) -> None:
        for pool in self._retired - {exchange.pool for exchange in self._under_way}:
            self._retired.remove(pool)
            self._closing.start(pool.close())

    async def close(self) -> None:
        pools, self._retired = (self.pool, *self._retired), set()
        for pool in pools:
            await pool.close()
        await self._closing.finish()
        if self._timer is not None:
            self._timer.cancel()

"""The client's end of the channels, which carry small requests for less than HTTP does."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import aiohttp
import msgspec
from yarl import URL

from piecework.client.background import Background
from piecework.protocol.channel import CHANNEL_PATH, IDLE_S, MAX_BODY_BYTES, MORE_FOLLOWS, PROBLEM, ChannelRequest
from piecework.protocol.errors import PieceworkError
from piecework.protocol.queries import GetHead

# A command that sends a few requests and ends would gain nothing from opening one.
_REQUESTS_BEFORE_OPENING: Final = 8
_MOST_OPEN: Final = 8
_OPENING_S: Final = 10.0
_LAST_OPENING_S: Final = 0.5
# After a failure to open one, as behind a proxy that passes no WebSocket.
_PAUSE_S: Final = 60.0
# The client gives one up before the server does, so that no request crosses the server's hanging up.
_KEPT_S: Final = IDLE_S - 15

_encode = msgspec.msgpack.Encoder().encode
_TRIAL: Final = _encode(ChannelRequest(GetHead.path, None, 0, msgspec.Raw(_encode(GetHead()))))


class Channels:
    """The channels to one node. They are opened in the background, so no request ever waits for one or fails by it."""

    def __init__(self, session: aiohttp.ClientSession, base: str, proxy: URL | None) -> None:
        self._session, self._base, self._proxy = session, base, proxy
        self._open: set[aiohttp.ClientWebSocketResponse] = set()
        # With when each was last used, the latest last.
        self._idle: list[tuple[aiohttp.ClientWebSocketResponse, float]] = []
        self._opening, self._closing = Background(lambda _: None), Background(lambda _: None)
        self._requests_without = 0
        self._paused_until = 0.0

    async def exchange(
        self, request: ChannelRequest, on_progress: Callable[[], None], most_bytes: int | None
    ) -> tuple[bool, bytes] | None:
        """Whether the answer is a problem, and its body. None means that no channel was free and nothing was sent."""
        while self._idle:
            socket, used_at = self._idle.pop()
            try:
                if time.monotonic() - used_at < _KEPT_S and await _sent(socket, _encode(request)):
                    answer = await self._answer(socket, on_progress, most_bytes)
                    self._idle.append((socket, time.monotonic()))
                    return answer
            except BaseException:
                # Hanging up is what ends a request that waits on the server.
                self._discard(socket)
                raise
            self._discard(socket)
        self._open_another()
        return None

    async def _answer(
        self, socket: aiohttp.ClientWebSocketResponse, on_progress: Callable[[], None], most_bytes: int | None
    ) -> tuple[bool, bytes]:
        pieces, size = [], 0
        while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
            mark = message.data[:1]
            pieces.append(message.data[1:])
            if most_bytes is not None and (size := size + len(pieces[-1])) > most_bytes:
                raise PieceworkError(f"{self._base} sent a reply of over {most_bytes:,} bytes.")
            if mark != MORE_FOLLOWS:
                return mark == PROBLEM, b"".join(pieces)
            on_progress()
        raise aiohttp.ServerDisconnectedError

    def _open_another(self) -> None:
        self._requests_without += 1
        is_wanted = self._requests_without >= _REQUESTS_BEFORE_OPENING and len(self._open) < _MOST_OPEN
        if is_wanted and not self._opening and time.monotonic() >= self._paused_until:
            self._opening.start(self._open_one())

    async def _open_one(self) -> None:
        socket = None
        with suppress(aiohttp.ClientError, OSError, PieceworkError):
            async with asyncio.timeout(_OPENING_S):
                socket = await self._session.ws_connect(
                    URL(self._base + CHANNEL_PATH, encoded=True),
                    proxy=self._proxy,
                    max_msg_size=2 * MAX_BODY_BYTES,
                    # The server's word that it has closed is of no use, and would hold up a program's end.
                    timeout=aiohttp.ClientWSTimeout(ws_close=0),
                )
                self._open.add(socket)
                # Some proxies accept the upgrade, and then pass nothing on.
                await socket.send_bytes(_TRIAL)
                await self._answer(socket, lambda: None, MAX_BODY_BYTES)
            self._idle.append((socket, time.monotonic()))
            return
        self._paused_until = time.monotonic() + _PAUSE_S
        if socket is not None:
            self._discard(socket)

    def _discard(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        async def close() -> None:
            await socket.close()
            self._open.discard(socket)

        self._closing.start(close())

    async def close(self) -> None:
        self._idle, self._paused_until = [], float("inf")
        # uvloop leaves a socket open if it is cancelled just as that has connected.
        await self._opening.finish_within(_LAST_OPENING_S)
        for socket in list(self._open):
            self._discard(socket)
        await self._closing.finish()


async def _sent(socket: aiohttp.ClientWebSocketResponse, message: bytes) -> bool:
    """False if the server has hung up since the channel was last used."""
    try:
        await socket.send_bytes(message)
    except aiohttp.ClientConnectionResetError:
        return False
    return True

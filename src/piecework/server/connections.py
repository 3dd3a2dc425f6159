"""Limits that aiohttp has no settings for: how long a client may stall, and how much it may send ahead."""

import asyncio
import fcntl
import sys
import termios
from contextlib import suppress
from typing import Any, Final, cast

from aiohttp import StreamReader, web

STALL_S: Final = 10
MOST_HEAD_BYTES: Final = 128 * 1024
MOST_PIPELINED: Final = 16
# aiohttp stops reading a body while it holds more than twice this.
READ_BUFFER_BYTES: Final = 128 * 1024
# So this is the most that one request can have sent, and still be sending, before its handler starts.
_MOST_BYTES_AHEAD: Final = MOST_HEAD_BYTES + 2 * READ_BUFFER_BYTES


class Connection(asyncio.Protocol):
    """Stands between a socket and aiohttp's protocol, passes everything on, and drops a client that breaks a limit.

    It parses nothing. The application tells it where requests start and end, through `begin` and `end`.
    """

    def __init__(self, http: asyncio.Protocol) -> None:
        self._http = http
        self._loop = asyncio.get_running_loop()
        self._handling = False
        self._body: StreamReader | None = None
        # What has arrived since the end of the latest request that reached a handler.
        self._bytes_ahead = 0
        self._requests_since_read = 0
        # When to give up on the next request's head. One timer checks on it, since one for each request is slow.
        self._head_due: float | None = None
        self._has_head_begun = False
        self._head_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._waiting: asyncio.Task[Any] | None = None

    @staticmethod
    def of(request: web.BaseRequest) -> "Connection":
        if (transport := request.transport) is None or transport.is_closing():
            raise ConnectionResetError
        return cast(Connection, transport.get_protocol())

    def begin(self, request: web.BaseRequest) -> None:
        """The head of `request` is complete. Raises if it breaks a limit."""
        may_be_long = self._bytes_ahead > MOST_HEAD_BYTES
        self._body = request.content
        self.begin_message()
        if may_be_long and _head_bytes(request) > MOST_HEAD_BYTES:
            raise web.HTTPBadRequest(text="A request's line and headers have at most 128 KiB.")

    def begin_message(self) -> None:
        """A request has reached its handler. On a channel, each message is one."""
        self._handling, self._head_due, self._has_head_begun, self._bytes_ahead = True, None, False, 0
        self._requests_since_read += 1
        if self._requests_since_read > 1 + MOST_PIPELINED:
            self.close()
            raise ConnectionResetError

    def end(self, idle_s: float | None = None) -> None:
        """With `idle_s`, the connection is dropped unless another request begins within that time."""
        self._handling, self._waiting = False, None
        if idle_s is not None:
            self._drop_in(idle_s)

    def close(self) -> None:
        self._transport.close()

    def cancel_on_hang_up(self) -> None:
        """Only for long waits. Any other handler runs to its end, and counts against its key until then."""
        self._waiting = asyncio.current_task()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._await_head()
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._requests_since_read = 0
        if self._body is None or self._body.is_eof():
            if self._bytes_ahead > _MOST_BYTES_AHEAD:
                self._transport.abort()
                return
            self._bytes_ahead += len(data)
            if not (self._handling or self._has_head_begun):
                self._await_head()
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._check_writing(-1, 0)
        self._http.pause_writing()

    def _check_writing(self, unsent_before: int, stalled_s: int) -> None:
        """A slow reader is dropped only once it has taken nothing for the whole limit."""
        unsent = self._transport.get_write_buffer_size() + _unsent_in_kernel(self._transport)
        stalled_s = stalled_s + 1 if unsent == unsent_before else 0
        if stalled_s >= STALL_S:
            self._transport.abort()
        else:
            self._write_timer = self._loop.call_later(1, self._check_writing, unsent, stalled_s)

    def resume_writing(self) -> None:
        _cancel(self._write_timer)
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for pending in (self._head_timer, self._write_timer, self._waiting):
            _cancel(pending)
        self._http.connection_lost(exc)

    def _await_head(self) -> None:
        self._has_head_begun = True
        self._drop_in(STALL_S)

    def _drop_in(self, seconds: float) -> None:
        self._head_due = self._loop.time() + seconds
        if self._head_timer is None:
            self._check_head()

    def _check_head(self) -> None:
        self._head_timer = None
        if self._head_due is None:
            return
        if (left_s := self._head_due - self._loop.time()) > 0:
            # A head may begin meanwhile, and that brings the time forward.
            self._head_timer = self._loop.call_later(min(left_s, STALL_S), self._check_head)
        else:
            self._transport.abort()


def _unsent_in_kernel(transport: asyncio.Transport) -> int:
    """Linux holds megabytes, and takes more only when a third of them has gone, which on a slow link takes long."""
    with suppress(OSError, ValueError):
        descriptor = transport.get_extra_info("socket").fileno()
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


def _head_bytes(request: web.BaseRequest) -> int:
    return len(request.raw_path) + sum(len(name) + len(value) for name, value in request.raw_headers)


def _cancel(pending: asyncio.TimerHandle | asyncio.Task[Any] | None) -> None:
    if pending is not None:
        pending.cancel()

"""What uvicorn's connections lack: bounds on a request's head and on a client that stalls, and one write a reply."""

import asyncio
from typing import Any, Final, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_S: Final = 10
MOST_HEAD_BYTES: Final = 128 * 1024
MOST_PIPELINED: Final = 16


class _OnePacket:
    """A reply's way out, on which the head of a 200 waits for its body. Two writes would wake the client twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.is_closing = transport.is_closing
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None and data.startswith(b"HTTP/1.1 200"):
            self._head = data
        else:
            self._transport.writelines((self._head or b"", data))
            self._head = b""

    def close(self) -> None:
        self._transport.close()


class BoundedConnection(HttpToolsProtocol):
    _head_bytes: int | None = None
    _head_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._head_timer = self._drop_later()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_timer is None and self.cycle is not None and self.cycle.response_complete:
            # The start of the next request, or the rest of a body that was refused. Uvicorn would wait for ever.
            self._head_timer = self._drop_later()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MOST_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("A request's line and headers have at most 128 KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_timer = self._head_bytes = None
        if len(self.pipeline) >= MOST_PIPELINED:
            # The parser passes this on as a malformed request, which closes the connection.
            raise ValueError("too many pipelined requests")
        super().on_headers_complete()
        # A reply to HEAD has no body to wait for.
        if self.scope["method"] != "HEAD":
            self.cycle.transport = cast(asyncio.Transport, _OnePacket(self.transport))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self._drop_later()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._head_timer)
        _cancel(self._write_timer)

    def _drop_later(self) -> asyncio.TimerHandle:
        return self.loop.call_later(STALL_S, self.transport.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()

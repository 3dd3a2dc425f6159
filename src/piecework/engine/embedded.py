"""A market that runs inside its client's process, on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from piecework.engine.engine import Settings
from piecework.engine.node import Node
from piecework.local.loop_thread import LoopThread
from piecework.protocol.errors import PieceworkError, Unavailable
from piecework.protocol.file_requests import FileRequest, GetFile, PutFile
from piecework.protocol.queries import Query
from piecework.protocol.transactions import Envelope
from piecework.store.encoding import encode

T = TypeVar("T")


class Embedded:
    """A node and its thread. A market has one writer, so the clients of one database in a process share one."""

    _open: ClassVar[dict[str, Any]] = {}
    _guard: ClassVar = threading.Lock()

    def __init__(self, name: str, node: Node) -> None:
        self.name = name
        self.node = node
        self.thread = LoopThread("piecework-engine")
        self._users = 0
        self._pid = os.getpid()
        try:
            self.thread.run(node.start())
        except BaseException:
            self.thread.close()
            raise

    @classmethod
    def acquire(cls, location: str, node: Node | None = None) -> Self:
        name = location if "://" in location else str(Path(location).expanduser().resolve())
        with cls._guard:
            if name not in cls._open:
                cls._open[name] = cls(name, node or Node(location, Settings(), standby=False))
            embedded: Self = cls._open[name]
            embedded._users += 1
            return embedded

    def release(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._guard:
            self._users -= 1
            if not self._users:
                del self._open[self.name]
                self.thread.run(self.node.close())
                self.thread.close()

    async def exchange(self, request: Envelope | Query[Any] | FileRequest, token: str | None) -> bytes:
        """The reply is encoded as it would be for the network, because records in it are the engine's own."""
        if os.getpid() != self._pid:
            raise PieceworkError(
                f"this market runs inside process {self._pid}, which this one was forked from, and a market has one "
                "writer. For several processes, start `piecework serve` and connect to its URL."
            )
        if isinstance(request, FileRequest):
            request = _calling_back(request, asyncio.get_running_loop())
        return await self.thread.visit(self._exchange(request, token))

    async def _exchange(self, request: Envelope | Query[Any] | FileRequest, token: str | None) -> bytes:
        if self.node.fault is not None:
            # This process has no operator who reads a log, so the caller is told what is wrong.
            raise Unavailable(str(self.node.fault))
        service = self.node.service()
        reader = service.authenticate(token)
        if isinstance(request, Envelope):
            return encode(await service.submit(request, reader))
        if isinstance(request, PutFile):
            return encode(await self.node.files().upload(reader, request.ref, request.offset, request.body()))
        if isinstance(request, GetFile):
            async for piece in self.node.files().download(
                reader, request.ref, request.role, request.id, request.offset
            ):
                await request.receive(piece)
            return b""
        return encode(await service.read(request, reader))


def _calling_back(request: FileRequest, loop: asyncio.AbstractEventLoop) -> FileRequest:
    """The same request, whose functions run on the client's `loop` when the engine's thread calls them."""

    async def on_client(work: Callable[[], Awaitable[T]]) -> T:
        async def call() -> T:
            return await work()

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), loop))

    if isinstance(request, GetFile):
        return replace(request, receive=lambda piece: on_client(partial(request.receive, piece)))

    async def body() -> AsyncIterator[bytes]:
        pieces = request.body()
        while piece := await on_client(lambda: anext(pieces, b"")):
            yield piece

    return replace(request, body=body)

"""An event loop on a thread of its own."""

import asyncio
import socket
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import uvloop

from piecework.local.forks import abandon, notify_after_fork
from piecework.local.threads import in_thread
from piecework.protocol.errors import Closed

T = TypeVar("T")


class _Loop(uvloop.Loop):
    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        """uvloop would start libuv's thread pool, and a process that is forked after that crashes as it exits."""
        look_up = partial(socket.getaddrinfo, host, port, **options)
        # A program that is ending can start no thread, and may still have to connect to cancel its jobs.
        return await in_thread(look_up) if threading.main_thread().is_alive() else look_up()


class LoopThread:
    """The thread starts on first use, and so starts again in a forked process."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        # The garbage collector can close a generator, and so submit work, on a thread that holds this.
        self._lock = threading.RLock()
        self.is_closed = False
        notify_after_fork(self)

    def after_fork(self) -> None:
        abandon(self._loop)
        self._loop, self._thread, self._lock = None, None, threading.RLock()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = _Loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name=self._name, daemon=True)
                self._thread.start()
            return self._loop

    @property
    def has_started(self) -> bool:
        return self._loop is not None

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop_for(coroutine))

    def _loop_for(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.AbstractEventLoop:
        # Once Python is finalizing, the thread no longer runs, and a caller would wait for ever.
        if self.is_closed or sys.is_finalizing():
            coroutine.close()
            raise Closed
        return self.loop

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until `coroutine` is done. Ctrl-C cancels it."""
        if self.is_current():
            coroutine.close()
            raise RuntimeError("the blocking client cannot be used in `same=` or in an async `check=`.")
        # Every blocking call comes this way, and a bare lock takes half the time of a `concurrent.futures.Future`.
        tasks, ended = list[asyncio.Task[T]](), threading.Lock()

        def start() -> None:
            tasks.append(loop.create_task(coroutine))
            tasks[0].add_done_callback(end)

        def end(task: asyncio.Task[T]) -> None:
            ended.release()
            if not task.cancelled():
                # After Ctrl-C nobody else takes its failure, and asyncio would log that.
                task.exception()

        ended.acquire()
        with self._lock:
            (loop := self._loop_for(coroutine)).call_soon_threadsafe(start)
        try:
            ended.acquire()
        except BaseException:
            with suppress(RuntimeError):  # Another thread has closed the loop, which cancelled the task.
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            raise
        if tasks[0].cancelled():
            raise Closed
        return tasks[0].result()

    async def visit(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await `coroutine` from another loop."""
        return await (coroutine if self.is_current() else asyncio.wrap_future(self.submit(coroutine)))

    def close(self) -> None:
        with self._lock:
            was_closed, self.is_closed = self.is_closed, True
        if was_closed or self._loop is None or self._thread is None:
            return
        asyncio.run_coroutine_threadsafe(_wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _wind_down() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()

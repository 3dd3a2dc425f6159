"""A blocking call on a thread that nothing else is using."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Final, TypeVar

T = TypeVar("T")
_Inbox = SimpleQueue[Callable[[], None]]

# Moving one small file takes a dozen such calls, and starting a thread costs more than most of them.
_IDLE_S: Final = 0.05

_idle: Final[list[_Inbox]] = []
os.register_at_fork(after_in_child=_idle.clear)


async def in_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, whose pool refuses work once the main thread has ended, and holds up the exit."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    _free_inbox().put(partial(contextvars.copy_context().run, work))
    return await asyncio.wrap_future(future)


def _free_inbox() -> _Inbox:
    try:
        return _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=(inbox,), name="piecework-calls", daemon=True).start()
        return inbox


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_S)()
            _idle.append(inbox)
        except Empty:
            try:
                _idle.remove(inbox)
                return
            except ValueError:
                # A caller has just taken this inbox, and is about to fill it.
                continue

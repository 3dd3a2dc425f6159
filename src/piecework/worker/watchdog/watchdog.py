"""The worker's end of the watchdog."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context
from typing import Any, Final

import msgspec

from piecework.client.connection import Connection
from piecework.protocol.queries import SendHeartbeat
from piecework.worker.context import JobContext
from piecework.worker.plan import Plan
from piecework.worker.processes.channel import shared_file
from piecework.worker.watchdog.pulse import INTERRUPT, PULSE_BYTES, Pulse

_NO_JOB: Final = 0
_SETUP: Final = 2**64 - 1
_MAIN: Final = "from piecework.worker.watchdog.process import main; main()"


class BlockedTooLong(BaseException):
    """Raised inside the async handler or the setup that blocks the loop. `except Exception` does not swallow it."""


class Watchdog:
    """Starts the watchdog's process, and keeps the pulse that tells it what the event loop is doing."""

    def __init__(self) -> None:
        self._memory = shared_file(PULSE_BYTES)
        self.pulse = Pulse(self._memory)
        self._process: subprocess.Popen[bytes] | None = None

    def beat(self) -> None:
        self.pulse.beat_at[0] = time.monotonic()

    def start(self, plan: Plan, connection: Connection, heartbeat: SendHeartbeat) -> None:
        """It does nothing if the market is in this process, since that stalls and dies with the worker."""
        if connection.heads is None:
            return
        self.beat()
        if threading.current_thread() is threading.main_thread() and signal.getsignal(INTERRUPT) == signal.SIG_DFL:
            signal.signal(INTERRUPT, self._interrupt)
        # The terminal's Ctrl-C does not reach another session.
        command = [sys.executable, "-P", "-c", _MAIN, str(self._memory)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[self._memory], start_new_session=True
        )
        assert self._process.stdin is not None
        pickle.dump((plan.url, connection.key.seed, msgspec.msgpack.encode(heartbeat)), self._process.stdin)
        self._process.stdin.flush()

    @types.coroutine
    def watch(self, call: Coroutine[Any, Any, bool], context: Context, slot: JobContext) -> Generator[Any, Any, bool]:
        """Await `call` in `context`, with the slot's job in the pulse for just as long as it has the event loop."""
        running, error = self.pulse.running, None
        while True:
            running[0] = slot.job.id if slot.job else _NO_JOB
            try:
                awaited = context.run(call.send, None) if error is None else context.run(call.throw, error)
            except StopIteration as returned:
                return bool(returned.value)
            finally:
                running[0], error = _NO_JOB, None
            try:
                yield awaited
            except BaseException as thrown:
                error = thrown

    def set_up(self, setup: Callable[[], Any]) -> Any:
        """Call `setup`, so that it can be broken off when the worker is told to leave."""
        self.pulse.running[0] = _SETUP
        try:
            return setup()
        finally:
            self.pulse.running[0] = _NO_JOB

    def _interrupt(self, *_: object) -> None:
        if self.pulse.running[0] and self.pulse.is_stalled:
            # It counts as a turn of the loop, so that a second signal cannot hit the worker's own code.
            self.beat()
            raise BlockedTooLong("the handler blocked the event loop until its time was up. Make it a plain function.")

    def close(self) -> None:
        os.close(self._memory)
        if signal.getsignal(INTERRUPT) == self._interrupt:
            signal.signal(INTERRUPT, signal.SIG_DFL)
        if self._process is not None:
            self._process.kill()
            with suppress(BrokenPipeError):
                self._process.communicate()
